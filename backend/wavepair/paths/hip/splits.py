"""Which tiles are cut along their keys, so that no CU idles while another finishes.

Times are in iterations of the kernel's loop.
"""

from heapq import heappop, heappush
from typing import NamedTuple

from wavepair.paths.hip.catalog import Kernel

_MOST_PARTS_PER_CU = 2  # bounds the workspace
_MOST_PARTS = 40  # the merge reads a tile's parts one after another
_MOST_PARTS_OF_A_LONG_TILE = 3
_MOST_DEALT_ROUNDS = 8


class Split(NamedTuple):
    tiles: int
    parts: int


NONE = Split(0, 1)


def of_first_tiles(kernel: Kernel, blocks: list[int], copies: int, units: int) -> Split:
    """For a grid of `copies` tiles of each length in `blocks`."""
    tiles, room = len(blocks) * copies, _MOST_PARTS_PER_CU * units
    if not 0 < tiles <= room:
        return NONE
    most_parts = min(max(blocks), room // tiles, _MOST_PARTS)
    choices = [NONE, *(Split(tiles, parts) for parts in range(2, most_parts + 1))]
    fair_share = sum(blocks) * copies / units
    for parts in range(2, _MOST_PARTS_OF_A_LONG_TILE + 1):
        longest_whole = max(fair_share, max(blocks) / parts)
        too_long = sum(n > longest_whole for n in blocks)
        start_at_once = max(0, units // copies - 1) // parts  # beside the longest whole tile
        choices.append(Split(copies * min(too_long, start_at_once), parts))
    return min(choices, key=lambda split: _time(kernel, blocks, copies, units, split))


def worth_dealing(jobs: int, units: int) -> bool:
    """Whether there are so few rounds that the way in which the last one ends matters."""
    return jobs <= _MOST_DEALT_ROUNDS * units


def makespan(jobs: list[tuple[float, int]], units: int) -> float:
    """For runs of (time, count). Each job, in order, goes to the CU that is free first."""
    if not worth_dealing(sum(count for _, count in jobs), units):
        return sum(time * count for time, count in jobs) / units
    free = [(0.0, units)]  # a heap of (from when, how many CUs)
    for time, waiting in jobs:
        while waiting:
            start, count = heappop(free)
            taken = min(count, waiting)
            heappush(free, (start + time, taken))
            if count > taken:
                heappush(free, (start, count - taken))
            waiting -= taken
    return max(free)[0]


def merge_time(kernel: Kernel, partials: int, units: int) -> float:
    return kernel.merge_cost + kernel.partial_cost * partials / units if partials else 0


def _time(kernel: Kernel, blocks: list[int], copies: int, units: int, split: Split) -> float:
    cut = split.tiles // copies
    lengths = [-(-n // split.parts) for n in blocks[:cut]] * split.parts + blocks[cut:]
    jobs = [(length + kernel.tile_cost, copies) for length in lengths if length]
    return makespan(jobs, units) + merge_time(kernel, split.tiles * split.parts, units)
