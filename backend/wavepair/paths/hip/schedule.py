"""How a call's tiles are ordered and split. kernels/common/schedule.h is the device's half."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from wavepair.core.call import Call
from wavepair.core.devices import Chip
from wavepair.paths.hip import arguments, splits
from wavepair.paths.hip.arguments import divisor
from wavepair.paths.hip.catalog import STRIPS, Kernel

# Longest-first order evens out the end of the grid only if a section fills the GPU a few times.
_SECTION_ROUNDS = 4
# Persistent workgroups for each CU when tiles have lengths that the host cannot know.
_RAGGED_ROUNDS = 2
_MOST_JOBS_PER_WORKGROUP = 16  # kernels/gfx950/queue.h
# How much longer than the best deal of tiles a deal may take, if it shares L2 better.
_DEAL_SLACK = 1.01


class Tile(NamedTuple):
    strips: int  # 0 if it is spare
    blocks: int


class Grid(NamedTuple):
    schedule: arguments.Schedule
    whole_tiles: int
    split_tiles: int
    parts: int

    @property
    def partials(self) -> int:
        return self.split_tiles * self.parts

    @property
    def jobs(self) -> int:
        return self.whole_tiles + self.partials


@lru_cache(maxsize=1024)
def grid(kernel: Kernel, call: Call) -> Grid:
    units = call.chip.compute_units
    heads, tiles_per_head = _numbering(kernel, call)
    tiles, equal = heads * tiles_per_head, not (call.causal or call.varlen)

    first, (split, parts) = _split(kernel, call, equal)

    if equal or split:
        section_heads = 1 if equal else heads
    elif kernel.persistent and call.causal and tiles > units and not _ragged(call):
        section_heads = _evenly_dealt_heads(kernel, call, heads)
    else:
        section_heads = _section_heads(call, heads, tiles_per_head)
    schedule = arguments.Schedule(
        first_split_tile=first,
        split_tiles=divisor(split) if split else arguments.FastDivmod(),
        kv_splits=divisor(parts),
        xcds=divisor(call.chip.xcds),
        section_heads=divisor(section_heads),
        section_tiles=divisor(section_heads * tiles_per_head),
        equal_tiles=equal,
    )
    return Grid(schedule, tiles - split, split, parts)


def tiles_of_head(kernel: Kernel, call: Call, lengths: list[tuple[int, int]]) -> list[Tile]:
    """A KV head's tiles in order, if its sequences had these counts of queries and keys."""
    tiles, first_row = [Tile(0, 0)] * _numbering(kernel, call)[1], 0
    for sequence, (queries, keys) in enumerate(lengths):
        strips, first = (
            _strips(kernel, call, queries),
            _first_tile(kernel, call, sequence, first_row),
        )
        for place, strip in enumerate(range(0, strips, STRIPS), first):
            seen = keys - call.causal * (strip // call.group * kernel.strip_rows)
            blocks = max(1, _ceil_div(seen, kernel.block_keys))
            tiles[place] = Tile(min(STRIPS, strips - strip), blocks)
        first_row += queries
    return tiles


def tile_count(kernel: Kernel, call: Call) -> int:
    """Spare tiles included."""
    return math.prod(_numbering(kernel, call))


def persistent_workgroups(call: Call, jobs: int) -> int:
    """With several for each CU, the hardware evens out their lengths."""
    fill = call.chip.compute_units * (_RAGGED_ROUNDS if _ragged(call) else 1)
    return min(jobs, fill * _ceil_div(jobs, fill * _MOST_JOBS_PER_WORKGROUP))


def _split(kernel: Kernel, call: Call, equal: bool) -> tuple[int, splits.Split]:
    """The first tile to be split, and the split."""
    units = call.chip.compute_units
    heads, tiles_per_head = _numbering(kernel, call)
    tiles = heads * tiles_per_head
    if equal:  # the last round is partly filled
        blocks = [_ceil_div(call.seqlen_k, kernel.block_keys)]
        split = splits.of_first_tiles(kernel, blocks, tiles % units, units)
        return tiles - split.tiles, split
    if not splits.worth_dealing(tiles, units):
        return 0, splits.NONE

    # Causal tiles end short, and it is the first that may outlast the rest. After a long prefix
    # they are nearly equal.
    blocks = _blocks(kernel, call)
    whole = _in_full_rounds(blocks, heads, call.chip) if call.seqlen_k >= 2 * call.seqlen_q else 0
    return whole * heads, splits.of_first_tiles(kernel, blocks[whole:], heads, units)


def _in_full_rounds(blocks: list[int], heads: int, chip: Chip) -> int:
    """How many of each head's tiles start before some XCD begins the last, partly filled round."""
    rounds = sum(map(bool, blocks)) * heads // chip.compute_units
    room = [rounds * chip.compute_units // chip.xcds] * chip.xcds
    for tile in range(len(blocks) * heads):
        room[tile % chip.xcds] -= bool(blocks[tile // heads])
        if room[tile % chip.xcds] < 0:
            return tile // heads
    return len(blocks)


def _ragged(call: Call) -> bool:
    return call.varlen and call.batch > 1


def _numbering(kernel: Kernel, call: Call) -> tuple[int, int]:
    """KV heads, and the tiles of each, as in kernels/common/tile.h."""
    if call.varlen:
        return call.kv_heads, _first_tile(kernel, call, call.batch, call.all_queries)
    return call.batch * call.kv_heads, _ceil_div(_strips(kernel, call, call.seqlen_q), STRIPS)


def _first_tile(kernel: Kernel, call: Call, sequence: int, first_row: int) -> int:
    padding = (kernel.strip_rows - 1) * call.group + (STRIPS - 1) * kernel.strip_rows
    return (first_row * call.group + sequence * padding) // kernel.tile_rows


def _strips(kernel: Kernel, call: Call, queries: int) -> int:
    return _ceil_div(queries, kernel.strip_rows) * call.group


def _blocks(kernel: Kernel, call: Call) -> list[int]:
    """For each tile of a KV head. Packed sequences are taken to be alike, with the most keys."""
    queries = call.all_queries // call.batch
    lengths = [(queries, call.seqlen_k)] * (call.batch if call.varlen else 1)
    return [tile.blocks for tile in tiles_of_head(kernel, call, lengths)]


def _section_heads(call: Call, heads: int, tiles_per_head: int) -> int:
    """The fewest that give each XCD whole heads and fill enough rounds, to share L2 best."""
    fewest = _SECTION_ROUNDS * call.chip.compute_units / tiles_per_head
    return next((n for n in _section_sizes(call, heads) if n >= fewest), heads)


def _evenly_dealt_heads(kernel: Kernel, call: Call, heads: int) -> int:
    """The smallest section whose causal tiles add up evenly, dealt as in kernels/gfx950/queue.h."""
    blocks = torch.tensor(_blocks(kernel, call), device="cpu")
    costs = blocks + kernel.tile_cost * (blocks > 0)
    hands = persistent_workgroups(call, heads * len(blocks))

    def longest(section: int) -> float:
        jobs = costs.repeat_interleave(section).repeat(heads // section)
        rounds = torch.constant_pad_nd(jobs, (0, -len(jobs) % (2 * hands))).view(-1, 2, hands)
        forwards, backwards = rounds.sum(0)
        return (forwards + backwards.flip(0)).max().item()

    enough = _DEAL_SLACK * longest(heads)
    return next((n for n in _section_sizes(call, heads) if longest(n) <= enough), heads)


def _section_sizes(call: Call, heads: int) -> list[int]:
    return [n for n in range(call.chip.xcds, heads, call.chip.xcds) if heads % n == 0]


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
