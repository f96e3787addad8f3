"""Turns cases into the rows that benchmarks/cycles.py prints. Every figure is modelled."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cdnasim import timing
from cdnasim.timing import Parameters
from modelled import aiter_v3, estimate, full_run, ours
from modelled.cases import FULL_RUNS, Case
from modelled.problem import Contender, Problem

Row = dict[str, Any]


def measure(case: Case, chip: Parameters, cautious: Parameters | None = None) -> Row:
    """With a second table, each figure comes again as `cautious_<name>`."""
    row: Row = {"case": case.name, "group": case.group} | _figures(case, chip)
    if cautious:
        again = _figures(case, cautious).items()
        row |= {f"cautious_{name}": value for name, value in again if name != "skipped"}
    if case.rival:
        row["rival"] = case.rival.name
    if case.family:
        row["family"] = case.family
    if "skipped" not in row and case.rival is not ours and not case.times_loop:
        # Routing is told the rounding in which AITER would have run.
        routed = replace(case.problem, rounding=(case.rival_problem or case.problem).rounding)
        row["routed_to"] = ours.default_path(routed)
        if case.family and not routed.fp8:
            row["forecast"] = ours.forecast_ratio(routed)
    return row


def _figures(case: Case, chip: Parameters) -> Row:
    """`ratio` is the rival's cycles over ours, for equal work."""
    row: Row = {"busy": None, "ratio": None}
    sides: dict[str, tuple[Contender, Problem]] = {"": (case.contender, case.problem)}
    if case.rival:
        sides["rival_"] = case.rival, case.rival_problem or case.problem
    for prefix, (contender, problem) in sides.items():
        if reason := contender.why_not(problem):
            row["skipped"] = reason
            continue
        figures = (_loop if case.times_loop else _call)(contender, problem, chip)
        row |= {prefix + name: value for name, value in figures.items()}
    if case.rival and "skipped" not in row:
        row["ratio"] = _ratio(case, chip)
    return row


def sensitivity(cases: Sequence[Case], chip: Parameters) -> Iterator[Row]:
    """Each case's ratio with one assumed parameter halved or doubled, and without the fit."""
    settings: dict[str, Parameters] = {"none": chip}
    settings["register_return_cycles = 0"] = replace(chip, register_return_cycles=0)
    for name in timing.assumed(cases[0].problem.arch):
        for label, factor in (("/ 2", 0.5), ("x 2", 2)):
            settings[f"{name} {label}"] = replace(chip, **{name: factor * getattr(chip, name)})
    for change, changed in settings.items():
        yield {"change": change} | {case.name: _ratio(case, changed) for case in cases}


def against_full_runs(arch: str, chip: Parameters) -> Iterator[Row]:
    contenders: tuple[Contender, ...] = ours, aiter_v3
    for name, problem in FULL_RUNS[arch].items():
        small = full_run.shrunk(chip, problem.units)
        for contender in contenders:
            if not contender.why_not(problem):
                guess = estimate.whole_call(contender, problem, small)
                full = full_run.whole_call(contender, problem, small)
                figures = {"extrapolated": round(guess), "full run": round(full)}
                yield {"case": name, "kernel": contender.name, **figures, "ratio": guess / full}


def _ratio(case: Case, chip: Parameters) -> float:
    assert case.rival
    theirs, mine = (case.rival, case.rival_problem or case.problem), (case.contender, case.problem)
    if case.times_loop:
        return _cycles_per_score(*theirs, chip) / _cycles_per_score(*mine, chip)
    return estimate.whole_call(*theirs, chip) / estimate.whole_call(*mine, chip)


def _cycles_per_score(contender: Contender, problem: Problem, chip: Parameters) -> float:
    tile = contender.tile(problem)
    return estimate.iteration_cycles(contender, problem, chip) / (tile.queries * tile.keys)


def _loop(contender: Contender, problem: Problem, chip: Parameters) -> Row:
    loop = estimate.loop(contender, problem, chip)
    traffic = estimate.traffic(contender, problem)
    return {
        "busy": loop.busy,
        "cycles": round(loop.cycles),
        "fixed_cycles": round(loop.fixed_cycles),
        "first_tile_cycles": round(loop.first_tile_cycles),
        "conflict_cycles": round(traffic.conflict_cycles),
        "lds_bytes_per_mfma": round(traffic.lds_bytes / traffic.matrix_instructions),
        "l1_bytes_per_mfma": round(traffic.l1_bytes / traffic.matrix_instructions),
        "mfma_cycles": round(traffic.matrix_cycles / traffic.matrix_instructions),
    }


def _call(contender: Contender, problem: Problem, chip: Parameters) -> Row:
    """Here `busy` counts only the scores that the mask keeps, over all the CUs' cycles."""
    cycles = estimate.whole_call(contender, problem, chip)
    useful = problem.scores * problem.matrix_cycles(1, 1)
    row = {"busy": useful / (cycles * chip.compute_units), "cycles": round(cycles)}
    if problem.window:
        rate = _cycles_per_score(contender, replace(problem, window=0, causal=False), chip)
        row["over_dense_rate"] = cycles * chip.compute_units / (problem.scores * rate)
    return row
