"""Check this machine: its GPU, the software versions, the plugins and every kernel."""

import math
import os
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from time import monotonic
from typing import Any, NamedTuple

from wavepair import paths
from wavepair.cli import display, machine, workloads
from wavepair.cli.machine import Machine
from wavepair.cli.worker import ChildError, DeadlineError, Worker, one_line
from wavepair.core import config, settings
from wavepair.core.call import Call
from wavepair.dispatch import self_check, tuning, tuning_file
from wavepair.plugins import integration

# AITER and ROCm have no entry, since no release of either has been run.
_TESTED = {
    "torch": ("2.11.0", "2.13.0", "2.14.0", "2.15.0"),
    "triton": ("3.6.0",),
    **integration.TESTED_VERSIONS,
}
_MOST_CHILDREN = 4  # each holds a GPU context


class _Plugin(NamedTuple):
    framework: str
    group: str  # of its entry point
    allow_list: str  # the variable with which the framework leaves plugins out


_PLUGINS = {
    "SGLang": _Plugin("sglang", "sglang.srt.plugins", "SGLANG_PLUGINS"),
    "SGLang diffusion": _Plugin("sglang", "sglang.multimodal_gen.plugins", "SGLANG_PLUGINS"),
    "vLLM": _Plugin("vllm", "vllm.general_plugins", "VLLM_PLUGINS"),
    "vllm-omni": _Plugin("vllm-omni", "vllm_omni.general_plugins", "VLLM_PLUGINS"),
}


def run(options: Namespace) -> dict[str, Any]:
    with Worker(options.time_limit) as worker:
        here = machine.inspect(worker)
    return examine(here, options.time_limit)


def examine(here: Machine, time_limit: float, deadline: float = math.inf) -> dict[str, Any]:
    installed = here.versions | {
        name: machine.version(name) for name in integration.TESTED_VERSIONS
    }
    report: dict[str, Any] = {
        "machine": here.summary(),
        "settings": settings.given(),
        "software": [_software(name, version) for name, version in installed.items()],
        "plugins": [_plugin(name, plugin, installed) for name, plugin in _PLUGINS.items()],
        "tuning": _tuning(here),
        "kernels": _kernels(here, partial(Worker, time_limit, deadline)),
    }
    findings = [*report["plugins"], report["tuning"], *report["kernels"]]
    failed = [each for each in findings if each["status"] == "failed"]
    return report | {"problems": [f"{each['name']}: {each['detail']}" for each in failed]}


def render(report: dict[str, Any]) -> str:
    def findings(heading: str, rows: list[dict[str, Any]]) -> str:
        cells = [[row["name"], row["status"], row["detail"]] for row in rows]
        return display.table([heading, "status", ""], cells)

    def software(row: dict[str, Any]) -> list[str]:
        remark = "this one is untested" if row["untested"] else ""
        return [row["name"], row["version"] or "-", ", ".join(row["tested"]), remark]

    head = [machine.headline(report["machine"])]
    head += [f"{name}={value}" for name, value in report["settings"].items()]
    if not report["machine"]["compute_units"]:
        head.append("WAVEPAIR_SIMULATE=gfx942 checks the HIP kernels without one.")
    blocks = [
        "\n".join(head),
        display.table(["software", "installed", "tested", ""], map(software, report["software"])),
        findings("plugin", report["plugins"]),
        findings("routing", [report["tuning"]]),
        findings("kernel", report["kernels"]),
    ]
    return "\n\n".join([*blocks, "" if report["problems"] else "No problems found."])


def variants(name: str, here: Machine) -> dict[str, Call] | str:
    """The calls whose self-checks cover a path here, or why it accepts none of them."""
    calls = {
        options: workloads.parse(f"2x2x512,{options}", here.chip).call
        for options in workloads.expanded(config.table("workloads")["checks"][name])
    }
    plans = {options: paths.plan(name, call) for options, call in calls.items()}
    accepted = {each: call for each, call in calls.items() if not isinstance(plans[each], str)}
    return accepted or str(next(iter(plans.values())))


