"""Run the doctor, the benchmarks and a Wan2.1 step, and write one Markdown file to post."""

import getpass
import os
import re
import socket
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any

from wavepair import paths
from wavepair.cli import bench, display, doctor, machine, wan_step
from wavepair.cli.machine import Machine
from wavepair.cli.worker import ChildError, DeadlineError, Worker
from wavepair.cli.workloads import Workload
from wavepair.core import settings
from wavepair.core.files import replace
from wavepair.paths.hip import aiter_cost

_DOCTOR, _STEP = "the doctor", "a Wan2.1 step"
_DOCTORS_SHARE = 0.4  # of the time, at most: AITER may compile for minutes
# The most telling first, in case the time runs out.
_PARTS = (
    *(_DOCTOR, "wan-1.3b,density=0.25", "llama-8b-16k", _STEP, "flux", "llama-8b-4x2k,varlen"),
    *("llama-8b-4x2k,page_size=16", "wan-1.3b-text", "deepseek-8k", "wan-14b,density=0.25"),
)
_RIVALS = ("aiter v3 in vllm", "aiter v3 in sglang diffusion"), ("aiter v3",)
_PATH_SETTINGS = ("WAVEPAIR_RECORD", "WAVEPAIR_TUNING")
_PRIVATE = {
    r"""(?<![\w)])(?:~|\.{0,2})/(?:[^/'"|:,;()\n]*/)*[^\s'"|,;()]+""": "<path>",
    r"\b[0-9]{1,3}(?:\.[0-9]{1,3}){3}\b": "<address>",
}


def run(options: Namespace) -> dict[str, Any]:
    start, seconds = monotonic(), 60 * options.minutes
    parts = [_DOCTOR, *options.shapes, _STEP] if options.shapes else list(_PARTS)
    output = _destination(options.output)
    with Worker(options.time_limit, start + seconds) as worker:
        here = machine.inspect(worker)
        if not here.chip.compute_units:
            raise ValueError("report needs a GPU; WAVEPAIR_SIMULATE=gfx942 rehearses it without")
        chosen = {x: bench.checked(x, here, "rtne") for x in parts if x not in (_DOCTOR, _STEP)}
        report: dict[str, Any] = {"file": str(output), "machine": here.summary()}
        report |= {"doctor": None, "workloads": [], "step": [], "problems": []}
        report["not_run"] = dict.fromkeys(parts, "the command was stopped")
        _save(report)
        print(f"Saving to {output} after each part.", file=sys.stderr)
        for part in display.progress(parts, parts):
            why_not = _why_not(part, here) if monotonic() < start + seconds else "time ran out"
            try:
                if why_not:
                    pass
                elif part == _DOCTOR:
                    deadline = start + _DOCTORS_SHARE * seconds
                    report["doctor"] = doctor.examine(here, options.time_limit, deadline)
                    report["problems"] += report["doctor"]["problems"]
                elif part == _STEP:
                    report["step"] = worker.call(wan_step.measure, here)
                else:
                    result = worker.call(measure, chosen[part], here, options.seconds or 1)
                    report["problems"] += result.pop("problems")
                    report["workloads"].append(result)
            except DeadlineError:
                why_not = "time ran out"
            except ChildError as error:
                why_not = "it failed"
                report["problems"].append(f"{part}: {error}")
            report["not_run"][part] = why_not
            _save(report)
    report["not_run"] = {part: why for part, why in report["not_run"].items() if why}
    return report


def measure(workload: Workload, here: Machine, seconds: float) -> dict[str, Any]:
    """As `bench` does, with the modelled cycles of each row that has any."""
    result = bench.measure(workload, here, seconds)
    for row in result["results"]:
        call = workload.call.with_precision(row["precision"])
        call = call._replace(density=row["density"], rounding=row["rounding"] or call.rounding)
        row["cycles"] = None
        if row["path"] == "hip" and not isinstance(plan := paths.plan("hip", call), str):
            row["cycles"] = plan.cycles
        elif row["path"] == "aiter" or row["name"].startswith("aiter v3"):
            row["cycles"] = aiter_cost.cycles(call)
    return result


def render(report: dict[str, Any]) -> str:
    lines = [f"Not run: {part}, since {why}." for part, why in report["not_run"].items()]
    return "\n".join([*lines, f"The report is in {report['file']}."])


def markdown(report: dict[str, Any]) -> str:
    summary = report["machine"]
    versions = ", ".join(f"{name} {v}" for name, v in summary["versions"].items() if v)
    given = [
        f"`{name}`" if name in _PATH_SETTINGS else f"`{name}={value}`"
        for name, value in settings.given().items()
    ]
    blocks = [
        f"# wavepair on {machine.headline(summary)}",
        f"{date.today()}. {versions}. Settings: {', '.join(given) or 'none'}.",
    ]
    if summary["simulated"]:
        blocks.append(
            "**No GPU ran this.** The simulator takes no times. Its errors are of the corner of "
            "each shape that is listed, and its cycles are of the whole."
        )
    if report["doctor"]:
        blocks += ["## Kernels", _doctor(report["doctor"])]
    if report["workloads"]:
        blocks += [
            "## Attention",
            "Whole calls on random inputs, quantizing included. A ratio is that rival's time "
            "over the row's, so above 1 the row is faster. It is **measured**, and beside it in "
            "brackets is the **modelled** ratio of cycles, where there is a model. *Error* is "
            "relative L2 against float64, or fp32 for packed calls. Random inputs have nothing for "
            "a sparse call to find, so its error here is far above a real model's.",
        ]
        blocks += [block for each in report["workloads"] for block in _workload(each)]
    if report["step"]:
        blocks += [
            "## One step of Wan2.1 1.3B",
            "In diffusers, at 480p and 81 frames, with random weights. **Measured**; a step has no "
            "model. *Distance* is the output's, from the first row's.",
            _step(report["step"]),
        ]
    not_run = [f"{part}: {why}" for part, why in report["not_run"].items() if why]
    for heading, lines in (("Problems", report["problems"]), ("Not run", not_run)):
        if lines:
            blocks += [f"## {heading}", _list(lines)]
    return "\n\n".join(blocks) + "\n"


