"""Time every path on this GPU, and save the routing that follows."""

import os
from argparse import Namespace
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import torch

from wavepair.cli import display, machine, ours, timing, traffic, workloads
from wavepair.cli.machine import Machine
from wavepair.cli.worker import ChildError, Worker, one_line
from wavepair.core import config, recording, settings
from wavepair.core.call import Call
from wavepair.core.recording import Shape
from wavepair.dispatch import dispatcher, routing, samples, tuning, tuning_file
from wavepair.dispatch.tuning_file import Route, Tuning
from wavepair.paths.aiter import limits
from wavepair.paths.torch import sdpa_serves

# A lead below this is within the noise, and is not worth a change of numerics.
_MARGIN = 0.02


class Measurement(NamedTuple):
    microseconds: dict[str, float]
    shipped: str | None  # the path that serves the call without a tuning file
    failures: dict[str, str]


def run(options: Namespace) -> dict[str, Any]:
    with Worker(options.time_limit) as worker:
        here = machine.inspect(worker)
        if not here.gpus:
            raise ValueError("tune needs a GPU; the simulator's timings say nothing about one")
        chosen = _workloads(options, here)
        path = _destination(options.output, here)
        _earlier_routes(path, here)  # refuses before any timing
        notes = {"gpu": here.name, "date": str(date.today())}
        notes |= {name: version for name, version in here.versions.items() if version}

        results, problems = [], []
        for name, call, _, recorded in display.progress(chosen, (each.name for each in chosen)):
            try:
                measurement = worker.call(measure, call, here, options.seconds or 1, recorded)
            except ChildError as error:
                problems.append(f"{name}: {error}")
                continue
            problems += [f"{name} on {each}: {why}" for each, why in measurement.failures.items()]
            route = route_from(call, measurement)
            results.append(
                {"name": name, "shipped": measurement.shipped, **(vars(route) if route else {})}
            )
            if route:  # saved at once, so that an interrupted run keeps what it measured
                with tuning_file.locked(path):  # another run may have added routes meanwhile
                    kept = [other for other in _earlier_routes(path, here) if other != route]
                    tuning_file.write(path, Tuning(tuning.gpu_of(here.chip), notes, [*kept, route]))
    in_use = tuning.file_in_use(settings.tuning_file(), here.chip)
    return {
        "machine": here.summary(),
        "file": str(path) if any("order" in each for each in results) else None,
        "in_use": in_use is not None and in_use.resolve() == path.resolve(),
        "workloads": results,
        "problems": problems,
    }


def measure(
    call: Call, here: Machine, seconds: float, recorded: Shape | None = None
) -> Measurement:
    """Times the paths that accept the call, if there are two."""
    with ours.setting("WAVEPAIR_TUNING", "off"):
        shipped = dispatcher.explain(call, None).path
    # Without SDPA the torch path is a last resort, and would only waste minutes here.
    names = [name for name in routing.order() if name != "torch" or sdpa_serves(call)]
    names = [name for name in names if dispatcher.explain(call, name).path]
    if len(names) < 2:
        return Measurement({}, shipped, {})
    device = here.device
    operands = traffic.operands(recorded, device) if recorded else samples.operands(call, device)
    contenders, failures = [], {}
    for name in names:
        contender = ours.contender(name, call, operands, name)
        try:
            with contender.context():
                contender.call()
        except torch.OutOfMemoryError:  # as SDPA's unfused backend does: it cannot be the fastest
            continue
        except Exception as error:  # a failed self-check, or a library that fails to build
            failures[name] = one_line(error)
        else:
            contenders.append(contender)
    times = timing.interleaved(contenders, seconds, here.synchronize)
    rounded = {name: round(time.microseconds, 1) for name, time in times.items()}
    return Measurement(rounded, shipped, failures)


