"""The Hopper kernel's block sizes, and how a warp group holds a block in its registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ROWS = gl.constexpr(64)  # of one warp group; a tile has twice as many
KEYS = gl.constexpr(128)
DIM = gl.constexpr(128)

# Four threads share a row. In this [ROWS, 4] layout each keeps its own share of the row's sum.
SHARES = gl.constexpr(
    gl.DistributedLinearLayout(
        [[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4]
    )
)


@gluon.constexpr_function
def accumulator(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    """Of a product whose factors have so many bits."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def operand(columns: int, bits: int) -> gl.DotOperandLayout:
    """Of that product's left factor."""
    return gl.DotOperandLayout(0, accumulator(columns, bits), 32 // bits)


@gluon.jit
def relabel(x: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """A change of layout that moves nothing between threads, or else fails to compile."""
    return gl.convert_layout(x, layout, assert_trivial=True)


@gluon.jit
def relabel_as(x: gl.tensor, model: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, model.type.layout, assert_trivial=True)


@gluon.jit
def per_row(x: gl.tensor, block: gl.tensor) -> gl.tensor:
    """One value for each row, ready to broadcast over `block`."""
    return gl.convert_layout(x, gl.SliceLayout(1, block.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def even_and_odd(x: gl.tensor) -> gl.tuple:
    """Of its columns. A thread holds both of each pair."""
    return gl.split(x.reshape([ROWS, x.shape[1] // 2, 2]))
