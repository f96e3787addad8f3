"""Compare speed and error with every installed peer."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from wavepair import paths
from wavepair.api import guard
from wavepair.cli import (
    captures,
    display,
    machine,
    ours,
    peers,
    plot,
    replay,
    scoring,
    timing,
    workloads,
)
from wavepair.cli.machine import Machine
from wavepair.cli.timing import Contender
from wavepair.cli.worker import ChildError, Worker, one_line
from wavepair.cli.workloads import Workload
from wavepair.core import settings
from wavepair.core.call import Call, Feature, Operands, dtype_name
from wavepair.core.precision import PRECISIONS
from wavepair.dispatch import dispatcher, routing, samples, self_check

Row = dict[str, Any]

_SIMULATED_TOKENS = 512
_FEATURES = Feature.CAUSAL, Feature.GQA, Feature.VARLEN, Feature.PAGED, Feature.SPARSE
# What each framework asks of AITER. SGLang's LLM runtime asks the same as vLLM.
_HOST_ROUNDINGS = {"vllm": "rtna", "sglang diffusion": "rtz"}


def run(options: Namespace) -> dict[str, Any]:
    if options.plot:
        plot.check(options.plot)
    folder = workloads.recording_among(options.shapes)
    if folder and options.tensors:
        raise ValueError("--tensors cannot be given beside a recording")
    if options.max_error and not folder:
        raise ValueError("--max-error needs a recording, which WAVEPAIR_RECORD=DIR makes")
    with Worker(options.time_limit) as worker:
        here = machine.inspect(worker)
        if not here.chip.compute_units:
            raise ValueError("bench needs a GPU; WAVEPAIR_SIMULATE=gfx942 compares errors without")
        if folder:
            report = replay.run(folder, options, here, worker)
        else:
            report = _on_shapes(_workloads(options, here), options.seconds or 3, here, worker)
    if options.plot and (report.get("workloads") or report.get("layers")):
        try:
            (plot.save_layers if folder else plot.save)(report, options.plot)
        except OSError as error:  # the figures are still worth printing
            report["problems"].append(f"the plot was not saved: {error}")
    return report


def _on_shapes(
    chosen: list[Workload], seconds: float, here: Machine, worker: Worker
) -> dict[str, Any]:
    results, problems = [], []
    for workload in display.progress(chosen, (each.name for each in chosen)):
        try:
            result = worker.call(measure, workload, here, seconds)
        except ChildError as error:
            problems.append(f"{workload.name}: {error}")
        else:
            results.append(result)
            problems += result.pop("problems")
    return {"machine": here.summary(), "workloads": results, "problems": problems}


def measure(workload: Workload, here: Machine, seconds: float) -> dict[str, Any]:
    call, operands = _inputs(workload, here)
    judge = scoring.judge(call, operands)
    rows, skipped, problems, contenders = [], {}, [], []
    for contender, row in _our_entries(call, operands, judge):
        limit = guard.RUINOUS_ERROR[guard.bits(row["precision"])]
        if row["error"] is None:
            problems.append(f"{workload.name}: the output of {contender.name} is not finite")
        elif row["density"] == 1 and row["error"] > limit:
            problems.append(
                f"{workload.name}: the error of {contender.name} is {row['error']:.1%}, and above "
                f"{limit:.0%} a result is ruined"
            )
        contenders.append(contender)
        rows.append(row)
    for contender, precision, rounding in _peers(call._replace(density=1.0), operands):
        try:
            error = judge(contender)
        except Exception as refusal:  # each library declines in its own way
            skipped[contender.name] = one_line(refusal)
        else:
            contenders.append(contender)
            rows.append(_row(contender, None, precision, rounding, error))
    problems += [f"{workload.name}: {why}" for why in _disabled_kernels(call)]

    if not call.chip.simulated:
        times = timing.interleaved(contenders, seconds, here.synchronize)
        for row in rows:
            time = times[row["name"]]
            row |= {**time._asdict(), "tflops": scoring.operations(call) / time.microseconds / 1e6}
    shape = ("batch", "heads", "kv_heads", "len_q", "len_k", "head_dim", "head_dim_v", "causal")
    return {
        "name": workload.name,
        "shape": {key: getattr(call, key.replace("len_", "seqlen_")) for key in shape},
        "dtype": dtype_name(call.dtype),
        "rounding": call.rounding,
        "packing": "paged" if call.page_size else "varlen" if call.varlen else "dense",
        "results": sorted(rows, key=lambda row: (-row["density"], -guard.bits(row["precision"]))),
        "skipped": skipped,
        "problems": problems,
    }


def render(report: dict[str, Any]) -> str:
    if "recording" in report:
        return replay.render(report)
    summary = report["machine"]
    versions = ", ".join(f"{name} {v}" for name, v in summary["versions"].items() if v)
    blocks = [f"{machine.headline(summary)}\n{versions}"]
    for workload in report["workloads"]:
        shape = " ".join(f"{key}={int(value)}" for key, value in workload["shape"].items())
        ours_first = workload["results"][0]
        rows = [_cells(row, ours_first) for row in workload["results"]]
        heading = ["", "path", "rounding", "us", "spread", "TFLOP/s", "speed", "error"]
        lines = [f"{workload['name']}: {workload['dtype']} {shape}"]
        lines.append(display.table(heading, rows, numeric=range(3, 8)))
        lines += [f"skipped {name}: {why}" for name, why in workload["skipped"].items()]
        blocks.append("\n".join(lines))
    if summary["simulated"]:
        blocks.append("The simulator takes no timings, and runs only a corner of each shape.")
    return "\n\n".join(blocks)


def checked(name: str, here: Machine, rounding: str) -> Workload:
    workload = workloads.parse(name, here.chip, rounding)
    call = workload.call
    if call.lacks(*_FEATURES) or call.return_lse:
        raise ValueError(
            f"{name!r}: bench runs 16-bit inputs in every precision, so it takes none of "
            f"{', '.join(workloads.REDUCED + workloads.CHECKED_ONLY)}"
        )
    return workload


def _workloads(options: Namespace, here: Machine) -> list[Workload]:
    names = options.shapes or ([] if options.tensors else workloads.models())
    chosen = [checked(name, here, options.rounding) for name in names]
    if options.tensors:
        chosen += captures.read(options.tensors, options.layout, here.chip, options.rounding)
    return chosen


def _inputs(workload: Workload, here: Machine) -> tuple[Call, Operands]:
    call = workload.call._replace(layout="bshd")
    if call.chip.simulated:
        len_q, len_k = (min(n, _SIMULATED_TOKENS) for n in (call.seqlen_q, call.seqlen_k))
        heads = min(call.group, 2)
        call = call._replace(batch=1, heads=heads, kv_heads=1, seqlen_q=len_q, seqlen_k=len_k)
    if not workload.captured:
        return call, samples.operands(call, here.device)
    q, k, v = captures.operands(workload, here.device)[:3]
    k, v = (x[: call.batch, : call.seqlen_k, : call.kv_heads] for x in (k, v))
    return call, Operands(q[: call.batch, : call.seqlen_q, : call.heads], k, v)


def _variants(call: Call) -> list[Call]:
    """In each precision: dense, and then at the call's own density."""
    densities = dict.fromkeys((1.0, call.density))
    return [call.with_precision(x)._replace(density=d) for d in densities for x in PRECISIONS]


