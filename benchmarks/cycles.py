"""Modelled cycles of wavepair's kernels beside AITER's. See docs/reference/performance.md."""

import argparse
import json
import sys
from collections.abc import Sequence
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path

import torch

sys.path.insert(1, str(Path(__file__).parents[1]))  # for toolchain/ and examples/

from cdnasim import timing
from cdnasim.timing import timeline
from modelled import estimate, rows, tables
from modelled.cases import CASES, GROUPS, Case
from modelled.rows import Row

RECORDED = Path(__file__).with_name("recorded_cycles.json")
MANUAL = Path(__file__).parents[1] / "docs/reference/performance.md"
_DEFAULT_GROUPS = ("loops", "calls", "precisions", "serving", "windows", "sparse")
_TIMELINE_ITERATIONS = 2


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        chip = timing.parameters(options.arch, options.cautious, **dict(options.set))
    except ValueError as error:
        parser.error(str(error))
    if options.record and (options.set or options.cautious or options.sensitivity):
        parser.error("--record takes the model's own parameters")
    cases = _chosen(options)
    if options.record and options.case and any(case.family for case in cases):
        parser.error("--record takes the sweep only as a whole")
    if not cases:
        parser.error(f"no such case on {options.arch}")
    torch.set_num_threads(1)

    if options.profile or options.timeline:
        _look_into(cases[0], chip, options)
        return
    both = options.both or options.record
    cautious = timing.parameters(options.arch, True, **dict(options.set)) if both else None
    if options.full_run:
        results = list(rows.against_full_runs(options.arch, chip))
        sections = {"full-run": tables.markdown(results)}
    elif options.sensitivity:
        results = list(rows.sensitivity(cases, chip))
        sections = {"sensitivity": tables.of_sensitivity(results)}
    else:
        results = [rows.measure(case, chip, cautious) for case in cases]
        groups = groupby(results, lambda row: row["group"])
        sections = {name: tables.of_cases(list(group)) for name, group in groups}
        if "sweep" in sections:
            sections["sweep by family"] = tables.of_families(results)

    if options.record:
        _record(options.arch, results, sections)
    if options.json:
        print(json.dumps(results, indent=1))
    else:
        label = "cautious" if options.cautious else "best fit"
        label += ", cautious in brackets" * ("cautious_busy" in results[0])
        print("\n\n".join(f"{x} (modelled, {label})\n\n{table}" for x, table in sections.items()))


def _parser() -> argparse.ArgumentParser:
    def setting(text: str) -> tuple[str, float]:
        name, value = text.split("=")
        return name, float(value)

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--arch", choices=CASES, required=True)
    add("--json", action="store_true", help="print a list of rows")
    add("--group", nargs="+", choices=GROUPS, help=f"default: {' '.join(_DEFAULT_GROUPS)}")
    add("--case", nargs="+", metavar="PATTERN", help="cases by name, such as '*-rtz'")
    add("--set", nargs="+", type=setting, default=[], metavar="NAME=VALUE", help="parameters")
    add("--record", action="store_true", help=f"update these rows of {MANUAL.name} and the JSON")
    table = parser.add_mutually_exclusive_group().add_argument
    table("--cautious", action="store_true", help="use the cautious table, not the best fit")
    table("--both", action="store_true", help="add the cautious table's figures to each row")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--sensitivity", action="store_true", help="halve and double each assumed parameter")
    mode("--full-run", action="store_true", help="check the extrapolation on small calls")
    mode("--profile", action="store_true", help="list our loop in the first case, with its stalls")
    mode("--timeline", type=Path, metavar="FILE", help="draw a wave pair in that loop")
    return parser


def _chosen(options: argparse.Namespace) -> list[Case]:
    cases = CASES[options.arch]
    if options.case:
        return [case for case in cases if any(fnmatch(case.name, x) for x in options.case)]
    if options.sensitivity and not options.group:
        return [case for case in cases if case.sensitivity]
    return [case for case in cases if case.group in (options.group or _DEFAULT_GROUPS)]


def _look_into(case: Case, chip: timing.Parameters, options: argparse.Namespace) -> None:
    run = estimate.longest_run(case.contender, case.problem, chip)
    iteration = round(estimate.iteration_cycles(case.contender, case.problem, chip))
    start = run.cycles * 2 // 5
    if options.timeline:
        end = start + _TIMELINE_ITERATIONS * iteration
        timeline.draw(run, options.timeline, start, end, f"{options.arch}, {case.name}")
    else:
        profile = timing.profile(run, start, start + 4 * iteration)
        print(profile.listing(), profile.summary(), sep="\n\n")


def _record(arch: str, results: Sequence[Row], sections: dict[str, str]) -> None:
    """Cases that did not run keep their rows."""
    for name, table in sections.items():
        if name == "sweep":  # the manual has only its summary
            continue
        if names := [case.name for case in CASES[arch] if case.group == name]:
            known = tables.rows_in(MANUAL, f"{arch} {name}") | {x["case"]: x for x in results}
            table = tables.of_cases([known[x] for x in names if x in known])
        tables.replace_in(MANUAL, f"{arch} {name}", table)
    if "loops" in sections:
        loops = [row for row in results if row["group"] == "loops" and "cycles" in row]
        recorded = json.loads(RECORDED.read_text())
        recorded[arch] |= {row["case"]: row["cycles"] for row in loops}
        recorded[f"{arch} cautious"] |= {row["case"]: row["cautious_cycles"] for row in loops}
        RECORDED.write_text(json.dumps(recorded, indent=2) + "\n")


if __name__ == "__main__":
    main()
