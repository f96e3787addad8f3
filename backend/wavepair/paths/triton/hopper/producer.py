"""The warps that move data: K and V into their ring, Q in, and the output out.

What is not a key of the tile's sequence must reach shared memory as 0, because a masked probability
of 0 does not cancel a NaN in V. TMA does that beyond a bound, and `cp.async` under a predicate.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from wavepair.paths.triton.arguments import Pages, Problem, Rows, Table
from wavepair.paths.triton.hopper import boxes, layouts, ptx
from wavepair.paths.triton.hopper.layouts import DIM, KEYS, ROWS
from wavepair.paths.triton.hopper.listed import block_at, callers_rows
from wavepair.paths.triton.hopper.scheduler import Tile, read_tile, wait_for_tile
from wavepair.paths.triton.hopper.shared import (
    Shared,
    arrive_together,
    cp_async,
    next_stage,
    swizzled,
    sync_warps,
)
from wavepair.paths.triton.sequences import clamp, unmasked
from wavepair.paths.triton.smoothing import Q_FACTORS, row_of
from wavepair.paths.triton.sparse.lists import Lists

_DRAW_AHEAD = gl.constexpr(3)  # blocks before a tile's last is loaded; they hide the atomic


@gluon.jit
def load_kv(
    shared: Shared, x: Rows, pages: Pages, key_mask: Table, lists: Lists, is_v: gl.constexpr,
    variant: gl.constexpr,
) -> None:  # fmt: skip
    """K and V each have their own warps. The first stage has no V, and the last no K."""
    ring = shared.loaded_v if is_v else shared.k
    if variant.tma_keys:
        source = boxes.describe(x, 1, variant.tma_keys, 1024 // ring.dtype.primitive_bitwidth)
    # Tiles are drawn late, so that a program with a long one does not hoard the next.
    lead: gl.constexpr = _DRAW_AHEAD if variant.tiling.varlen or lists is not None else 1 << 30
    nth, stage, phase = 0, 0, 1
    if is_v:
        _arrive_loaded(shared, stage, variant)
        stage = 1
    tile = wait_for_tile(shared, nth)
    while tile.exists != 0:
        for back in range(tile.blocks):
            if not is_v:
                due = back == gl.maximum(tile.blocks - lead, 0)
                mbarrier.arrive(shared.tile_wanted.index(0), pred=due)
            first_key = tile.first_key + (tile.blocks - 1 - back) * KEYS
            if variant.tma_keys:
                corners = _find_boxes(tile, first_key, x, pages, lists, variant)
                mbarrier.wait(shared.empty.index(stage), phase)
                boxes.load_block(source, corners, ring.index(stage), shared.loaded.index(stage))
            else:
                addresses = _find_rows(tile, first_key, x, pages, key_mask)
                mbarrier.wait(shared.empty.index(stage), phase)
                _gather(addresses, ring.index(stage))
                _arrive_loaded(shared, stage, variant)
            stage, phase = next_stage(stage, phase, variant.stages)
        nth += 1
        tile = wait_for_tile(shared, nth)
    if not is_v:
        mbarrier.wait(shared.empty.index(stage), phase)
        _arrive_loaded(shared, stage, variant)


@gluon.jit
def _arrive_loaded(shared: Shared, stage: gl.tensor, variant: gl.constexpr) -> None:
    if variant.tma_keys:
        mbarrier.arrive(shared.loaded.index(stage))
    else:  # each thread, when its copies have landed
        async_copy.mbarrier_arrive(shared.loaded.index(stage), increment_count=False)


@gluon.jit
def load_q_store_out(
    problem: Problem,
    shared: Shared,
    q: Rows,
    out: Rows,
    smoothing: gl.tensor,
    lists: Lists,
    variant: gl.constexpr,
) -> None:
    """Before Q of tile n goes into a consumer's buffer, the output of tile n - 2 comes out."""
    tokens: gl.constexpr = variant.tiling.tokens // 2
    if lists is None:
        source = boxes.describe(q, variant.tiling.pack, tokens, DIM)
        target = boxes.describe(out, variant.tiling.pack, tokens, DIM)
    nth, end = 0, 2**31 - 1
    while nth < end:
        for half in gl.static_range(2):
            buffer, full = shared.q.index(half), shared.q_full.index(half)
            mbarrier.wait(shared.out_full.index(half), (nth + 1) & 1)
            old = read_tile(shared, nth - 2)
            if (nth >= 2) & (old.partial < 0):
                if lists is None:
                    boxes.store(target, _half_of(out, old, half, tokens), buffer)
                else:
                    _move_rows(problem, lists, old, half, out, buffer, False)
            if nth < end - 1:
                new = wait_for_tile(shared, nth)
                if new.exists != 0:
                    if lists is None:
                        boxes.load(source, _half_of(q, new, half, tokens), 0, buffer, full)
                    else:
                        _move_rows(problem, lists, new, half, q, buffer, True)
                    if variant.rotate:
                        _copy_factors(problem, smoothing, new, shared.q_factors.index(half))
                    if lists is None:
                        mbarrier.expect(full, ROWS * DIM * 2)  # also the arrival, so it comes last
                    else:
                        mbarrier.arrive(full)
                else:
                    mbarrier.arrive(full)
                    end = nth + 2
        nth += 1


