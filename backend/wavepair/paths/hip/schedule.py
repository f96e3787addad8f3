"""How a call's tiles are ordered and split. kernels/common/schedule.h is the device's half."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from wavepair.call import Call
from wavepair.paths.hip import arguments, splits
from wavepair.paths.hip.arguments import divisor
from wavepair.paths.hip.catalog import STRIPS, Kernel

# Longest-first order evens out the end of the grid only if a section fills the GPU a few times.
_SECTION_ROUNDS = 4
# Persistent workgroups for each CU when tiles have lengths that the host cannot know.
_RAGGED_ROUNDS = 4
_MOST_JOBS_PER_WORKGROUP = 16  # kernels/gfx950/queue.h
# How much longer than the best deal of tiles a deal may take, if it shares L2 better.
_DEAL_SLACK = 1.01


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

    # Equal tiles leave a partly filled last round. Unequal ones end short, and it is the first
    # that may outlast the rest.
    if equal:
        blocks = _ceil_div(call.len_k, kernel.block_keys)
        split, parts = splits.of_first_tiles(kernel, [blocks], tiles % units, units)
    elif tiles <= splits.room(units):
        split, parts = splits.of_first_tiles(kernel, _blocks(kernel, call), heads, units)
    else:
        split, parts = splits.NONE

    if equal or split:
        section_heads = 1 if equal else heads
    elif kernel.persistent and call.causal and tiles > units and not _ragged(call):
        section_heads = _evenly_dealt_heads(kernel, call, heads)
    else:
        section_heads = _section_heads(call, heads, tiles_per_head)
    schedule = arguments.Schedule(
        first_split_tile=tiles - split if equal else 0,
        split_tiles=divisor(split) if split else arguments.Divisor(),
        parts=divisor(parts),
        xcds=divisor(call.chip.xcds),
        section_heads=divisor(section_heads),
        section_tiles=divisor(section_heads * tiles_per_head),
        equal_tiles=equal,
    )
    return Grid(schedule, tiles - split, split, parts)


def tile_count(kernel: Kernel, call: Call) -> int:
    """Spare tiles included."""
    return math.prod(_numbering(kernel, call))


def persistent_workgroups(call: Call, jobs: int) -> int:
    """With several for each CU, the hardware evens out their lengths."""
    fill = call.chip.compute_units * (_RAGGED_ROUNDS if _ragged(call) else 1)
    return min(jobs, fill * _ceil_div(jobs, fill * _MOST_JOBS_PER_WORKGROUP))


def _ragged(call: Call) -> bool:
    return call.varlen and call.batch > 1


def _numbering(kernel: Kernel, call: Call) -> tuple[int, int]:
    """KV heads, and the tiles of each, as in kernels/common/tile.h."""
    if not call.varlen:
        return call.batch * call.kv_heads, _tiles_of_sequence(kernel, call)
    group = call.heads // call.kv_heads
    padding = (kernel.strip_rows - 1) * group + (STRIPS - 1) * kernel.strip_rows
    rows = call.query_rows // call.kv_heads + call.batch * padding
    return call.kv_heads, rows // kernel.tile_rows


def _tiles_of_sequence(kernel: Kernel, call: Call) -> int:
    strips = _ceil_div(call.len_q, kernel.strip_rows) * (call.heads // call.kv_heads)
    return _ceil_div(strips, STRIPS)


def _blocks(kernel: Kernel, call: Call) -> list[int]:
    """For each of a KV head's tiles. Of packed sequences, the host knows only the longest."""
    group, count = call.heads // call.kv_heads, _numbering(kernel, call)[1]
    rows_after = (n * STRIPS // group * kernel.strip_rows for n in range(count))
    if _ragged(call):
        keys = [call.len_k] * min(count, call.batch * _tiles_of_sequence(kernel, call))
    else:
        keys = [call.len_k - n * call.causal for n in rows_after if n < call.len_q]
    return [_ceil_div(max(n, 0), kernel.block_keys) for n in keys] + [0] * (count - len(keys))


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