def route_from(call: Call, measurement: Measurement) -> Route | None:
    times, route = measurement.microseconds, tuning.route_of(call)
    if not (times and route):
        return None
    handicap = {name: 1 if name == measurement.shipped else 1 + _MARGIN for name in times}
    order = sorted(times, key=lambda name: times[name] * handicap[name])
    return replace(route, order=order, microseconds=times)


def render(report: dict[str, Any]) -> str:
    measured = [each for each in report["workloads"] if "order" in each]
    blocks = [machine.headline(report["machine"])]
    if measured:
        names = [p for p in routing.order() if any(p in each["order"] for each in measured)]
        heading = ["shape", *(f"{name} us" for name in names), "gain", "shipped", "tuned"]
        rows = [_cells(each, names) for each in measured]
        blocks.append(display.table(heading, rows, numeric=range(1, len(names) + 2)))
    lines = [f"Saved in {report['file']}." if measured else "Nothing was saved."]
    if measured and not report["in_use"]:
        lines.append(f"To use it, set WAVEPAIR_TUNING={report['file']}")
    if lone := len(report["workloads"]) - len(measured):
        lines.append(f"Shapes left alone because no two paths compete for them: {lone}.")
    return "\n\n".join([*blocks, "\n".join(lines)])


def _workloads(options: Namespace, here: Machine) -> list[workloads.Workload]:
    if folder := workloads.recording_among(options.shapes):
        return _recorded(folder, here, options.rounding)
    sweep = config.table("workloads")["sweep"]
    shapes = workloads.expanded(sweep["shapes"])
    swept = [shape.format(length) for shape in shapes for length in sweep["lengths"]]
    names = options.shapes or [*workloads.models(), *swept]
    chosen = [workloads.parse(name, here.chip, options.rounding) for name in names]
    for name, call, *_ in chosen:
        if call.return_lse or not tuning.route_of(call):
            raise ValueError(
                f"{name!r}: a route has no place for lse or fp8_cache, a mask or a density"
            )
    return chosen


def _recorded(folder: Path, here: Machine, rounding: str) -> list[workloads.Workload]:
    """In the rounding that the framework asks of AITER, whose routes a plugin's calls try first."""
    found = []
    for shape in traffic.merged(recording.read(folder).traffic):
        call = traffic.call_of(shape, here.chip)._replace(return_lse=False)
        theirs = call._replace(rounding=shape.kind.stock or rounding)
        # AITER's CK kernels have no choice of rounding, and compete under ours.
        call = theirs if not shape.kind.stock or limits.uses_assembly(theirs) else call
        if tuning.route_of(call):
            found.append(workloads.Workload(traffic.name_of(shape), call, recorded=shape))
    if not found:
        raise ValueError(f"{folder} has only calls for which a route has no place, such as windows")
    return found


def _destination(output: Path | None, here: Machine) -> Path:
    setting = settings.tuning_file()
    named = None if setting in ("", "off") else Path(setting)
    path = (output or named or tuning.default_file(here.chip)).absolute()
    folder = next(parent for parent in path.resolve().parents if os.path.exists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"cannot write {path}, since {folder} is not a writable folder")
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise ValueError(f"cannot write {path}, since it is read-only or not a file")
    return path


def _earlier_routes(path: Path, here: Machine) -> list[Route]:
    """They are kept. A file that cannot be added to is never overwritten."""
    earlier = tuning.load(path, here.chip) if path.exists() else None
    if isinstance(earlier, str):
        raise ValueError(f"{earlier}; remove it, or name another file with --output")
    return earlier.routes if earlier else []


def _cells(result: dict[str, Any], names: list[str]) -> list[str]:
    times, shipped, tuned = result["microseconds"], result["shipped"], result["order"][0]
    gain = f"{times[shipped] / times[tuned]:.2f}x" if shipped in times else "-"
    cells = [f"{times[name]:,.1f}" if name in times else "-" for name in names]
    return [result["name"], *cells, gain, shipped or "-", tuned]