def anonymous(text: str) -> str:
    """For what other libraries have said, which may name files, this host or its user."""
    names = {os.environ.get(name, ""): "<path>" for name in _PATH_SETTINGS}
    host = socket.gethostname()
    names |= dict.fromkeys((host, host.partition(".")[0]), "<host>")
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for pattern, blank in _PRIVATE.items():
        text = re.sub(pattern, blank, text)
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![\w<]){re.escape(name)}(?![\w>])", names[name], text)
    return text


def _destination(named: Path | None) -> Path:
    """Never a file that exists: a second run, stopped early, would cost the first one's figures."""
    names = (Path(f"wavepair-report{f'-{n}' if n > 1 else ''}.md") for n in count(1))
    path = named or next(each for each in names if not os.path.lexists(each))
    if os.path.lexists(path):
        raise ValueError(f"{path} exists; remove it, or name another file with --output")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(
            f"cannot write {path}, since {path.absolute().parent} is not a writable folder"
        )
    return path


def _why_not(part: str, here: Machine) -> str | None:
    if part == _STEP and here.chip.simulated:
        return "it needs a GPU"
    if part == _STEP and not machine.version("diffusers"):
        return "it needs `pip install diffusers`"
    return None


def _save(report: dict[str, Any]) -> None:
    path = Path(report["file"])
    replace(path, markdown(report).encode())
    path.chmod(0o644)


def _doctor(found: dict[str, Any]) -> str:
    right = [each["name"] for each in found["kernels"] if each["status"] == "ok"]
    counts = Counter(each["status"] for each in found["kernels"])
    unfinished = f"Time ran out for {counts['unfinished']} more. " if counts["unfinished"] else ""
    paths_used = ", ".join(sorted({name.split()[0] for name in right})) or "none"
    frameworks = [
        f"{each['name']} {each['version']}"
        for each in found["software"]
        if each["version"] and each["name"] not in found["machine"]["versions"]
    ]
    return (
        f"{len(right)} of {len(right) + counts['failed']} self-checks passed, on these paths: "
        f"{paths_used}. {unfinished}Tuning file: {found['tuning']['status']}. "
        f"Frameworks: {', '.join(frameworks) or 'none'}."
    )


def _workload(workload: dict[str, Any]) -> list[str]:
    rows = {row["name"]: row for row in workload["results"]}
    peers = [x for x in rows.values() if x["path"] is None and x["precision"] == "native"]
    fastest = [row["name"] for row in sorted(peers, key=lambda row: row["microseconds"] or 0)[:1]]
    hosts = next((names for names in _RIVALS if names[0] in rows), ())
    rivals = [name for name in dict.fromkeys([*hosts, *fastest, "wavepair"]) if name in rows]
    cells = [
        [
            name,
            row["path"] or "",
            f"{row['microseconds']:,.0f}" if row["microseconds"] else "-",
            "not finite" if row["error"] is None else f"{row['error']:.2%}",
            *(_ratios(rows[rival], row) for rival in rivals),
        ]
        for name, row in rows.items()
    ]
    shape = " ".join(f"{key}={int(value)}" for key, value in workload["shape"].items())
    blocks = [
        f"### {workload['name']}",
        f"`{workload['dtype']} {workload['packing']} {shape}`",
        _table(["", "Path", "us", "Error", *(f"Over {name}" for name in rivals)], cells),
    ]
    skipped = [f"skipped {name}: {why}" for name, why in workload["skipped"].items()]
    return [*blocks, _list(skipped)] if skipped else blocks


def _step(rows: list[dict[str, Any]]) -> str:
    stock = [row for row in rows if not row["name"].startswith("wavepair")]
    cells = [
        [
            row["name"],
            ", ".join(f"{path} {n}" for path, n in sorted(row["calls"].items())),
            f"{row['microseconds'] / 1e3:,.0f}",
            f"{row['distance']:.2%}",
            *(_ratios(rival, row) for rival in stock),
        ]
        for row in rows
    ]
    return _table(["", "Calls", "ms", "Distance", *(f"Over {x['name']}" for x in stock)], cells)


def _ratios(rival: dict[str, Any], row: dict[str, Any]) -> str:
    measured, modelled = (
        f"{rival[key] / row[key]:.2f}" if rival.get(key) and row.get(key) else ""
        for key in ("microseconds", "cycles")
    )
    return (measured or "-") + (f" ({modelled})" if modelled else "")


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", "---", *["--:"] * (len(heading) - 2)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heading, rule, *rows))


def _list(lines: Iterable[str]) -> str:
    """As code, so that no message is taken for markup."""
    return "\n".join(f"- `{anonymous(line).replace('`', '')}`" for line in lines)
