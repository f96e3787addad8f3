"""Fits the terms of the HIP path's cost estimate to the cycle model, and records them.

A variant's loop is timed as benchmarks/cycles.py times it. Its fixed costs come from a few small
tiles, with the GPU nearly idle and with every CU busy. The passes are timed as whole launches.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(1, str(Path(__file__).parents[1]))  # for toolchain/

from cdnasim import timing
from modelled import aiter_v3, estimate, ours, sparse
from modelled.problem import EMPTY, WHOLE, Contender, Inputs, Problem, Step, Tile, inputs
from wavepair.core import config
from wavepair.core.call import ROUNDINGS
from wavepair.paths.hip import aiter_cost, cost, manifest
from wavepair.paths.hip.manifest import Kernel
from wavepair.paths.hip.sparse.geometry import Geometry

RECORDED = Path(__file__).parents[1] / "configs/costs.toml"
_HEADER = """\
# Modelled cycles of each kernel variant and of AITER's, written by benchmarks/costs.py.
# backend/wavepair/paths/hip/cost.py explains the terms. A variant that is missing gets rough ones.
"""
_PROBE_BLOCKS = (4, 8)
_SHARERS = 4  # CUs of an XCD that read the same keys at once
_SPARSE_SHAPES = (12, 8192), (40, 8192), (2, 32760), (12, 32760), (40, 16384), (40, 75600)

Terms = dict[str, float]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="variants, such as 'gfx950*'; default: all")
    parser.add_argument("--record", action="store_true", help=f"update {RECORDED.name}")
    options = parser.parse_args(argv)
    fits = variants()
    chosen = [key for key in fits if any(fnmatch(key, x) for x in options.patterns or "*")]
    if not chosen:
        parser.error("no such variant; there are:\n  " + "\n  ".join(fits))
    torch.set_num_threads(1)

    table = dict(config.table("costs"))
    for key in chosen:
        table[key] = fits[key]()
        print(_entry(key, table[key]), flush=True)
        if options.record:
            entries = [_entry(each, table[each]) for each in sorted(fits) if each in table]
            RECORDED.write_text("\n".join([_HEADER, *entries, ""]))


def variants() -> dict[str, Callable[[], Terms]]:
    """How to fit each."""
    fits: dict[str, Callable[[], Terms]] = {}
    for kernel in manifest.kernels():
        if "sparse" in kernel.features:  # a listed loop has the costs of the dense one
            fits.setdefault(cost.sparse_variant(kernel), partial(_fit_sparse_passes, kernel))
        elif kernel.role != "sparse":
            fit = _fit_ours if kernel.role == "attention" else _fit_pass
            fits.setdefault(cost.variant(kernel), partial(fit, kernel))
    for arch in aiter_cost.BLOCK_KEYS:
        for rounding in ROUNDINGS:
            for causal in (False, True):
                problem = Problem(arch, ((256, 256),), 1, 1, causal, rounding)
                key = aiter_cost.variant(arch, rounding, causal)
                fits.setdefault(key, partial(_fit_attention, aiter_v3, problem))
    return fits


def _entry(key: str, terms: Terms) -> str:
    listed = ", ".join(
        f"{name} = {round(x, 1 if abs(x) < 100 else None)}" for name, x in terms.items()
    )
    return f"{json.dumps(key)} = {{ {listed} }}"


def _fit_ours(kernel: Kernel) -> Terms:
    return _fit_attention(*_reaching(kernel))


def _fit_attention(contender: Contender, problem: Problem) -> Terms:
    chip, tile = timing.parameters(problem.arch), contender.tile(problem)
    rows, (few, many) = tile.queries, _PROBE_BLOCKS

    def busy_and_quiet(step: Step, workgroup: int = 0) -> Iterator[float]:
        """The workgroup's cycles with every CU busy, and then with a quarter of them."""
        trace = step.record([workgroup])
        overheads.append(timing.launch_overhead(trace, chip))
        for share in (1, 4):
            company = estimate.company(step, estimate.Crowd(problem.units // share, _SHARERS))
            yield timing.run(trace, chip, company).cycles

    def probe(queries: int, blocks: int, **changes: Any) -> Step:
        small = {"lengths": ((queries, blocks * tile.keys),), "compute_units": 1, **changes}
        return _attention_step(contender, replace(problem, **small))

    long = replace(problem, lengths=((16384, 16384),), heads=32, kv_heads=32)
    block, diagonal = estimate.loop(contender, long, chip).cycles, rows // tile.keys
    overheads: list[float] = []
    facts, cycles = [], []
    for queries, blocks in ((rows, few), (rows // 2, few), (rows // 2, many)):
        step = probe(queries, blocks + diagonal * problem.causal)
        loop, full = step.jobs[0].blocks, queries == rows
        cycles += [x - full * loop * block for x in busy_and_quiet(step)]
        facts += [(loop * (not full), 1, x, x * queries) for x in (1, 1 / 4)]
    fitted = _least_squares(("half_block", "tile", "crowd", "row"), facts, cycles)
    terms = {"block": block, **fitted, "launch": max(overheads)}

    def excess(step: Step, tiles: int = 1) -> float:
        """The first workgroup's cycles, over those of so many whole tiles with its keys."""
        fixed = terms["tile"] + terms["crowd"] + rows * terms["row"]
        blocks = sum(step.jobs[n].blocks for n in (step.queues[0] if step.queues else [0]))
        return next(busy_and_quiet(step)) - tiles * fixed - blocks * terms["block"]

    if not problem.varlen:
        terms["packed"] = excess(probe(rows, few + diagonal * problem.causal, varlen=True))
    if contender is aiter_v3:
        if problem.causal:  # a workgroup takes two tiles
            terms["overlap"] = -excess(probe(2 * rows, 2 * diagonal), tiles=2)
        return terms
    split = probe(rows, 4 * many, compute_units=4)
    assert split.jobs[0].kind != WHOLE
    terms["split_row"] = excess(split) / rows
    if split.queues:
        terms["overlap"] = -excess(probe(3 * rows, few), tiles=3) / 2
    else:
        ragged = probe(rows, few, varlen=True, lengths=((rows, rows),) * 2)
        spare = [job.kind for job in ragged.jobs].index(EMPTY)
        terms["spare"] = next(busy_and_quiet(ragged, spare))
    return terms


def _fit_pass(kernel: Kernel) -> Terms:
    contender, problem = _reaching(kernel)
    alone, chip = replace(contender, only=kernel.role), timing.parameters(problem.arch)
    tile_rows, units = contender.tile(problem).queries, problem.units
    facts: list[tuple[float, ...]] = []
    cycles = []
    if kernel.role == "combine":
        for heads in (units // 32, units // 8, units // 4, units // 2 - 4, units * 2 // 3):
            large = replace(problem, lengths=((tile_rows, 1 << 15),), heads=heads, kv_heads=1)
            steps = contender.steps(large, inputs(large, filled=False))
            jobs = next(step.jobs for step in steps if step.jobs)
            if len(jobs) > heads:
                facts.append((1, len(jobs) * tile_rows / units, len(jobs) / heads))
                cycles.append(estimate.whole_call(alone, large, chip))
        return _least_squares(("launch", "row", "step"), facts, cycles)
    for heads in (units // 4, 4 * units):
        large = replace(problem, lengths=((1, 256),), heads=heads, kv_heads=heads)
        rows = heads * (256 if kernel.role == "quantize" else 1)
        facts.append((1, rows / units))
        cycles.append(estimate.whole_call(alone, large, chip))
    return _least_squares(("launch", "row"), facts, cycles)


def _fit_sparse_passes(attention: Kernel) -> Terms:
    """Each shape weighs by its relative error, since routing decides among the small ones."""
    small = _reaching(attention)[1]
    chip, facts = timing.parameters(small.arch), []
    for heads, tokens in _SPARSE_SHAPES:
        problem = replace(
            small, lengths=((tokens, tokens),), heads=heads, kv_heads=heads, density=0.25
        )
        steps = sparse.steps(problem, inputs(problem, filled=False))
        cycles = sum(estimate.uniform_launch(x, chip) for x in steps if x.owner.role == "sparse")
        work = Geometry(ours.plan_of(call := ours.call_of(problem)).kernels, call).work
        facts.append([x / cycles for x in (1, *work(problem.units))])
    return _least_squares(cost.SparseCosts._fields, facts, [1] * len(facts))


def _least_squares(
    names: Sequence[str], facts: Sequence[Sequence[float]], cycles: Sequence[float]
) -> Terms:
    solution = np.linalg.lstsq(np.array(facts, float), np.array(cycles, float), rcond=None)[0]
    return dict(zip(names, map(float, solution), strict=True))


def _attention_step(contender: Contender, problem: Problem) -> Step:
    """After the launches that prepare its operands have run."""
    for step in contender.steps(problem, inputs(problem, filled=True)):
        if step.jobs:
            return step
        step.record()
    raise LookupError(f"{contender.name} makes no attention launch")


@dataclass(frozen=True)
class _Steered:
    """Our kernels as a contender, with a form of P, which only a setting reaches."""

    p: str
    only: str | None = None  # the role of the one launch to keep
    name = ours.name

    def why_not(self, problem: Problem) -> str | None:
        return ours.why_not(problem)

    def tile(self, problem: Problem) -> Tile:
        return ours.tile(problem)

    def steps(self, problem: Problem, inputs: Inputs) -> list[Step]:
        steps = ours.steps(problem, inputs, p=self.p)
        return [step for step in steps if self.only in (None, step.owner.role)]


def _reaching(kernel: Kernel) -> tuple[_Steered, Problem]:
    """A contender and a problem whose plan has this kernel."""
    contender = _Steered(kernel.p_form)
    for problem in _small_problems(kernel.code_object.arch):
        call = ours.call_of(problem)
        precision = call.precision._replace(p=contender.p)
        kernels = manifest.select(call._replace(precision=precision))
        if any(
            x and cost.variant(x) == cost.variant(kernel) for x in kernels if not isinstance(x, str)
        ):
            return contender, problem
    raise LookupError(f"no call reaches {kernel.name}")


def _small_problems(arch: str) -> Iterator[Problem]:
    for kernel in manifest.kernels(arch, "attention"):
        for dtype, name in manifest.formats_of(arch).items():
            if name in kernel.dtypes:
                problem = Problem(
                    *(arch, ((256, 256),), 1, 1),
                    rounding=next(x for x in ROUNDINGS if manifest.ROUNDINGS[x] == kernel.rounding),
                    varlen=kernel.paged,
                    page_size=16 * kernel.paged,
                    dtype=dtype,
                    precision="native" if kernel.qk == name else kernel.qk,
                    head_dims=(kernel.head_dim, kernel.head_dim_v),
                )
                yield from (problem, replace(problem, fp8_cache=True))


if __name__ == "__main__":
    main()
