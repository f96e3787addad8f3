"""Which tiles each program of the persistent Hopper kernel computes.

Tiles are dealt in turn, head by head, so the programs share K and V in L2. A causal head is ordered
last, first, second last, second, and dealt two at a time, so that every deal costs the same.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from wavepair.paths.triton.hopper.layouts import KEYS, ROWS


class Problem(NamedTuple):
    len_q: Any
    len_k: Any
    batch: Any
    heads: Any
    group: Any  # query heads for each KV head
    tiles: Any  # in all
    scale: Any


class Tile(NamedTuple):
    sequence: Any
    head: Any
    first_row: Any
    blocks: Any  # of keys, taken from last to first; at least one, even if it is wholly masked


@gluon.jit
def tile_count(problem: Problem, causal: gl.constexpr) -> gl.tensor:
    deal: gl.constexpr = 2 if causal else 1
    left, lap = problem.tiles - gl.program_id(0) * deal, gl.num_programs(0) * deal
    return left // lap * deal + gl.minimum(left % lap, deal)


@gluon.jit
def nth_tile(problem: Problem, nth: gl.tensor, causal: gl.constexpr) -> Tile:
    deal: gl.constexpr = 2 if causal else 1
    index = (nth // deal * gl.num_programs(0) + gl.program_id(0)) * deal + nth % deal
    per_head = gl.cdiv(problem.len_q, 2 * ROWS)
    head, place = index // per_head, index % per_head
    keys = problem.len_k
    if causal:
        place = gl.where(place % 2 == 1, place // 2, per_head - 1 - place // 2)
        keys += gl.minimum((place + 1) * 2 * ROWS - problem.len_q, 0)
    blocks = gl.maximum(gl.cdiv(keys, KEYS), 1)
    return Tile(head // problem.heads, head % problem.heads, place * 2 * ROWS, blocks)


@gluon.jit
def later_blocks(problem: Problem, tile: Tile, exists: gl.tensor, causal: gl.constexpr) -> gl.tuple:
    """Of the blocks that a tile takes after its first: how many need no mask, and all of them."""
    later = gl.where(exists, tile.blocks - 1, 0)
    whole = later
    if causal:  # a diagonal that is not aligned with the blocks crosses two of them
        seen_by_all = gl.maximum(tile.first_row + 1 + problem.len_k - problem.len_q, 0)
        whole = gl.minimum(seen_by_all // KEYS, later)
    return whole, later
