"""How a call's tiles are ordered and split. kernels/common/schedule.h is the device's half."""

from functools import lru_cache
from typing import NamedTuple

import torch

from wavepair.call import Call
from wavepair.paths.hip import arguments
from wavepair.paths.hip.arguments import divisor
from wavepair.paths.hip.catalog import Kernel

# Bounds the workspace.
MOST_PARTS_PER_CU = 2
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

    # Unequal tiles end on short ones, so they need splitting only if they cannot fill the GPU.
    tail = tiles % units if equal or tiles < units else 0
    parts = _best_parts(kernel, tail, _ceil_div(call.len_k, kernel.block_keys), units)
    split = tail if parts > 1 else 0
    section_heads = 1 if equal else _section_heads(call, heads, tiles_per_head)
    if kernel.persistent and call.causal and tiles > units == most_workgroups(call):
        section_heads = _evenly_dealt_heads(kernel, call, heads, tiles_per_head)
    schedule = arguments.Schedule(
        whole_tiles=tiles - split,
        split_tiles=divisor(max(split, 1)),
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


def _best_parts(kernel: Kernel, tail: int, blocks: int, units: int) -> int:
    """Into how many runs of keys to cut the tiles of the last, partly filled round."""

    def iterations(parts: int) -> float:
        rounds = _ceil_div(tail * parts, units)
        merge = kernel.merge_cost + kernel.partial_cost * tail * parts / units
        return rounds * (_ceil_div(blocks, parts) + kernel.tile_cost) + (merge if parts > 1 else 0)

    most = min(blocks, MOST_PARTS_PER_CU * units // tail) if tail else 1
    return min(range(1, most + 1), key=iterations)


def _section_heads(call: Call, heads: int, tiles_per_head: int) -> int:
    """The fewest that give each XCD whole KV heads and fill enough rounds, to share L2 best."""
    step = call.chip.xcds * (call.heads // call.kv_heads)
    fewest = _SECTION_ROUNDS * call.chip.compute_units / tiles_per_head
    return next((n for n in range(step, heads, step) if n >= fewest and heads % n == 0), heads)


def _evenly_dealt_heads(kernel: Kernel, call: Call, heads: int, tiles_per_head: int) -> int:
    """The smallest section whose causal tiles add up evenly, dealt as in kernels/gfx950/queue.h."""
    units, step = call.chip.compute_units, call.chip.xcds * (call.heads // call.kv_heads)
    rows_after = kernel.tile_rows * torch.arange(tiles_per_head, device="cpu")
    keys = (call.len_k - rows_after).clamp(min=0)
    costs = (keys / kernel.block_keys + kernel.tile_cost) * (rows_after < call.len_q)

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
