"""What a computing warp group does in either precision: take Q, mask, and hand over the output."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from wavepair.paths.triton.hopper import ptx
from wavepair.paths.triton.hopper.layouts import DIM, KEYS, ROWS, relabel_as
from wavepair.paths.triton.hopper.schedule import Tile, nth_tile
from wavepair.paths.triton.hopper.transfers import release
from wavepair.paths.triton.numerics import INF, LN_2


class Group(NamedTuple):
    problem: Any
    shared: Any
    half: Any  # of each tile's rows
    variant: Any


@gluon.jit
def take_queries(group: Group, nth: gl.tensor) -> gl.shared_memory_descriptor:
    mbarrier.wait(group.shared.rows_full.index(group.half), nth & 1)
    return group.shared.rows.index(group.half).reshape([ROWS, DIM])


@gluon.jit
def mask(group: Group, scores: gl.tensor, tile: Tile, block: gl.tensor) -> gl.tensor:
    key = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
    end = group.problem.len_k - block * KEYS
    if group.variant.causal:
        row = gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
        end += gl.minimum(row + (tile.first_row + group.half * ROWS + 1 - group.problem.len_q), 0)
    # Bits 1 and 2 of a key come from the lane. Moving them right leaves a constant on the left.
    return gl.where(key & ~6 < end - (key & 6), scores, -INF)


@gluon.jit
def finish(
    group: Group, nth: gl.tensor, acc: gl.tensor, total: gl.tensor, logit: gl.tensor, lse: gl.tensor
) -> None:
    """Hands over the tile before the nth. In its sums, a key of that `logit` weighs 2^lift."""
    problem = group.problem
    total = relabel_as(gl.sum(total, 1), logit)
    rows = group.shared.rows.index(group.half).reshape([ROWS, DIM])
    rows.store((acc * ptx.reciprocal(gl.where(total == 0, 1.0, total))[:, None]).to(rows.dtype))
    fence_async_shared()
    release(group.shared.rows_traded.index(group.half))
    if lse is not None:
        tile = nth_tile(problem, gl.maximum(nth - 1, 0), group.variant.causal)
        row = gl.arange(0, ROWS, gl.SliceLayout(1, acc.type.layout))
        row += tile.first_row + group.half * ROWS
        lse += (tile.sequence * problem.heads + tile.head).to(gl.int64) * problem.len_q
        row_lse = logit + (gl.log2(total) - group.variant.lift) * LN_2
        gl.store(lse + row, row_lse, (row < problem.len_q) & (nth > 0))
