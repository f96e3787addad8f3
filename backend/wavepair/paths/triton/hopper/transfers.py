"""The Hopper kernel's shared memory, and the warps that fill and drain it through TMA."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from wavepair.paths.triton.hopper.layouts import DIM, KEYS, ROWS
from wavepair.paths.triton.hopper.schedule import Problem, nth_tile, tile_count
from wavepair.paths.triton.launch import Rows
from wavepair.paths.triton.quantize import hadamard_entry

# Triton renamed these after 3.6.
_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_gather_threads = getattr(gl, "barrier", None) or gl.thread_barrier

_FP8_ONE = gl.constexpr(0x38)


class Shared(NamedTuple):
    # Each warp group has one buffer, where it takes a tile's Q and leaves the last tile's output.
    rows: Any
    rows_full: Any
    rows_traded: Any
    # A ring of slots. Each holds what one turn reads: a block of K, and V of the block before.
    k: Any
    v: Any
    full: Any
    empty: Any
    # Constant factors, for FP8 only.
    ones: Any
    hadamard: Any


@gluon.jit
def allocate(variant: gl.constexpr) -> Shared:
    rows = _blocks(2, ROWS, variant.dtype)
    keys = _blocks(variant.stages, KEYS, variant.kv_dtype)
    values = _blocks(variant.stages, KEYS, variant.kv_dtype)
    ones, hadamard = rows, rows
    if variant.fp8:
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
        # Given as bits: ptxas 12.8 miscompiles the conversion of one constant into four bytes.
        bits = gl.full([8, KEYS], _FP8_ONE, gl.int8, layout)
        ones = _constant(bits.to(variant.kv_dtype, bitcast=True))
        row = gl.arange(0, DIM, gl.SliceLayout(1, layout))[:, None]
        column = gl.arange(0, DIM, gl.SliceLayout(0, layout))[None, :]
        hadamard = _constant(hadamard_entry(row, column).to(variant.dtype))
    full, empty = _barriers(variant.stages, 1), _barriers(variant.stages, 2)
    shared = Shared(
        rows, _barriers(2, 1), _barriers(2, 1), keys, values, full, empty, ones, hadamard
    )
    fence_async_shared()
    return shared


@gluon.jit
def _blocks(
    count: gl.constexpr, rows: gl.constexpr, dtype: gl.constexpr
) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, rank=4)
    return gl.allocate_shared_memory(dtype, [count, 1, 1, rows, DIM], layout)


@gluon.jit
def _describe(
    x: Rows, batch: gl.tensor, heads: gl.tensor, blocks: gl.shared_memory_descriptor
) -> gl.tensor:
    """Made here, because Triton's launcher takes microseconds over each descriptor."""
    return tma.make_tensor_descriptor(
        x.base, [batch, heads, x.tokens, DIM], [x.batch, x.head, x.token, 1],
        [1, 1, blocks.shape[3], DIM], blocks.layout,
    )  # fmt: skip


@gluon.jit
def _constant(x: gl.tensor) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout(128, x.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(x.dtype, x.shape, layout, x)


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(count):
        mbarrier.init(barriers.index(at), count=arrivals)
    return barriers


@gluon.jit
def release(barrier: gl.shared_memory_descriptor) -> None:
    """One arrival for the whole warp group."""
    _gather_threads()
    mbarrier.arrive(barrier)


@gluon.jit
def next_slot(slot: gl.tensor, phase: gl.tensor, stages: gl.constexpr) -> gl.tuple:
    wraps = slot == stages - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def stream_keys(
    problem: Problem, shared: Shared, keys: Rows, values: Rows, variant: gl.constexpr
) -> None:
    """The first slot gets no V, and the last no K."""
    kv_heads = problem.heads // problem.group
    k = _describe(keys, problem.batch, kv_heads, shared.k)
    v = k if variant.fp8 else _describe(values, problem.batch, kv_heads, shared.v)
    size: gl.constexpr = KEYS * DIM * k.dtype.primitive_bitwidth // 8
    slot, phase = 0, 1
    mbarrier.expect(shared.full.index(0), size)
    count = tile_count(problem, variant.causal)
    for nth in range(count):
        tile = nth_tile(problem, nth, variant.causal)
        head = tile.head // problem.group
        for back in range(tile.blocks):
            row = (tile.blocks - 1 - back) * (2 * KEYS if variant.fp8 else KEYS)
            _load(k, [tile.sequence, head, row, 0], shared.full.index(slot), shared.k.index(slot))
            slot, phase = next_slot(slot, phase, variant.stages)
            mbarrier.wait(shared.empty.index(slot), phase)
            more = (nth < count - 1) | (back < tile.blocks - 1)
            mbarrier.expect(shared.full.index(slot), 2 * size, pred=more)
            mbarrier.expect(shared.full.index(slot), size, pred=~more)
            where = [tile.sequence, head, row + KEYS if variant.fp8 else row, 0]
            _load(v, where, shared.full.index(slot), shared.v.index(slot))


@gluon.jit
def trade_rows(
    problem: Problem, shared: Shared, queries: Rows, output: Rows, variant: gl.constexpr
) -> None:
    """Before Q of tile n goes into a buffer, the output of tile n - 2 comes out."""
    q = _describe(queries, problem.batch, problem.heads, shared.rows)
    out = _describe(output, problem.batch, problem.heads, shared.rows)
    count = tile_count(problem, variant.causal)
    for nth in range(count + 2):
        new = nth_tile(problem, nth, variant.causal)
        old = nth_tile(problem, gl.maximum(nth - 2, 0), variant.causal)
        for group in gl.static_range(2):
            rows, full = shared.rows.index(group), shared.rows_full.index(group)
            mbarrier.wait(shared.rows_traded.index(group), (nth + 1) & 1)
            if nth >= 2:
                _store(out, [old.sequence, old.head, old.first_row + group * ROWS, 0], rows)
                tma.store_wait(0)
            if nth < count:
                mbarrier.expect(full, ROWS * DIM * 2)
                _load(q, [new.sequence, new.head, new.first_row + group * ROWS, 0], full, rows)
            else:
                mbarrier.arrive(full)
