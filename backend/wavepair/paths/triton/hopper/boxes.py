"""TMA copies of boxes that may begin at any row of a tensor, and be cut short after any row.

A descriptor's axes are [high, low, head, row, channel]. The row axis is as long as a box, so a box
that enters it n rows late has its last n rows out of bounds: they load as zeros, and are not
stored. The first two axes have strides of 2^34 and 16 bytes. Modulo 2^64 they make any offset, even
the negative one of a short box at the tensor's start. Triton's `ragged_tma` has this idea.

Moving the base back instead does not work: TMA faults unless the base itself is mapped.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from wavepair.paths.triton.arguments import Rows
from wavepair.paths.triton.hopper import ptx
from wavepair.paths.triton.hopper.layouts import DIM, KEYS
from wavepair.paths.triton.hopper.shared import swizzled
from wavepair.paths.triton.sequences import clamp

# Renamed after Triton 3.6.
_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

_AXIS = gl.constexpr(1 << 30)  # the length of the first two


@gluon.jit
def describe(x: Rows, heads: gl.constexpr, rows: gl.constexpr, width: gl.constexpr) -> gl.tensor:
    """Made on the GPU, because Triton's launcher takes microseconds over each descriptor."""
    dtype: gl.constexpr = x.base.dtype.element_ty
    low: gl.constexpr = 128 // dtype.primitive_bitwidth
    return tma.make_tensor_descriptor(
        x.base, [_AXIS, _AXIS, heads, rows, DIM], [low * _AXIS, low, x.head, x.token, 1],
        [1, 1, heads, rows, width], swizzled(dtype, 5),
    )  # fmt: skip


@gluon.jit
def corner(x: Rows, offset: gl.tensor, valid: gl.tensor, rows: gl.constexpr) -> gl.tuple:
    """[high, low, row] of a box at `offset` elements, of whose `rows` only `valid` exist."""
    missing = rows - clamp(valid, 0, rows)
    offset -= missing.to(gl.int64) * x.token
    offset >>= 4 if x.base.dtype.element_ty.primitive_bitwidth == 8 else 3
    return (offset >> 30).to(gl.int32) & (_AXIS - 1), offset.to(gl.int32) & (_AXIS - 1), missing


@gluon.jit
def load(
    source: gl.tensor, at: gl.tuple, channel: gl.constexpr, target: gl.shared_memory_descriptor,
    barrier: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    target = target._reinterpret(source.dtype, source.block_shape, source.layout)
    _load(source, [at[0], at[1], 0, at[2], channel], barrier, target)


@gluon.jit
def store(target: gl.tensor, at: gl.tuple, source: gl.shared_memory_descriptor) -> None:
    """Returns once `source` may be written again."""
    source = source._reinterpret(target.dtype, target.block_shape, target.layout)
    _store(target, [at[0], at[1], 0, at[2], 0], source)
    tma.store_wait(0)


@gluon.jit
def load_block(
    source: gl.tensor, corners: gl.tuple, target: gl.shared_memory_descriptor,
    barrier: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    """A block of K or V, in boxes 128 bytes wide. If it is several high, lane i has corner i."""
    rows: gl.constexpr = source.block_shape[3]
    width: gl.constexpr = source.block_shape[4]
    high: gl.constexpr = KEYS // rows
    parts = target._reinterpret(target.dtype, [DIM // width * high, rows, width], target.layout)
    mbarrier.expect(barrier, KEYS * DIM * target.dtype.primitive_bitwidth // 8)
    for box in gl.static_range(high):
        at = corners
        if high > 1:
            at = (
                ptx.read_lane(corners[0], box),
                ptx.read_lane(corners[1], box),
                ptx.read_lane(corners[2], box),
            )
        for column in gl.static_range(DIM // width):
            load(source, at, column * width, parts.index(column * high + box), barrier)
