"""`wavepair bench DIR`: a recording's time and each layer's error, under each choice."""

import math
import re
from argparse import Namespace
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from wavepair.api import excerpt, offer
from wavepair.cli import advice, display, machine, ours, peers, timing, traffic
from wavepair.cli.advice import Choice
from wavepair.cli.machine import Machine
from wavepair.cli.worker import ChildError, Worker
from wavepair.core import recording
from wavepair.core.call import FP8_DTYPES, Call, Operands, dtype_name
from wavepair.core.precision import PRECISIONS, more_exact
from wavepair.core.recording import Place, Recording, Sample, Shape
from wavepair.dispatch import accuracy, dispatcher
from wavepair.paths.hip import aiter_cost
from wavepair.paths.triton import tiles

DENSITIES = (1.0, 0.5, 0.25, 0.125)
_JUDGED_ROWS = 1024
_SIMULATED_SCORES = 1 << 22  # of one sample, over its heads


class Cost(NamedTuple):
    """Of one call, in microseconds, or in the simulator in cycles. None if it has no model."""

    stock_kernel: str
    stock: float | None
    ours: dict[Choice, float | None]


def run(folder: Path, options: Namespace, here: Machine, worker: Worker) -> dict[str, Any]:
    recorded = recording.read(folder)
    for path in recorded.samples:  # so that a damaged one is refused before any timing
        recording.read_tensors(path)
    if not recorded.samples and (options.max_error or options.plot):
        raise ValueError(f"{folder} has no sample-*.safetensors, so no layer's error is known")
    shapes, problems = traffic.merged(recorded.traffic), []
    choices = worker.call(_choices, list(shapes), here)

    timed: dict[Shape, Cost] = {}
    for shape in display.progress(list(shapes), map(traffic.name_of, shapes)):
        asked = choices if _may_be_sparse(shape.kind, *shapes[shape]) else _dense(choices)
        real = _sample_like(shape, recorded)
        try:
            timed[shape] = worker.call(cost_of, shape, asked, real, here, options.seconds or 1)
        except ChildError as error:
            problems.append(f"{traffic.name_of(shape)}: {error}")

    errors: advice.Table = {}
    samples = sorted(recorded.samples.items(), key=lambda item: _in_order(item[1].place))
    for path, sample in display.progress(samples, (_name(each.place) for _, each in samples)):
        asked = choices if _may_be_sparse(sample.kind, sample.place) else _dense(choices)
        try:
            found = worker.call(errors_of, path, sample, asked, here)
        except ChildError as error:
            problems.append(f"{_name(sample.place)}: {error}")
        else:
            errors[sample.place] = {each: _under(found, each) for each in choices}
    return _report(recorded, shapes, choices, timed, errors, here, options.max_error, problems)


def cost_of(
    shape: Shape, choices: list[Choice], real: Path | None, here: Machine, seconds: float
) -> Cost:
    """Routed as a plugin's call is, so a choice that would be handed back costs the stock time."""
    call, baseline = traffic.call_of(shape, here.chip), offer.Baseline(shape.kind.stock or None)
    with ours.setting("WAVEPAIR_PATH", ""):
        routes = {each: dispatcher.decide(each.of(call), baseline) for each in choices}
    theirs = call._replace(rounding=shape.kind.stock or call.rounding)
    if here.chip.simulated:
        stock = aiter_cost.cycles(theirs) if shape.kind.stock else None
        cycles = {each: x.plan.cycles if x.plan else stock for each, x in routes.items()}
        return Cost(f"aiter, {theirs.rounding}" if stock else "not modelled", stock, cycles)

    operands = traffic.operands(shape, here.device, recording.read_tensors(real) if real else None)
    rival = peers.stock(theirs, operands, with_aiter=bool(shape.kind.stock))
    names = {
        each: f"{x.path} {x.served.precision.name} {x.served.density}" if x.plan else rival.name
        for each, x in routes.items()
    }
    contenders = {rival.name: rival}
    for each, route in routes.items():  # many choices lead to one kernel
        own = ours.contender(names[each], route.served, operands, route.path)
        contenders.setdefault(names[each], own)
    times = timing.interleaved(list(contenders.values()), seconds, here.synchronize)
    microseconds = {each: times[name].microseconds for each, name in names.items()}
    return Cost(rival.name, times[rival.name].microseconds, dict(microseconds))


