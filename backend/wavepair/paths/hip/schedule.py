"""How a call's tiles are ordered and split. kernels/common/schedule.h is the device's half."""

from functools import lru_cache
from typing import NamedTuple

import torch

from wavepair.call import Call
from wavepair.paths.hip import arguments, splits
from wavepair.paths.hip.arguments import divisor
from wavepair.paths.hip.catalog import Kernel

# Longest-first order evens out the end of the grid only if a section fills the GPU a few times.
_SECTION_ROUNDS = 4
# Persistent workgroups for each CU when tiles have lengths that the host cannot know.
_RAGGED_ROUNDS = 4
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
    def workgroups(self) -> int:
        return self.whole_tiles + self.partials


@lru_cache(maxsize=1024)
def grid(kernel: Kernel, call: Call, rows: int) -> Grid:
    """`rows` is the length of q's token axis."""
    units = call.chip.compute_units
    if call.varlen:  # the numbering of kernels/common/tile.h
        heads, tiles_per_head = call.heads, rows // kernel.tile_rows + call.batch
    else:
        heads, tiles_per_head = call.batch * call.heads, _ceil_div(rows, kernel.tile_rows)
    tiles, equal = heads * tiles_per_head, not (call.causal or call.varlen)

    # Equal tiles leave a partly filled last round. Unequal ones end short, and it is the first
    # that may outlast the rest.
    if equal:
        blocks = _ceil_div(call.len_k, kernel.block_keys)
        split, parts = splits.of_first_tiles(kernel, [blocks], tiles % units, units)
    else:
        split, parts = splits.of_first_tiles(
            kernel, _blocks(kernel, call, tiles_per_head), heads, units
        )

    if equal or split:
        section_heads = 1 if equal else heads
    elif kernel.persistent and call.causal and tiles > units == most_workgroups(call):
        section_heads = _evenly_dealt_heads(kernel, call, heads, tiles_per_head)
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


def most_workgroups(call: Call) -> int:
    """Of a persistent kernel. With several for each CU, the hardware evens out their lengths."""
    return call.chip.compute_units * (_RAGGED_ROUNDS if call.varlen and call.batch > 1 else 1)


def _blocks(kernel: Kernel, call: Call, tiles_per_head: int) -> list[int]:
    """For each of a head's tiles. Of several packed sequences, the host knows only the longest."""
    if call.varlen and call.batch > 1:
        return [_ceil_div(call.len_k, kernel.block_keys)] * tiles_per_head
    rows_after = range(0, tiles_per_head * kernel.tile_rows, kernel.tile_rows)
    keys = ((call.len_k - n * call.causal) * (n < call.len_q) for n in rows_after)
    return [_ceil_div(max(n, 0), kernel.block_keys) for n in keys]


def _section_heads(call: Call, heads: int, tiles_per_head: int) -> int:
    """The fewest that give each XCD whole KV heads and fill enough rounds, to share L2 best."""
    step = call.chip.xcds * (call.heads // call.kv_heads)
    fewest = _SECTION_ROUNDS * call.chip.compute_units / tiles_per_head
    return next((n for n in range(step, heads, step) if n >= fewest and heads % n == 0), heads)


def _evenly_dealt_heads(kernel: Kernel, call: Call, heads: int, tiles_per_head: int) -> int:
    """The smallest section whose causal tiles add up evenly, dealt as in kernels/gfx950/queue.h."""
    units, step = call.chip.compute_units, call.chip.xcds * (call.heads // call.kv_heads)
    blocks = torch.tensor(_blocks(kernel, call, tiles_per_head), device="cpu")
    costs = blocks + kernel.tile_cost * (blocks > 0)

    def longest(section: int) -> float:
        jobs = costs.repeat_interleave(section).repeat(heads // section)
        rounds = torch.constant_pad_nd(jobs, (0, -len(jobs) % (2 * units))).view(-1, 2, units)
        forwards, backwards = rounds.sum(0)
        return (forwards + backwards.flip(0)).max().item()

    enough = _DEAL_SLACK * longest(heads)
    sections = (n for n in range(step, heads, step) if heads % n == 0)
    return next((n for n in sections if longest(n) <= enough), heads)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
