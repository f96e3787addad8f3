"""The grid of an attention launch: the order of its tiles, and which are split along their keys.

The kernels' tile scheduler, in kernels/common/, is the device's half.
"""

from collections.abc import Iterator
from itertools import islice
from math import ceil
from typing import NamedTuple

from wavepair.core.call import Call
from wavepair.paths.hip import cost, tiles
from wavepair.paths.hip.manifest import Kernel, Kernels
from wavepair.paths.hip.tiles import Run, ceil_div

MAX_PARTIALS_PER_CU = 2  # bounds the workspace
_MAX_KV_SPLITS = 40  # the combine kernel reads a tile's splits one after another
_LONG_TILE_SPLITS = (2, 3)
_MAX_SPLIT_ROUNDS = 8  # after more rounds of unequal tiles, the last one ends evenly enough

# Longest-first order evens out the end of the grid only if a section fills the GPU a few times.
_SECTION_ROUNDS = 4
_MAX_SECTION_HEADS = 4096
# Persistent workgroups for each CU, when tiles have lengths that the host cannot know.
_RAGGED_WORKGROUPS_PER_CU = 2
# A fixed deal of such tiles, among spare ones, can end a whole tile late. That costs more than
# persistence saves when a CU has under so many jobs, or after a prefix of so many keys.
_FEW_RAGGED_JOBS_PER_CU, _LONG_PREFIX = 3, 1024
# How much longer than the most even deal of tiles a deal may take, if it shares L2 better.
_DEAL_SLACK = 1.01
_TRIED_SECTIONS = 3


class Split(NamedTuple):
    """The tiles from `first` on that are each shared by `kv_splits` jobs."""

    first: int = 0
    tiles: int = 0
    kv_splits: int = 1

    @property
    def partials(self) -> int:
        return self.tiles * self.kv_splits


class Grid(NamedTuple):
    jobs: int
    workgroups: int
    split: Split
    section_heads: int  # KV heads whose tiles are interleaved, longest first
    section_tiles: int
    equal_tiles: bool
    cycles: float  # of attention and combine


def grid(kernels: Kernels, call: Call) -> Grid:
    """For a call that has queries."""
    kernel = kernels.attention
    heads, tiles_per_head = tiles.numbering(kernel, call)
    equal, runs = not (call.causal or call.windowed or call.varlen), tiles.of_head(kernel, call)
    estimate = _Estimate(kernels, call)
    if equal:
        section, split = 1, _split_last_round(estimate, runs[0], heads * tiles_per_head)
        in_order = tiles.repeated(runs, heads)
    else:
        split = _split_unequal(estimate, call, runs, heads)
        section = heads if split.tiles else _section_heads(kernel, call, heads, tiles_per_head)
        in_order = tiles.scaled(runs, heads)  # as one section; several take about as long
    jobs = heads * tiles_per_head - split.tiles + split.partials
    workgroups = _workgroups(kernel, call, jobs)
    cycles = estimate.cycles(in_order, split)
    return Grid(jobs, workgroups, split, section, section * tiles_per_head, equal, cycles)


class _Estimate:
    def __init__(self, kernels: Kernels, call: Call) -> None:
        self._kernel, self._call = kernels.attention, call
        self._costs, self._combine = cost.of_attention(self._kernel), cost.of_pass(kernels.combine)
        self.units = call.chip.compute_units
        self.reached_units = tiles.reached_units(self._kernel, call)

    def cycles(self, runs: list[Run], split: Split, busy: bool = False) -> float:
        """`busy` says that these are the last tiles of a longer grid."""
        combine = 0.0
        if split.tiles:
            before, rest = tiles.cut(runs, split.first)
            shared, after = tiles.cut(rest, split.tiles)
            n = split.kv_splits
            shared = [Run(count, rows, ceil(blocks / n), True) for count, rows, blocks, _ in shared]
            runs = before + tiles.repeated(shared, n) + after
            rows = n * sum([run.tiles * run.rows for run in shared])
            combine = self._combine.total(rows, self.units, n)

        costs, tile_rows, varlen = self._costs, self._kernel.tile_rows, self._call.varlen
        working = [run for run in runs if run.rows]
        crowding = 1 if busy else min(1, tiles.count(working) / self.units)
        jobs = [(run.tiles, costs.job(run, tile_rows, crowding, varlen)) for run in runs]
        starts = ceil_div(_workgroups(self._kernel, self._call, tiles.count(working)), self.units)
        attention = cost.makespan(jobs, self.reached_units) + starts * costs.overlap
        return costs.launch + attention + combine


def _split_last_round(estimate: _Estimate, tile: Run, count: int) -> Split:
    """Equal tiles leave only the last round partly filled."""
    tail = [tile._replace(tiles=count % estimate.units)]
    choices = [Split(), *_splits_of_all(tail, estimate.units)]
    best = min(choices, key=lambda split: estimate.cycles(tail, split, count > estimate.units))
    return best._replace(first=count - best.tiles)