def _our_entries(
    call: Call, operands: Operands, judge: scoring.Judge
) -> Iterator[tuple[Contender, Row]]:
    """What a call would run, and also our best kernel if routing passes over it."""
    forced = settings.forced_path()
    for asked in _variants(call):
        precision, density = asked.precision.name, asked.density
        name = f"wavepair {precision}".removesuffix(" native")
        name += f" density={density:g}" if asked.sparse else ""
        choice = dispatcher.explain(asked, forced)
        as_asked = choice.path and (choice.precision, choice.density) == (precision, density)
        if as_asked or not (asked.precision.reduced or asked.sparse):
            contender = ours.contender(name, asked, operands)
            error = judge(contender)
            choice = dispatcher.explain(asked, forced)  # a self-check may have just changed it
            rounding = _rounding(call, choice.path)
            row = _row(contender, choice.path, choice.precision, rounding, error, choice.density)
            yield contender, row

        own = ours.path_of(asked)
        if own and not forced and not (as_asked and choice.path == own):
            contender = ours.contender(f"{name} on {own}", asked, operands, own)
            try:
                error = judge(contender)
            except dispatcher.UnsupportedCallError:  # `_disabled_kernels` reports it
                continue
            yield contender, _row(contender, own, precision, _rounding(call, own), error, density)


def _peers(call: Call, operands: Operands) -> Iterator[tuple[Contender, str, str | None]]:
    """Each with its precision and rounding. AITER also runs as each framework would call it."""
    for peer in peers.installed(call, operands):
        rounding = _rounding(call, "aiter") if peer.takes_rounding else None
        yield peer.contender, peer.precision, rounding
    for host, rounding in _HOST_ROUNDINGS.items():
        theirs = call._replace(rounding=rounding)
        if _rounding(theirs, "aiter") == rounding:
            for peer in peers.installed(theirs, operands):
                if peer.takes_rounding:
                    name = f"{peer.contender.name} in {host}"
                    yield peer.contender._replace(name=name), peer.precision, rounding


def _disabled_kernels(call: Call) -> list[str]:
    reasons = (
        self_check.why_disabled(name, asked)
        for name in routing.order()
        for asked in _variants(call)
        if not isinstance(paths.plan(name, asked), str)
    )
    return [one_line(reason) for reason in reasons if reason]


def _rounding(call: Call, path: str | None) -> str | None:
    """What a path really applies. Only gfx942 rounds to bf16 in software, and so has a choice."""
    if path == "torch":
        return None
    chosen = call.chip.arch == "gfx942" and call.dtype == torch.bfloat16 and path != "triton"
    return call.rounding if chosen else "rtne"


def _row(
    contender: Contender,
    path: str | None,
    precision: str,
    rounding: str | None,
    error: float | None,
    density: float = 1.0,
) -> Row:
    facts = {"name": contender.name, "path": path, "precision": precision, "rounding": rounding}
    untimed = dict.fromkeys(("microseconds", "spread", "tflops"))
    return {**facts, "density": density, **untimed, "error": error}


def _cells(row: Row, baseline: Row) -> list[str]:
    times = ["-"] * 4
    if time := row["microseconds"]:
        speed = baseline["microseconds"] / time
        times = [f"{time:,.1f}", f"{row['spread']:.1%}", f"{row['tflops']:.1f}", f"{speed:.2f}x"]
    error = "not finite" if row["error"] is None else f"{row['error']:.2e}"
    return [row["name"], row["path"] or "", row["rounding"] or "its own", *times, error]
