"""A small kernel that runs before each varlen call: it orders the sequences and splits their keys.

The attention kernel's programs then draw tickets from a counter, and a ticket names a tile. The
list is int32:

    the counter | for each split tile, what `combine` needs | for each sequence, longest first:
    one past its last ticket, its index, its KV splits, and its first partial result
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from wavepair.paths.triton.arguments import Problem
from wavepair.paths.triton.hopper.layouts import KEYS
from wavepair.paths.triton.launch import Constants
from wavepair.paths.triton.sequences import clamp, span_of

ENTRY_WORDS = tl.constexpr(4)
MAX_PARTIALS = tl.constexpr(512)
SPLIT_TILES = tl.constexpr(ENTRY_WORDS)  # offsets into the list
SEQUENCES = tl.constexpr(SPLIT_TILES + MAX_PARTIALS // 2 * ENTRY_WORDS)

MAX_SPLITS = tl.constexpr(64)
MIN_SPLIT_BLOCKS = tl.constexpr(4)
MAX_WAVES = tl.constexpr(3)  # of split tiles; more of them fill the last wave better
BLOCKS_PER_WAVE = tl.constexpr(32)  # that pay for one more wave's partial results

_CHUNK = tl.constexpr(128)  # sequences that are sorted together


@dataclass(frozen=True)
class Tiling(Constants):
    signature: str  # which optional tensors are given
    varlen: bool
    paged: bool
    left: bool  # whether keys are bounded on that side of the diagonal
    right: bool
    pack: int  # heads in a tile
    tokens: int  # in a tile
    longest_first: bool  # these two are in `configs/tiles.toml`
    dynamic: bool


@triton.jit
def build(
    work: tl.tensor, problem: Problem, programs: int, partials: int, tiling: tl.constexpr
) -> None:
    tl.extra.cuda.gdc_launch_dependents()
    lane = tl.arange(0, _CHUNK)
    tl.store(work, 0)
    tl.store(work + SPLIT_TILES + tl.arange(0, MAX_PARTIALS // 2) * ENTRY_WORDS, 0)
    load = 1.0  # blocks for each program, if all had the same
    if partials > 0:
        for first in range(0, problem.batch, _CHUNK):
            tiles, blocks = _cost(problem, first + lane, tiling)
            load += tl.sum(tiles.to(tl.float32) * blocks) / programs
    waves = clamp((load / BLOCKS_PER_WAVE).to(tl.int32), 1, MAX_WAVES)
    split_blocks = tl.maximum(load / waves, MIN_SPLIT_BLOCKS)

    tickets, used = 0, 0
    for first in range(0, problem.batch, _CHUNK):
        sequence = first + lane
        if tiling.longest_first:
            _, blocks = _cost(problem, sequence, tiling)
            ranked = tl.sort(blocks * _CHUNK + (_CHUNK - 1 - lane), descending=True)
            sequence = first + (_CHUNK - 1 - ranked % _CHUNK)
        tiles, blocks = _cost(problem, sequence, tiling)
        splits = clamp((blocks / split_blocks).to(tl.int32), 1, MAX_SPLITS)
        needed = tl.where(splits > 1, tl.minimum(tiles, MAX_PARTIALS) * splits, 0)
        partials_end = used + tl.cumsum(needed)
        splits = tl.where(partials_end <= partials, splits, 1)
        tickets_end = tickets + tl.cumsum(tiles * splits)
        entry, present = work + SEQUENCES + (first + lane) * ENTRY_WORDS, sequence < problem.batch
        tl.store(entry, tickets_end, present)
        tl.store(entry + 1, sequence, present)
        tl.store(entry + 2, splits, present)
        tl.store(entry + 3, partials_end - needed, present)
        tickets += tl.sum(tiles * splits)
        used = tl.minimum(tl.max(partials_end), MAX_PARTIALS)


@triton.jit
def _cost(problem: Problem, sequence: tl.tensor, tiling: tl.constexpr) -> tl.tuple:
    """Each sequence's tiles, and about how many blocks of keys its mean tile has."""
    span = span_of(problem, tl.minimum(sequence, problem.batch - 1), tiling.paged)
    tiles = tl.cdiv(span.seqlen_q, tiling.tokens) * (problem.heads // tiling.pack)
    diagonal = span.seqlen_k - span.seqlen_q // 2
    keys = span.seqlen_k
    if tiling.right:
        keys = tl.minimum(diagonal + tl.minimum(problem.right, span.seqlen_q), keys)
    if tiling.left:
        keys -= tl.maximum(diagonal - problem.left, 0)
    tiles = tl.where(sequence < problem.batch, tiles, 0)
    return tiles, tl.where(tiles > 0, tl.maximum(keys, 0) // KEYS + 1, 0)
