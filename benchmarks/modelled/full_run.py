"""Checks the extrapolation: times every workgroup of a call, on a chip small enough for that."""

from dataclasses import replace

from cdnasim import timing
from cdnasim.timing import Parameters
from modelled import estimate
from modelled.problem import Contender, Problem, Step, inputs


def shrunk(chip: Parameters, units: int) -> Parameters:
    """One XCD of a few CUs, each with the share of the L2 and of memory that it had."""
    share = units / chip.compute_units
    of_l2 = ("l2_bytes", "l2_read_rate", "l2_write_rate")
    l2 = {name: getattr(chip, name) * share * chip.xcds for name in of_l2}
    return replace(chip, compute_units=units, xcds=1, memory_rate=chip.memory_rate * share, **l2)


def whole_call(contender: Contender, problem: Problem, chip: Parameters) -> float:
    return sum(_launch(step, chip) for step in contender.steps(problem, inputs(problem, True)))


def _launch(step: Step, chip: Parameters) -> float:
    """Each CU runs its workgroups back to back, with its caches and queues carried over."""
    trace = step.record()
    company = timing.Company(busy_units=step.workgroups)
    if step.jobs:
        company = estimate.company(step, estimate.crowd_of(step.jobs, chip))
    alone = [timing.run(trace.only([n]), chip, company).cycles for n in range(step.workgroups)]
    queues = filter(None, timing.deal(alone, chip))
    cycles = max(timing.run(trace.only(queue), chip, company).cycles for queue in queues)
    return timing.launch_overhead(trace, chip) + cycles