def _split_unequal(estimate: _Estimate, call: Call, runs: list[Run], heads: int) -> Split:
    """Causal tiles end short, and it is the first that may outlast the rest.

    If they are nearly equal, it is the last round again that may be split.
    """
    units, whole = estimate.units, 0
    if tiles.count(runs) * heads > _MAX_SPLIT_ROUNDS * units:
        return Split()
    if tiles.are_nearly_equal(call):
        whole = _in_full_rounds(runs, heads, estimate.reached_units)
    tail = tiles.cut(runs, whole)[1]
    if not 0 < tiles.count(tail) * heads <= MAX_PARTIALS_PER_CU * units:
        return Split()

    in_order = tiles.scaled(tail, heads)
    choices = [Split(), *_splits_of_all(in_order, units)]
    fair_share = sum(run.tiles * run.blocks for run in in_order) / units
    for kv_splits in _LONG_TILE_SPLITS:
        longest_whole = max(fair_share, max(run.blocks for run in tail) / kv_splits)
        too_long = sum(run.tiles for run in tail if run.blocks > longest_whole)
        start_at_once = max(0, units // heads - 1) // kv_splits  # beside the longest whole tile
        if count := heads * min(too_long, start_at_once):
            choices.append(Split(0, count, kv_splits))
    best = min(choices, key=lambda split: estimate.cycles(in_order, split, whole > 0))
    return best._replace(first=whole * heads)


def _splits_of_all(runs: list[Run], units: int) -> Iterator[Split]:
    """A few counts of KV splits: small ones, those that just fill a round, and shares of those."""
    count, longest = tiles.count(runs), int(max(run.blocks for run in runs))
    if not (working := sum(run.tiles for run in runs if run.rows)):
        return
    most = min(longest, MAX_PARTIALS_PER_CU * units // count, _MAX_KV_SPLITS)
    one_round, two_rounds = (min(most, rounds * units // working) for rounds in (1, 2))
    tried = {2, 3, 4, most, two_rounds, *(one_round * n // 4 for n in (1, 2, 3, 4))}
    # A split's share of blocks is rounded up, which may leave the last splits none.
    useful = {ceil_div(longest, ceil_div(longest, n)) for n in tried if 1 < n <= most}
    yield from (Split(0, count, kv_splits) for kv_splits in sorted(useful))


def _in_full_rounds(runs: list[Run], heads: int, units: int) -> int:
    """How many of each head's tiles start before the last, partly filled round."""
    room = sum(run.tiles for run in runs if run.rows) * heads // units * units // heads
    whole = 0
    for run in runs:
        if run.rows and run.tiles > room:
            return whole + room
        whole, room = whole + run.tiles, room - run.tiles * (run.rows > 0)
    return whole


def _workgroups(kernel: Kernel, call: Call, jobs: int) -> int:
    """With several persistent workgroups for each CU, the hardware evens out their lengths."""
    if not kernel.persistent:
        return jobs
    fill = call.chip.compute_units
    if _is_ragged(call):
        if jobs < _FEW_RAGGED_JOBS_PER_CU * fill or call.seqlen_k - call.seqlen_q >= _LONG_PREFIX:
            return jobs
        fill *= _RAGGED_WORKGROUPS_PER_CU
    return min(jobs, fill * ceil_div(jobs, fill * kernel.max_jobs))


def _is_ragged(call: Call) -> bool:
    return call.varlen and call.batch > 1


def _section_heads(kernel: Kernel, call: Call, heads: int, tiles_per_head: int) -> int:
    """The fewest that give each XCD whole heads and still end evenly, to share L2 best."""
    units, xcds, jobs = call.chip.compute_units, call.chip.xcds, heads * tiles_per_head
    sizes = (n for n in range(xcds, min(heads, _MAX_SECTION_HEADS), xcds) if heads % n == 0)
    if not (kernel.persistent and call.causal and jobs > units) or _is_ragged(call):
        return next((n for n in sizes if n * tiles_per_head >= _SECTION_ROUNDS * units), heads)
    return _evenly_dealt_section(kernel, call, islice(sizes, _TRIED_SECTIONS))


def _evenly_dealt_section(kernel: Kernel, call: Call, sections: Iterator[int]) -> int:
    """The first that shares causal tiles out about as evenly as one section of every head does.

    Persistent workgroups take jobs in a fixed order: even rounds forwards, odd ones backwards.
    """
    heads, tiles_per_head = tiles.numbering(kernel, call)
    jobs, costs = heads * tiles_per_head, cost.of_attention(kernel)
    workgroups = _workgroups(kernel, call, jobs)
    # Neighbours on different XCDs get tiles of one length, so one XCD's workgroups stand for all.
    # Where a CU gets several in turn, a sample is enough.
    sampled = range(0, workgroups, call.chip.xcds * (workgroups // call.chip.compute_units))
    trip = 2 * workgroups
    queues = [[*range(own, jobs, trip), *range(trip - 1 - own, jobs, trip)] for own in sampled]

    # A head's tiles shorten by equal steps.
    working = sum(run.tiles for run in tiles.of_head(kernel, call) if run.rows)
    first = costs.job(Run(1, kernel.tile_rows, call.seqlen_k / kernel.block_keys), 0, crowding=1)
    step = costs.block * min(call.seqlen_q, call.seqlen_k) / kernel.block_keys / max(1, working)

    def longest(section: int) -> float:
        places = ([job // section % tiles_per_head for job in queue] for queue in queues)
        return max(sum([first - n * step for n in each if n < working]) for each in places)

    enough = _DEAL_SLACK * longest(heads)
    return next((n for n in sections if longest(n) <= enough), heads)
