"""The cycles of a loop and of a whole call, from a few simulated workgroups.

Every contender gets the same rules. A workgroup of its attention kernel is simulated at three key
lengths, on small problems of the same variant. The real launch's workgroups are priced from that
curve and dealt to the XCDs and CUs in the hardware's order.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from cdnasim import timing
from cdnasim.timing import Parameters
from modelled.problem import EMPTY, WHOLE, Contender, Job, Problem, Step, inputs

# Keys beyond those on a causal diagonal, by chip and by whether the inputs have 8 bits. The last
# two give the loop's cost, so they lie a whole number of unrolled iterations apart.
_PROBE_KEYS = {
    ("gfx942", False): (128, 512, 1024),
    ("gfx942", True): (128, 512, 1024),
    ("gfx950", False): (128, 640, 1408),
    ("gfx950", True): (128, 768, 1792),
}
_OVERLAP_PROBE_KEYS, _EXAMPLE_KEYS = 768, 1024
_SPARSE_PROBE_BLOCKS = 64
_MOST_SAMPLED_WORKGROUPS = 16
_LARGE_CALLS_KEPT = 8  # each holds its tensors


class Loop(NamedTuple):
    cycles: float  # per iteration
    busy: float  # the share of them that the QK and PV products take
    fixed_cycles: float  # per tile; in a persistent kernel, for each after a workgroup's first
    first_tile_cycles: float  # the fixed cost of a workgroup with one tile


class Traffic(NamedTuple):
    """Per iteration."""

    matrix_instructions: float
    matrix_cycles: float
    lds_bytes: float
    l1_bytes: float
    conflict_cycles: float


class Crowd(NamedTuple):
    """Rounded, so that launches can share timings."""

    busy_units: int
    sharers: int  # CUs of an XCD that read the same keys at once


class Sample(NamedTuple):
    """One recorded workgroup. It is its own key in the caches, by way of `step`."""

    step: Step
    workgroup: int

    @property
    def job(self) -> Job:
        return self.step.jobs[self.workgroup]


def iteration_cycles(contender: Contender, problem: Problem, chip: Parameters) -> float:
    crowd = crowd_of(attention_step(contender, problem).jobs, chip)
    short, long = _curve(contender, problem)[-2:]
    more = _cycles(long, chip, crowd) - _cycles(short, chip, crowd)
    return more / (long.job.blocks - short.job.blocks)


def loop(contender: Contender, problem: Problem, chip: Parameters) -> Loop:
    crowd = crowd_of(attention_step(contender, problem).jobs, chip)
    cycles, tile = iteration_cycles(contender, problem, chip), contender.tile(problem)
    busy = problem.matrix_cycles(tile.queries, tile.keys) / cycles
    long = _curve(contender, problem)[-1]
    fixed = _cycles(long, chip, crowd) - cycles * long.job.blocks
    return Loop(cycles, busy, fixed - _overlap(contender, problem, chip, crowd), fixed)


@cache
def traffic(contender: Contender, problem: Problem) -> Traffic:
    short, long = _curve(contender, problem)[-2:]
    less, more = (timing.profile(timing.run(_trace(x))) for x in (short, long))
    blocks = long.job.blocks - short.job.blocks
    return Traffic(*((getattr(more, x) - getattr(less, x)) / blocks for x in Traffic._fields))


def longest_run(contender: Contender, problem: Problem, chip: Parameters) -> timing.Run:
    """The longest simulated workgroup, to look into."""
    sample = _curve(contender, problem)[-1]
    crowd = crowd_of(attention_step(contender, problem).jobs, chip)
    return timing.run(_trace(sample), chip, company(sample.step, crowd))


@cache
def whole_call(contender: Contender, problem: Problem, chip: Parameters) -> float:
    launches = [
        _attention_launch(contender, problem, step, chip)
        if step.jobs
        else uniform_launch(step, chip)
        for step in _steps(contender, problem)
    ]
    return sum(launches)


def attention_step(contender: Contender, problem: Problem) -> Step:
    return next(step for step in _steps(contender, problem) if step.jobs)


def crowd_of(jobs: Sequence[Job], chip: Parameters) -> Crowd:
    xcds = int(chip.xcds)
    per_xcd = int(chip.compute_units) // xcds
    streams = [job.stream for job in jobs[::xcds] if job.kind != EMPTY] or [None]
    rounds = [streams[n : n + per_xcd] for n in range(0, len(streams), per_xcd)]
    sharers = len(streams) / sum(len(set(each)) for each in rounds)
    quarter = chip.compute_units / 4
    working = min(chip.compute_units, sum(job.kind != EMPTY for job in jobs))
    return Crowd(round(quarter * math.ceil(working / quarter)), 2 ** int(math.log2(sharers)))


def company(step: Step, crowd: Crowd) -> timing.Company:
    return timing.Company(crowd.busy_units, dict.fromkeys(step.streamed, crowd.sharers))


def _attention_launch(
    contender: Contender, problem: Problem, step: Step, chip: Parameters
) -> float:
    tile, jobs = contender.tile(problem), step.jobs
    if sum(job.queries * job.blocks * tile.keys for job in jobs) < problem.scores:
        raise ValueError(f"the jobs that {contender.name} lists leave some of the work out")
    crowd = crowd_of(jobs, chip)

    @cache
    def as_whole(queries: int, count: int) -> float:
        curve = _curve(contender, problem, queries)
        blocks = [sample.job.blocks for sample in curve]
        cycles = [_cycles(sample, chip, crowd) for sample in curve]
        slope = (cycles[-1] - cycles[-2]) / (blocks[-1] - blocks[-2])
        nearest = min(max(count, blocks[0]), blocks[-1])
        return float(np.interp(nearest, blocks, cycles)) + slope * (count - nearest)

    @cache
    def extra(queries: int, kind: str) -> float:
        if kind == WHOLE:
            return 0
        sample = _example(contender, problem, kind, queries)
        return _cycles(sample, chip, crowd) - as_whole(queries, sample.job.blocks)

    @cache
    def for_each_mean_block() -> float:
        exact, means = (_curve(contender, replace(problem, all_means=x))[-1] for x in (False, True))
        more = _cycles(means, chip, crowd) - _cycles(exact, chip, crowd)
        return more / (means.job.mean_blocks - exact.job.mean_blocks)

    def price(job: Job) -> float:
        queries = math.ceil((job.queries + job.padding) / tile.step) * tile.step or tile.queries
        means = job.mean_blocks and (job.mean_blocks - 1) * for_each_mean_block()  # a probe has one
        return as_whole(queries, job.blocks) + extra(queries, job.kind) + means

    trace = _trace(_curve(contender, problem)[-1])
    resident = timing.resident_workgroups(trace, chip)
    assert resident == 1, "workgroups that share a CU would have to be timed together"
    prices = list(map(price, jobs))
    if step.queues:
        saved = _overlap(contender, problem, chip, crowd)
        working = ([n for n in each if jobs[n].kind != EMPTY] or each[:1] for each in step.queues)
        prices = [sum(prices[n] for n in each) - saved * (len(each) - 1) for each in working]
    return timing.launch_overhead(trace, chip) + timing.makespan(prices, chip)


def _overlap(contender: Contender, problem: Problem, chip: Parameters, crowd: Crowd) -> float:
    """What a persistent workgroup saves on each further tile, against starting afresh."""
    if not attention_step(contender, problem).queues:
        return 0
    probe = _small(contender, replace(problem, real_inputs=False), _OVERLAP_PROBE_KEYS, None)
    probes = (replace(probe, heads=n * probe.heads, kv_heads=n) for n in (1, 2, 4))
    one, two, four = (_cycles(next(_samples(contender, x, WHOLE)), chip, crowd) for x in probes)
    return one - (four - two) / 2


def uniform_launch(step: Step, chip: Parameters) -> float:
    """Times some of the workgroups that one CU gets, side by side, and scales to all of them."""
    dealt = range(0, step.workgroups, int(chip.compute_units))
    trace = _recorded(step, step.sampled or dealt[:_MOST_SAMPLED_WORKGROUPS])
    # Few, long workgroups leave some CUs one short, whose share of memory then goes to the others.
    busy_units = step.workgroups / (len(dealt) if step.sampled else 1)
    cycles = timing.run(trace, chip, timing.Company(busy_units)).cycles
    return timing.launch_overhead(trace, chip) + cycles * len(dealt) / len(trace.workgroups)


def _small(contender: Contender, problem: Problem, keys: int, queries: int | None) -> Problem:
    """One tile, full unless `queries` says, on one CU so that nothing splits it."""
    tile = contender.tile(problem)
    queries = (queries or tile.queries) // tile.heads
    if problem.window:  # both of its edges lie inside the sequence
        problem, keys = replace(problem, window=max(keys, 1)), keys + tile.keys
    if problem.density < 1:  # lists of any length start alike, with one block of the same means
        total = _SPARSE_PROBE_BLOCKS * tile.keys
        problem, keys = replace(problem, density=keys / total), total
    lengths = ((queries, keys + queries * problem.causal),)
    return replace(problem, lengths=lengths, heads=tile.heads, kv_heads=1, compute_units=1)


def _curve(contender: Contender, problem: Problem, queries: int | None = None) -> list[Sample]:
    fewest, *more = _PROBE_KEYS[problem.arch, problem.fp8]
    keys = (0 if problem.causal else fewest, *more)
    probes = (_small(contender, problem, n, queries) for n in keys)
    return [next(_samples(contender, probe, WHOLE)) for probe in probes]


def _example(contender: Contender, problem: Problem, kind: str, queries: int) -> Sample:
    """A short job of another kind. Those arise with more CUs than tiles, or with several tiles."""
    small = _small(contender, problem, _EXAMPLE_KEYS, queries)
    rows = contender.tile(problem).queries
    probes = [
        replace(small, compute_units=problem.units),
        replace(small, lengths=((2 * rows, 2 * rows),)),
        replace(small, lengths=((4 * rows, 4 * rows), (rows, rows))),
    ]
    for probe in probes:
        for sample in _samples(contender, probe, kind):
            return sample
    raise LookupError(f"no small problem gives {contender.name} a job of the kind {kind!r}")


def _samples(contender: Contender, probe: Problem, kind: str) -> Iterator[Sample]:
    step = _ready_step(contender, probe)
    return (Sample(step, n) for n, job in enumerate(step.jobs) if job.kind == kind)


@cache
def _ready_step(contender: Contender, probe: Problem) -> Step:
    """The attention launch, after any that prepare its operands have run."""
    for step in contender.steps(probe, inputs(probe, filled=True)):
        if step.jobs:
            return step
        step.record()
    raise LookupError(f"{contender.name} makes no attention launch")


@lru_cache(_LARGE_CALLS_KEPT)
def _steps(contender: Contender, problem: Problem) -> list[Step]:
    return contender.steps(problem, inputs(problem, filled=False))


@lru_cache(_LARGE_CALLS_KEPT)
def _recorded(step: Step, workgroups: Sequence[int]) -> timing.Trace:
    return step.record(workgroups)


@cache
def _trace(sample: Sample) -> timing.Trace:
    return sample.step.record([sample.workgroup])


@cache
def _cycles(sample: Sample, chip: Parameters, crowd: Crowd) -> int:
    return timing.run(_trace(sample), chip, company(sample.step, crowd)).cycles
