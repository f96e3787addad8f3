"""Which tiles are cut along their keys, so that no CU idles while another finishes.

Times are in iterations of the kernel's loop.
"""

from heapq import heappop, heappush
from typing import NamedTuple

from wavepair.paths.hip.catalog import Kernel

_MOST_PARTS_PER_CU = 2  # bounds the workspace
_MOST_PARTS = 40  # the merge reads a tile's parts one after another
_MOST_PARTS_OF_A_LONG_TILE = 3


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
        too_long = sum(n > max(fair_share, max(blocks) / parts) for n in blocks)
        start_at_once = max(0, units // copies - 1) // parts  # beside the longest whole tile
        choices.append(Split(copies * min(too_long, start_at_once), parts))
    return min(choices, key=lambda split: _time(kernel, blocks, copies, units, split))


def _time(kernel: Kernel, blocks: list[int], copies: int, units: int, split: Split) -> float:
    """Each job, in the grid's order, goes to the CU that is free first."""
    cut = split.tiles // copies
    free = [(0.0, units)]  # a heap of (from when, how many CUs)
    for length in [-(-n // split.parts) for n in blocks[:cut]] * split.parts + blocks[cut:]:
        waiting = copies
        while waiting:
            start, count = heappop(free)
            taken = min(count, waiting)
            heappush(free, (start + length + kernel.tile_cost * (length > 0), taken))
            if count > taken:
                heappush(free, (start, count - taken))
            waiting -= taken
    merge = kernel.merge_cost + kernel.partial_cost * split.tiles * split.parts / units
    return max(free)[0] + (merge if split.tiles else 0)