@gluon.jit
def _move_rows(
    problem: Problem, lists: Lists, tile: Tile, half: gl.constexpr, x: Rows,
    buffer: gl.shared_memory_descriptor, loads: gl.constexpr,
) -> None:  # fmt: skip
    """A sparse tile's rows lie anywhere. This moves 8 at a time, and waits for the last."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0])
    parts = buffer._reinterpret(buffer.dtype, [ROWS // 4, 8, DIM // 2], buffer.layout)
    channel = gl.arange(0, DIM // 2, gl.SliceLayout(0, layout))[None, :]
    for part in range(ROWS // 8):
        token = half * ROWS + part * 8 + gl.arange(0, 8, gl.SliceLayout(1, layout))
        row = callers_rows(problem, lists, tile, token)[:, None]
        pointers = x.base + _offset(x, tile.sequence, tile.head, row) + channel
        for column in gl.static_range(2):
            rows = parts.index(column * (ROWS // 8) + part)
            if loads:
                cp_async(rows, pointers + column * (DIM // 2), row >= 0, ".cg")
            else:
                gl.store(pointers + column * (DIM // 2), rows.load(layout), row >= 0)
    if loads:
        async_copy.commit_group()
        async_copy.wait_group(0)
    sync_warps()


@gluon.jit
def _copy_factors(
    problem: Problem, smoothing: gl.tensor, tile: Tile, target: gl.shared_memory_descriptor
) -> None:
    factors = row_of(smoothing, problem, tile.sequence, tile.kv_head, Q_FACTORS, DIM)
    target.store(gl.load(factors + gl.arange(0, DIM, gl.BlockedLayout([4], [32], [1], [0]))))
    sync_warps()


@gluon.jit
def relay(shared: Shared, variant: gl.constexpr) -> None:
    """Passes loaded stages on. MMAs read through the async proxy, so other writes need a fence."""
    nth, stage, phase, more = 0, 0, 0, gl.to_tensor(True)
    while more:
        tile = wait_for_tile(shared, nth)
        for _ in range(tile.blocks):
            mbarrier.wait(shared.loaded.index(stage), phase)
            if variant.fp8_cache:
                _transpose(shared.loaded_v.index(stage), shared.v.index(stage))
            fence_async_shared()
            arrive_together(shared.full.index(stage))
            stage, phase = next_stage(stage, phase, variant.stages)
        nth, more = nth + 1, tile.exists != 0


@gluon.jit
def _transpose(source: gl.shared_memory_descriptor, target: gl.shared_memory_descriptor) -> None:
    """FP8 MMAs want V as [channel, key], and a cache has it as [key, channel].

    `ldmatrix.trans` moves pairs of channels, and `prmt` parts them. Keys end up in `operand_order`,
    and of each 16 channels the even ones come first, which the epilogue undoes.
    """
    warps: gl.constexpr = gl.num_warps()
    keys: gl.constexpr = 16 * warps
    source = source._reinterpret(gl.int16, [KEYS, DIM // 2], swizzled(gl.int16, 2))
    target = target._reinterpret(gl.int16, [DIM, KEYS // 2], swizzled(gl.int16, 2))
    for part in gl.static_range(KEYS // keys):
        x = source.slice(part * keys, keys).load(layouts.transposing(warps))
        x = ptx.even_then_odd_bytes(x).reshape([warps, 2, 8, DIM // 16, 8])
        x = x.permute((3, 1, 4, 0, 2)).reshape([DIM, keys // 2])
        target.slice(part * keys // 2, keys // 2, dim=1).store(x)


@gluon.jit
def _half_of(x: Rows, tile: Tile, half: gl.constexpr, tokens: gl.constexpr) -> gl.tuple:
    offset = _offset(x, tile.sequence, tile.head, tile.q_row + half * tokens)
    return boxes.corner(x, offset, tile.tokens - half * tokens, tokens)


@gluon.jit
def _offset(x: Rows, outer: gl.tensor, head: gl.tensor, row: gl.tensor) -> gl.tensor:
    return outer.to(gl.int64) * x.batch + head.to(gl.int64) * x.head + row.to(gl.int64) * x.token


@gluon.jit
def _key_offset(x: Rows, tile: Tile, key: gl.tensor, present: gl.tensor, pages: Pages) -> gl.tensor:
    if pages is None:
        page, row = tile.sequence, tile.k_start + key
    else:
        entry = pages.base + tile.sequence.to(gl.int64) * pages.stride + key // pages.size
        page, row = clamp(gl.load(entry, present, 0), 0, pages.pool - 1), key % pages.size
    return _offset(x, page, tile.kv_head, row)


@gluon.jit
def _find_boxes(
    tile: Tile, key: gl.tensor, x: Rows, pages: Pages, lists: Lists, variant: gl.constexpr
) -> gl.tuple:
    """The corner of the block that begins at `key`. If it has several boxes, lane i has box i's."""
    if variant.quantized:  # V is transposed, so a block is loaded whole; it was padded with zeros
        block = tile.k_start + block_at(lists, tile, key // KEYS)
        offset = _offset(x, block, tile.kv_head, gl.to_tensor(0))
        keys = gl.where(key < tile.seqlen_k, KEYS, 0)
    elif lists is not None:
        offset = _offset(x, tile.sequence, tile.kv_head, block_at(lists, tile, key // KEYS) * KEYS)
        keys = tile.seqlen_k - key
    else:
        if variant.tma_keys < KEYS:
            key += gl.arange(0, KEYS // variant.tma_keys, layouts.lanes(1)) * variant.tma_keys
        offset, keys = _key_offset(x, tile, key, key < tile.seqlen_k, pages), tile.seqlen_k - key
    return boxes.corner(x, offset, keys, variant.tma_keys)


@gluon.jit
def _find_rows(
    tile: Tile, first_key: gl.tensor, x: Rows, pages: Pages, key_mask: Table
) -> gl.tuple:
    """The addresses of the rows in each half of a block, or 0 for a row that must not be read.

    Eight lanes copy a row, so a thread takes part in rows r, r + 8, ..., r + 56 of a half. The
    eight look up one of those each, although the layout says that they hold the same value.
    """
    layout: gl.constexpr = gl.SliceLayout(1, layouts.gathering(x.base.dtype.element_ty))
    halves = ()
    for half in gl.static_range(2):
        key = first_key + 64 * half + 8 * (ptx.lane_id() & 7) + gl.arange(0, 8, layout)
        present = (key < tile.seqlen_k) & (key >= tile.window_start)
        present = unmasked(key_mask, tile.sequence, key, present)
        address = (x.base + _key_offset(x, tile, key, present, pages)).to(gl.int64)
        halves += (gl.where(present, address, 0),)  # type: ignore[assignment]
    return halves


@gluon.jit
def _gather(addresses: gl.tuple, target: gl.shared_memory_descriptor) -> None:
    channel = gl.arange(0, DIM, gl.SliceLayout(0, layouts.gathering(target.dtype)))
    for part in gl.static_range(KEYS // 8):
        address = ptx.shuffle_in_eights(addresses[part // 8], part % 8)
        pointers = address.to(gl.pointer_type(target.dtype))[:, None] + channel[None, :]
        pointers = gl.multiple_of(pointers, [16, 16])
        cp_async(target.slice(8 * part, 8), pointers, (address != 0)[:, None], ".cg")