def _finding(name: str, status: str, detail: str = "") -> dict[str, Any]:
    return {"name": name, "status": status, "detail": detail}


def _mishap(name: str, error: ChildError) -> dict[str, Any]:
    status = "unfinished" if isinstance(error, DeadlineError) else "failed"
    return _finding(name, status, one_line(str(error)))


def _software(name: str, version: str | None) -> dict[str, Any]:
    tested = _TESTED.get(name, ())
    judged = version is not None and (name in _TESTED or name in ("aiter", "rocm"))
    untested = judged and str(version).partition("+")[0] not in tested
    return {"name": name, "version": version, "tested": list(tested), "untested": untested}


def _plugin(name: str, plugin: _Plugin, installed: dict[str, str | None]) -> dict[str, Any]:
    allowed = os.environ.get(plugin.allow_list)
    if not metadata.entry_points(group=plugin.group, name="wavepair"):
        fault = f"no entry point in {plugin.group}; install wavepair with pip"
    elif allowed and "wavepair" not in map(str.strip, allowed.split(",")):
        fault = f"{plugin.allow_list}={allowed} leaves wavepair out"
    else:
        fault = None
    if not installed[plugin.framework]:
        return _finding(
            name, "unused" if fault else "found", f"{plugin.framework} is not installed"
        )
    return _finding(name, "failed", fault) if fault else _finding(name, "found")


def _tuning(here: Machine) -> dict[str, Any]:
    path = tuning.file_in_use(settings.tuning_file(), here.chip)
    if path is None:
        return _finding("tuning file", "unused", "the shipped routing applies")
    try:
        loaded = tuning.load(path, here.chip)
    except tuning_file.TuningFileError as error:
        return _finding("tuning file", "failed", str(error).removeprefix("tuning file "))
    if isinstance(loaded, str):
        return _finding("tuning file", "ignored", loaded.removeprefix("tuning file "))
    detail = f"{path}: routes: {len(loaded.routes)}"
    now = {name: str(version).lower() for name, version in here.versions.items()}
    if changed := [name for name in now if loaded.notes.get(name, now[name]) != now[name]]:
        detail += f"; measured with another {' and '.join(changed)}, so tune again"
    return _finding("tuning file", "ok", detail)


def _kernels(here: Machine, new_worker: Callable[[], Worker]) -> list[dict[str, Any]]:
    findings, jobs = [], []
    with new_worker() as worker:
        for name in config.table("workloads")["checks"]:
            try:
                found = worker.call(variants, name, here)
            except ChildError as error:
                findings.append(_mishap(name, error))
                continue
            if isinstance(found, dict):
                jobs += [(f"{name} {options}", name, call) for options, call in found.items()]
            else:
                expected = name == "hip" and here.chip.arch in config.table("devices")
                findings.append(_finding(name, "failed" if expected else "unused", found))
    return [*_in_children(jobs, here, new_worker), *findings]


def _in_children(
    jobs: list[tuple[str, str, Call]], here: Machine, new_worker: Callable[[], Worker]
) -> list[dict[str, Any]]:
    def check(worker: Worker, label: str, name: str, call: Call) -> dict[str, Any]:
        with worker:
            try:
                fault, seconds = worker.call(_timed_check, name, call, here)
            except ChildError as error:
                return _mishap(label, error)
        if fault:
            return _finding(label, "failed", one_line(fault))
        return _finding(label, "ok", f"{seconds:.2f} s")

    workers = [new_worker() for _ in jobs]
    pool = ThreadPoolExecutor(min(_MOST_CHILDREN, len(os.sched_getaffinity(0))))
    try:
        futures = [pool.submit(check, w, *job) for w, job in zip(workers, jobs, strict=True)]
        return [each.result() for each in display.progress(futures, (job[0] for job in jobs))]
    finally:  # after Ctrl-C, a hung check must not hold the command up
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill()


def _timed_check(name: str, call: Call, here: Machine) -> tuple[str | None, float]:
    path = paths.load_checked(name)
    assert path
    here.synchronize()  # starts the GPU, which is no part of the check
    start = monotonic()
    return self_check.find_fault(path, call, here.device), monotonic() - start
