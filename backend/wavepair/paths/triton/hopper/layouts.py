"""The Hopper kernel's block sizes, and how a warp group holds a block in its registers."""

import triton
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
def accumulator(columns: int, bits: int, warps: int = 4) -> gl.NVMMADistributedLayout:
    """Of a product whose factors have so many bits."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def operand(columns: int, bits: int, warps: int = 4) -> gl.DotOperandLayout:
    """Of that product's left factor."""
    return gl.DotOperandLayout(0, accumulator(columns, bits, warps), 32 // bits)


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


@gluon.jit
def in_runs(x: gl.tensor) -> gl.tensor:
    """An accumulator's 128 columns, renumbered so that a thread holds runs of 16 to store."""
    x = x.reshape([x.shape[0], 2, 8, 4, 2]).permute((0, 1, 3, 2, 4)).reshape(x.shape)
    return relabel(x, _runs(x.shape[0]))


@gluon.constexpr_function
def _runs(rows: int) -> gl.DistributedLinearLayout:
    registers = [[0, 1], [0, 2], [0, 4], [0, 8], [0, 64], [8, 0]]
    by_lane = [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]]
    by_warp = [[row, 0] for row in (16, 32, 64) if row < rows]
    return gl.DistributedLinearLayout(registers, by_lane, by_warp, [], [rows, 128])


@triton.jit
def place_in_runs(column: gl.tensor) -> gl.tensor:
    """Where `in_runs` puts a column."""
    return (column & 65) | ((column & 6) << 3) | ((column & 56) >> 2)


@triton.jit
def operand_order(position: gl.tensor) -> gl.tensor:
    """The column at each position, such that a thread's accumulators are its own 8-bit operand."""
    return (position & ~14) | ((position & 2) << 2) | ((position & 12) >> 1)


@gluon.jit
def as_operand(x: gl.tensor) -> gl.tensor:
    """An 8-bit accumulator's columns, in `operand_order`."""
    x = x.reshape([ROWS, DIM // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([ROWS, DIM])
    return relabel(x, operand(KEYS, 8))


@triton.jit
def place_in_operand(column: gl.tensor) -> gl.tensor:
    """Where `as_operand` puts a column."""
    return (column & ~14) | ((column & 6) << 1) | ((column & 8) >> 2)


@gluon.constexpr_function
def lanes(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.constexpr_function
def gathering(dtype: gl.dtype) -> gl.BlockedLayout:
    """Of 8 rows that two warps copy, 16 bytes to a thread and 128 to a row."""
    return gl.BlockedLayout([1, 128 // dtype.primitive_bitwidth], [4, 8], [2, 1], [1, 0])


@gluon.constexpr_function
def transposing(warps: int) -> gl.DistributedLinearLayout:
    """Of [key, pair of FP8 channels] after `ldmatrix.trans`: keys 2t, 2t + 1, 2t + 8 and 2t + 9."""
    keys = [[16 << bit, 0] for bit in range(warps.bit_length() - 1)]
    registers = [[1, 0], [8, 0], *keys, [0, 8], [0, 16], [0, 32]]
    by_warp = [registers.pop() for _ in keys]
    by_lane = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout(registers, by_lane, by_warp, [], [16 * warps, 64])


@triton.jit
def token_and_head(row: gl.tensor, half: gl.tensor, pack: gl.constexpr) -> gl.tuple:
    """Of a consumer's row, counted from the tile's first. Its rows are [pack, tokens]."""
    tokens: gl.constexpr = ROWS // pack
    return half * tokens + row % tokens, row // tokens
