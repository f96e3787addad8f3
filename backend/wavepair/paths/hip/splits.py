"""Which tiles are cut along their keys, so that no CU idles while another finishes.

Times are in iterations of the kernel's loop.
"""

from typing import NamedTuple

from wavepair.paths.hip.catalog import Kernel

_MOST_PARTS_PER_CU = 2  # bounds the workspace
_MOST_PARTS_OF_A_LONG_TILE = 4


class Split(NamedTuple):
    tiles: int
    parts: int


NONE = Split(0, 1)


def of_first_tiles(kernel: Kernel, blocks: list[int], copies: int, units: int) -> Split:
    """For a grid of `copies` tiles of each length in `blocks`, which is in falling order."""
    tiles, room = len(blocks) * copies, _MOST_PARTS_PER_CU * units
    if not 0 < tiles <= room:
        return NONE
    choices = [NONE, *(Split(tiles, n) for n in range(2, min(blocks[0], room // tiles) + 1))]
    fair_share = sum(blocks) * copies / units
    for parts in range(2, _MOST_PARTS_OF_A_LONG_TILE + 1):
        too_long = copies * sum(n > max(fair_share, blocks[0] / parts) for n in blocks)
        too_long = min(too_long, (units - 1) // (parts * copies) * copies)  # they start at once
        choices.append(Split(too_long, parts))
    return min(choices, key=lambda split: _time(kernel, blocks, copies, units, split))


def _time(kernel: Kernel, blocks: list[int], copies: int, units: int, split: Split) -> float:
    cut = split.tiles // copies
    lengths = [-(-n // split.parts) for n in blocks[:cut]] * split.parts + blocks[cut:]
    costs = sorted((n + kernel.tile_cost for n in lengths), reverse=True)
    # Some CU gets r + 1 of the r * units + 1 longest jobs, and none less than the mean.
    rounds = range(-(-len(costs) * copies // units))
    busiest = max((r + 1) * costs[r * units // copies] for r in rounds)
    merge = kernel.merge_cost + kernel.partial_cost * split.tiles * split.parts / units
    return max(busiest, sum(costs) * copies / units) + (merge if split.tiles else 0)
