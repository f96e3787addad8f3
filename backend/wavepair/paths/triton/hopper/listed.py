"""How the warps read a sparse call's lists.

A tile attends to a sequence of its own: the blocks of means, and then its exact blocks. Masks go by
places in that sequence, and only the loads ask which block of memory a place holds.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from wavepair.paths.triton.arguments import Problem
from wavepair.paths.triton.hopper.layouts import KEYS, ROWS, SHARES
from wavepair.paths.triton.hopper.scheduler import Tile
from wavepair.paths.triton.numerics import LN_2
from wavepair.paths.triton.sparse.lists import Lists
from wavepair.paths.triton.sparse.tokens import q_start

MEAN_LOGIT = gl.constexpr((KEYS.value.bit_length() - 1) * LN_2.value)  # a mean weighs as its block


@gluon.jit
def block_at(lists: Lists, tile: Tile, place: gl.tensor) -> gl.tensor:
    if lists is not None:
        nth = place - lists.mean_blocks
        entry = gl.load(lists.table + tile.number.to(gl.int64) * lists.blocks + nth, nth >= 0, 0)
        place = gl.where(nth >= 0, lists.mean_blocks + entry, place)
    return place


@gluon.jit
def load_seen_means(lists: Lists, tile: Tile, block: gl.tensor) -> gl.tensor:
    """Words for `apply_mask`. Call it before the MMAs, which hide the load."""
    words = lists.seen + (tile.number.to(gl.int64) * lists.mean_blocks + block) * 4
    thread = gl.arange(0, 4, gl.SliceLayout(0, SHARES))
    return gl.full([ROWS, 4], -1, gl.int32, SHARES) & gl.load(words + thread)[None, :]


@gluon.jit
def callers_rows(problem: Problem, lists: Lists, tile: Tile, token: gl.tensor) -> gl.tensor:
    """Of the tile's tokens, in q and in the output. -1 for those that it lacks."""
    order = lists.order + q_start(problem, tile.sequence, tile.head) + tile.q_row
    return gl.load(order + token, token < tile.tokens, -1)