def errors_of(
    path: Path, sample: Sample, choices: list[Choice], here: Machine
) -> dict[Choice, float]:
    """On our own kernel if there is one, since routing would keep so few heads in 16 bits."""
    tensors: dict[str, Any] = recording.read_tensors(path)
    operands = Operands(**{name: x.to(here.device) for name, x in tensors.items()})
    if here.chip.simulated:
        operands = _corner(operands)
    if (cache := recording.DTYPES[sample.kind.kv_dtype]) in FP8_DTYPES:
        operands = _as_fp8_cache(operands, tiles.fp8_dtype(here.chip) or cache)
    q, k = operands.q, operands.k
    kind = sample.kind._replace(
        dtype=dtype_name(q.dtype), kv_dtype=dtype_name(k.dtype), heads=q.shape[2],
        kv_heads=k.shape[2], varlen=False, page_size=0, return_lse=False,
    )  # fmt: skip
    call = traffic.call_of(Shape(kind, (q.shape[1],), (k.shape[1],)), here.chip)
    part = excerpt.largest(call, operands)
    rows = excerpt.spread_rows(part, _JUDGED_ROWS).unique()
    exact = excerpt.attention(part, rows)

    served = {each: _nearest_kernel(each.of(call)) for each in choices}
    errors = {}
    for own, own_path in set(served.values()):
        contender = ours.contender("", own, operands, own_path)
        with contender.context():
            error = accuracy.relative_error(contender.call()[0, rows], exact)
        errors[own] = error if math.isfinite(error) else math.inf
    return {each: errors[own] for each, (own, _) in served.items()}


def render(report: dict[str, Any]) -> str:
    facts, simulated = report["recording"], report["machine"]["simulated"]
    unit, scale = ("Mcycles", 1e6) if simulated else ("ms", 1e3)

    def figures(row: dict[str, Any]) -> list[str]:
        cost, speed = row["cost"], row["speed"]
        return [f"{cost / scale:,.2f}" if cost else "-", f"{speed:.2f}x" if speed else "-"]

    totals = [[row["name"], *figures(row), _percent(row, "error")] for row in report["totals"]]
    heading = ["", unit, "ratio" if simulated else "speed", "worst error"]
    names = [row["name"] for row in report["totals"][1:]]
    short = [name.removeprefix("wavepair_").replace(", density ", "@") for name in names]
    layers = [
        [x["name"], *(_percent(x["errors"], name) for name in names)] for x in report["layers"]
    ]
    blocks = [
        f"{machine.headline(report['machine'])}\n"
        f"{facts['calls']:,} calls from {facts['layers']} layers, as {facts['shapes']} shapes",
        "The error of each layer, against fp32 (measured)\n"
        + display.table(["", *short], layers, range(1, len(short) + 1)),
        f"Attention over all of the traffic ({'modelled' if simulated else 'measured'})\n"
        + display.table(heading, totals, range(1, 4)),
    ]
    if best := report["advice"]:
        cost, speed = figures(best)
        lines = [
            f"The fastest within {report['max_error']:.2%}: {cost} {unit}"
            + (f", {speed}" if best["speed"] else "")
            + f", and the worst layer errs by {best['error']:.2%}.",
            f"Give --attention-backend {best['flag']} after:",
            *(f"  {line}" for line in advice.shell_lines(best["settings"])),
        ]
        blocks.append("\n".join(lines))
    return "\n\n".join([*blocks, *filter(None, ["\n".join(report["notes"])])])


def _report(
    recorded: Recording,
    shapes: recording.Traffic,
    choices: list[Choice],
    timed: dict[Shape, Cost],
    errors: advice.Table,
    here: Machine,
    limit: float | None,
    problems: list[str],
) -> dict[str, Any]:
    costed = {shape: cost for shape, cost in timed.items() if all(cost.ours.values())}
    calls = {shape: sum(counts.values()) for shape, counts in shapes.items()}
    costs: advice.Table = {place: defaultdict(float) for x in shapes.values() for place in x}
    for shape, cost in costed.items():
        for place, count in shapes[shape].items():
            for each in choices:
                costs[place][each] += count * _under(cost.ours, each.kept(False, place.cross))
    stock = sum((cost.stock or math.nan) * calls[shape] for shape, cost in costed.items())

    def row(name: str, cost: float, error: float | None) -> dict[str, Any]:
        speed = _finite(stock / cost) if cost else None
        return {"name": name, "cost": _finite(cost), "speed": speed, "error": _finite(error)}

    kernels = " and ".join(sorted({cost.stock_kernel for cost in costed.values()})) or "not timed"
    totals = [row(f"stock: {kernels}", stock, None)]
    for each in choices:
        worst = max((found[each] for found in errors.values()), default=None)
        totals.append(row(str(each), sum(x[each] for x in costs.values()), worst))

    best = None
    if limit and not problems:
        if found := advice.fastest(choices, costs, errors, limit):
            best = row(str(found.choice), found.cost, found.error) | found.choice._asdict()
            best |= {"flag": found.choice.flag, "settings": found.settings}
        else:
            problems.append(f"not even 16 bits keep every layer within {limit:.2%}")
    unsampled = len(costs.keys() - errors.keys())
    notes = {
        "The simulator gives cycles, not time, and judges only a corner of a large sample.": (
            here.chip.simulated
        ),
        f"Shapes left out of the totals: {len(shapes) - len(costed)}.": len(costed) < len(shapes),
        "The framework's own kernel cannot run here, and may be faster than its stand-in.": (
            peers.STAND_IN in kernels
        ),
        f"Layers with no sample, which the advice leaves exact: {unsampled}.": unsampled,
        "Some calls name no layer, so one sample stands for them all. Record without "
        "torch.compile to judge each.": any(not place.layer for place in costs),
        "These calls name no denoising step, and only diffusion plugins read WAVEPAIR_DENSITY.": (
            best and best["density"] < 1 and not any(place.stage for place in costs)
        ),
    }
    return {
        "machine": here.summary(),
        "recording": {
            "calls": recorded.calls,
            "layers": len({place.layer for place in costs}),
            "shapes": len(shapes),
        },
        "unit": "cycles" if here.chip.simulated else "microseconds",
        "totals": totals,
        "layers": [
            {"name": _name(place), **place._asdict()}
            | {"errors": {str(each): _finite(error) for each, error in found.items()}}
            for place, found in errors.items()
        ],
        "max_error": limit,
        "advice": best,
        "notes": [note for note, applies in notes.items() if applies],
        "problems": problems,
    }


