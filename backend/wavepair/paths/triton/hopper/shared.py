"""The Hopper kernel's shared memory and its barriers."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from wavepair.paths.triton.formats import hadamard_entry
from wavepair.paths.triton.hopper.layouts import DIM, KEYS, ROWS, place_in_operand, place_in_runs

# The scheduler is at most one tile ahead of the K/V producer, which is at most `stages` ahead of
# the consumers, and an output is stored two tiles behind them. So a ring this long needs no "empty"
# barrier.
TILE_RING = gl.constexpr(8)
TILE_WORDS = gl.constexpr(16)

# Renamed after Triton 3.6.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
cp_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

_FP8_ONE = gl.constexpr(0x38)


class Shared(NamedTuple):
    # The scheduler's ring of `Tile` records.
    tiles: Any
    tile_full: Any
    tile_wanted: Any
    # Each consumer has one buffer, where it takes a tile's Q and leaves the previous tile's output.
    q: Any
    q_full: Any
    out_full: Any
    q_factors: Any  # from `smoothing`
    q_int8: Any  # INT8 scores leave no registers for Q
    # The K/V ring. A stage holds what one step reads: a block of K, and V of the block before.
    k: Any
    v: Any
    full: Any
    empty: Any
    # Where V lands, and the barrier of the loads: `v` and `full`, unless they are relayed.
    loaded_v: Any
    loaded: Any
    # Constant factors, for 8 bits only.
    ones: Any
    rotation: Any


@gluon.jit
def allocate(variant: gl.constexpr) -> Shared:
    gl.static_assert(variant.stages + 4 <= TILE_RING, "a tile would be overwritten while in use")
    words: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    tiles = gl.allocate_shared_memory(gl.int32, [TILE_RING * TILE_WORDS, 1], words)
    q = _blocks(2, ROWS, variant.dtype)
    k = _blocks(variant.stages, KEYS, gl.int8 if variant.int8 else variant.kv_dtype)
    v = _blocks(variant.stages, KEYS, variant.kv_dtype)
    loaded = _barriers(variant.stages, 2 if variant.tma_keys else 128)
    loaded_v, full, ones, rotation, q_factors, q_int8 = v, loaded, q, q, q, q
    if variant.int8:
        q_int8 = _blocks(2, ROWS, gl.int8)
    if variant.fp8_cache:
        loaded_v = _blocks(variant.stages, KEYS, variant.kv_dtype)
    if variant.relayed:
        full = _barriers(variant.stages, 1)
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    if variant.fp8:
        # Given as bits: ptxas 12.8 miscompiles the conversion of one constant into four bytes.
        bits = gl.full([8, KEYS], _FP8_ONE, gl.int8, layout)
        ones = _constant(bits.to(variant.kv_dtype, bitcast=True))
    if variant.rotate:
        rotation = hadamard(variant.int8)
        q_factors = gl.allocate_shared_memory(gl.bfloat16, [2, DIM], words)
    shared = Shared(
        tiles, _barriers(TILE_RING, 1), _barriers(1, 1), q, _barriers(2, 1), _barriers(2, 1),
        q_factors, q_int8, k, v, full, _barriers(variant.stages, 2), loaded_v, loaded, ones,
        rotation,
    )  # fmt: skip
    fence_async_shared()
    return shared


@gluon.jit
def hadamard(for_runs: gl.constexpr) -> gl.shared_memory_descriptor:
    """With its columns so ordered that `in_runs`, or else `as_operand`, puts a product right."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [gl.num_warps(), 1], [1, 0])
    row = gl.arange(0, DIM, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, DIM, gl.SliceLayout(0, layout))[None, :]
    column = place_in_runs(column) if for_runs else place_in_operand(column)
    return _constant(hadamard_entry(row, column).to(gl.bfloat16))


@gluon.constexpr_function
def swizzled(dtype: gl.dtype, rank: int) -> gl.NVMMASharedLayout:
    """In columns of 128 bytes: a 16-bit block is its 64 left channels, then its 64 right ones."""
    return gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, rank=rank)


@gluon.jit
def _blocks(
    count: gl.constexpr, rows: gl.constexpr, dtype: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, [count, rows, DIM], swizzled(dtype, 2))


@gluon.jit
def _constant(x: gl.tensor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(x.dtype, x.shape, swizzled(x.dtype, 2), x)


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(count):
        mbarrier.init(barriers.index(at), count=arrivals)
    return barriers


@gluon.jit
def arrive_together(barrier: gl.shared_memory_descriptor) -> None:
    """One arrival for all the warps of a role."""
    sync_warps()
    mbarrier.arrive(barrier)


@gluon.jit
def next_stage(stage: gl.tensor, phase: gl.tensor, stages: gl.constexpr) -> gl.tuple:
    wraps = stage == stages - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)
