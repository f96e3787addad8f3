"""A quick forecast of the cycle model, for routing: our gfx942 kernel against AITER's assembly.

Which is ahead turns on how their tiles fill the GPU, so no list of shapes could say.
"""

from collections import Counter
from itertools import groupby
from math import ceil, inf
from typing import Any

from wavepair.core import config
from wavepair.core.call import Call
from wavepair.paths.hip import catalog, schedule, splits
from wavepair.paths.hip.catalog import STRIPS, Kernel

_Job = tuple[int, float]  # queries, and the cycles of its loop


def lead_over_aiter(call: Call) -> float:
    """AITER's cycles over ours, for a call that our kernel accepts."""
    kernel = catalog.find(call)
    assert isinstance(kernel, Kernel), kernel
    empty = 0 in (call.batch, call.heads, call.all_queries)
    return inf if empty else _aiter_cycles(call) / _our_cycles(kernel, call)


def _our_cycles(kernel: Kernel, call: Call) -> float:
    costs, grid = config.table("forecast")["ours"], schedule.grid(kernel, call)
    lengths = _lengths(call) if call.varlen else [(call.seqlen_q, call.seqlen_k)]
    jobs: list[_Job] = []
    for strips, blocks in schedule.tiles_of_head(kernel, call, lengths):
        block = costs["block" if strips > STRIPS // 2 else "lone_block"]
        jobs.append((strips * kernel.strip_rows, blocks * block))

    heads, count = grid.schedule.section_heads.value, grid.whole_tiles + grid.split_tiles
    units = call.chip.compute_units
    if not splits.worth_dealing(count, units):
        return _cycles([(job, count // len(jobs)) for job in jobs], costs, units)
    jobs = [job for job in jobs for _ in range(heads)] * (count // (heads * len(jobs)))
    first = grid.schedule.first_split_tile
    split = slice(first, first + grid.split_tiles)
    jobs[split] = parts = [
        (queries, loop / grid.parts) for queries, loop in jobs[split]
    ] * grid.parts
    merge = splits.merge_time(kernel, sum(queries > 0 for queries, _ in parts), units)

    # Jobs go to the XCDs in turn, so unless each has heads of its own, spare tiles fall unevenly.
    dies = call.chip.xcds if heads % call.chip.xcds and not grid.schedule.equal_tiles else 1
    shares = ([(job, len(list(run))) for job, run in groupby(jobs[n::dies])] for n in range(dies))
    return max(_cycles(runs, costs, units // dies) for runs in shares) + merge * costs["block"]


def _aiter_cycles(call: Call) -> float:
    """A causal workgroup takes a tile and its mirror, even if that is the same tile."""
    costs = config.table("forecast")["aiter"]
    rows, block = costs["tile_rows"], costs["block"][call.rounding]
    runs = []
    for (queries, keys), count in Counter(_lengths(call)).items():
        last = (queries - 1) // rows
        paired = call.causal and last > 0
        for index in range(last // 2 + 1 if paired else last + 1):
            tiles = (index, last - index) if paired else (index,)
            seen = (keys - paired * max(0, queries - (n + 1) * rows) for n in tiles)
            loop = sum(ceil(max(n, 1) / costs["block_keys"]) for n in seen) * block
            own_queries = sum(min(rows, queries - n * rows) for n in tiles)
            runs.append(((own_queries, loop + paired * costs["tile"]), count * call.heads))
    return _cycles(runs, costs, call.chip.compute_units)


def _lengths(call: Call) -> list[tuple[int, int]]:
    """The host knows only the longest and the total. The rest are taken to have equal shares."""
    longest = min(call.seqlen_q, call.all_queries)
    queries = min(longest, (call.all_queries - longest) // max(1, call.batch - 1))
    lengths = [(queries, max(1, call.seqlen_k - longest + queries))] * call.batch
    lengths[call.batch // 2] = longest, call.seqlen_k
    return lengths


def _cycles(runs: list[tuple[_Job, int]], costs: dict[str, Any], units: int) -> float:
    runs = [(job, count) for job, count in runs if job[0]]
    crowding = min(1, sum(count for _, count in runs) / units)
    times = [
        (costs["tile"] + crowding * (costs["crowd"] + costs["row"] * queries) + loop, count)
        for (queries, loop), count in runs
    ]
    return costs["launch"] + splits.makespan(times, units)