def _choices(shapes: list[Shape], here: Machine) -> list[Choice]:
    """Those that a kernel of ours has for some shape, at a density that would pay there.

    An LLM's attention is never sparse.
    """
    densities = DENSITIES[:1] if any(shape.kind.causal for shape in shapes) else DENSITIES

    def has_kernel(each: Choice, shape: Shape) -> bool:
        call = each.of(traffic.call_of(shape, here.chip))
        if call.sparse and not traffic.may_be_sparse(shape.kind):
            return False
        return bool(ours.path_of(call)) and dispatcher.explain(call, None).density == each.density

    every = [Choice(precision, density) for density in densities for precision in PRECISIONS]
    found = [each for each in every if any(map(partial(has_kernel, each), shapes))]
    # The advice may keep a layer from either approximation alone.
    wanted = {each.kept(a, b) for each in found for a in (False, True) for b in (False, True)}
    return [each for each in every if each in wanted or each == Choice()]


def _nearest_kernel(call: Call) -> tuple[Call, str | None]:
    """As routing steps down where a kernel is missing: the precision first, then the density."""
    for density in (call.density, 1.0):
        name: str | None = call.precision.name
        while name:
            own = call.with_precision(name)._replace(density=density)
            if path := ours.path_of(own):
                return own, path
            name = more_exact(own.precision)
    return own, None


def _corner(operands: Operands) -> Operands:
    """Fewer heads and, if need be, only the last tokens."""
    q, k, v = operands[:3]
    group, scores = q.shape[2] // k.shape[2], q.shape[1] * k.shape[1]
    kv_heads = max(1, _SIMULATED_SCORES // (scores * group))
    heads = slice(kv_heads * group if scores * group <= _SIMULATED_SCORES else 1)
    shrink = max(1.0, math.sqrt(scores / _SIMULATED_SCORES))
    rows, keys = (slice(-math.ceil(x.shape[1] / shrink), None) for x in (q, k))
    return Operands(
        q[:, rows, heads],
        k[:, keys, :kv_heads],
        v[:, keys, :kv_heads],
        sinks=None if operands.sinks is None else operands.sinks[heads],
        key_mask=None if operands.key_mask is None else operands.key_mask[:, keys],
    )


def _as_fp8_cache(operands: Operands, dtype: torch.dtype) -> Operands:
    """A sample has 16 bits, but FP8 keys can be neither rotated nor smoothed, and so err more."""
    changes: dict[str, Any] = {}
    for name, x in (("k", operands.k), ("v", operands.v)):
        # A power of two changes no value that FP8 has held.
        descale = 2.0 ** math.frexp(float(x.abs().max()) / torch.finfo(dtype).max)[1]
        changes[name] = (x.float() / descale).to(dtype)
        changes[f"{name}_descale"] = torch.full((1, x.shape[2]), descale, device=x.device)
    return operands._replace(**changes)


def _sample_like(shape: Shape, recorded: Recording) -> Path | None:
    lengths = shape.seqlens_q[0], shape.seqlens_k[0]
    like = (
        path
        for path, sample in recorded.samples.items()
        if sample.kind == shape.kind and (shape.kind.causal or sample[2:] == lengths)
    )
    return next(like, None)


def _may_be_sparse(kind: recording.Kind, *places: Place) -> bool:
    return traffic.may_be_sparse(kind) and not all(place.cross for place in places)


def _dense(choices: list[Choice]) -> list[Choice]:
    return [each for each in choices if each.density == 1]


def _under(table: dict[Choice, Any], each: Choice) -> Any:
    """A call that cannot be sparse is dense at any density."""
    return table[each if each in table else each.kept(False, True)]


def _name(place: Place) -> str:
    return (place.layer or "(no name)") + (f", {place.stage} steps" if place.stage else "")


def _in_order(place: Place) -> tuple[Any, ...]:
    parts = re.split(r"([0-9]+)", place.layer)
    return [x.zfill(9) if x.isdecimal() else x for x in parts], recording.STAGES.index(place.stage)


def _finite(value: float | None) -> float | None:
    """JSON has no other."""
    return value if value is not None and math.isfinite(value) else None


def _percent(row: dict[str, Any], key: str) -> str:
    return "-" if row[key] is None else f"{row[key]:.2%}"
