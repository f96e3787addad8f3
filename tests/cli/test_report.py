import getpass
import re
import socket
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from examples import small_wan
from tests.support import amd
from wavepair import paths
from wavepair.api import guard
from wavepair.cli import doctor, report, wan_step, workloads
from wavepair.cli.advice import Choice
from wavepair.cli.machine import Machine
from wavepair.cli.worker import ChildError, DeadlineError
from wavepair.core.devices import Chip
from wavepair.paths.hip import aiter_cost
from wavepair.plugins.diffusers import enable

GFX942 = Chip("gfx942", 304)


@pytest.fixture
def run(simulated, command, monkeypatch, tmp_path):
    """In this process, with one self-check that passes and one that fails with private words."""
    worker = SimpleNamespace(call=lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(report, "Worker", lambda *limits: nullcontext(worker))
    words = f"{getpass.getuser()}@{socket.gethostname()} (10.1.2.3) cannot load {tmp_path}/A b/c.so"
    found = [doctor._finding("hip a", "ok"), doctor._finding("aiter b", "failed", words)]
    found.append(doctor._mishap("triton c", DeadlineError("time ran out")))
    monkeypatch.setattr(doctor, "_kernels", lambda *arguments: found)
    monkeypatch.setenv("WAVEPAIR_RECORD", str(tmp_path / "secret"))
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return command("report", *arguments)[0], (tmp_path / "wavepair-report.md").read_text()

    return run


def test_it_can_be_posted_as_it_is(run):
    status, text = run("1x1x16")
    assert status == 1 and "1 of 2 self-checks passed" in text and "No GPU ran this" in text
    assert "Time ran out for 1 more" in text and "triton c" not in text
    assert "aiter b: <user>@<host> (<address>) cannot load <path>`" in text
    assert "`WAVEPAIR_RECORD`" in text and "secret" not in text
    assert re.search(
        r"\| wavepair int8.* \| hip \| - \| [1-5]\.\d\d% \| - \| - \(\d\.\d\d\) \|", text
    )
    assert "a Wan2.1 step: it needs a GPU" in text


@pytest.mark.parametrize(
    ("error", "status", "why"),
    [(KeyboardInterrupt(), 130, "the command was stopped"), (ChildError("died"), 1, "it failed")],
)
def test_it_keeps_what_it_has(run, monkeypatch, error, status, why):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(report, "measure", fail)
    found, text = run("1x1x16")
    assert found == status and "self-checks passed" in text and f"1x1x16: {why}" in text


def test_it_overwrites_nothing(run, command, tmp_path):
    (tmp_path / "wavepair-report.md").write_text("an earlier run")
    assert run("--minutes=1e-9") == (0, "an earlier run")
    assert "time ran out" in (tmp_path / "wavepair-report-2.md").read_text()
    status, _, err = command("report", "--output=wavepair-report.md")
    assert status == 2 and "wavepair-report.md exists" in err


def test_it_ends_on_time(run):
    _, text = run("--minutes=1e-9")
    assert text.count("time ran out") == len(report._PARTS) and "## Attention" not in text


def test_each_hosts_ratio_is_measured_and_modelled(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")  # our own kernels would need the real GPU
    workload = workloads.parse("1x2x200", GFX942)
    with amd.aiter_stand_in(), amd.on_chip("gfx942"):
        result = report.measure(workload, Machine(GFX942, "a stand-in", 0, {}), 0.001)
    heading, _, ours, *_ = (x.split(" | ") for x in report._workload(result)[2].splitlines())
    rows = {row["name"]: row["microseconds"] for row in result["results"]}
    for host, rounding in (("vllm", "rtna"), ("sglang diffusion", "rtz")):
        measured = rows[f"aiter v3 in {host}"] / rows["wavepair"]
        theirs, own = (
            aiter_cost.cycles(workload.call._replace(rounding=x)) for x in (rounding, "rtne")
        )
        assert (
            ours[heading.index(f"Over aiter v3 in {host}")]
            == f"{measured:.2f} ({theirs / own:.2f})"
        )


@pytest.mark.slow
def test_the_step_runs_on_each_backend(monkeypatch):
    monkeypatch.setattr(
        wan_step, "MODEL", {"num_attention_heads": 1, "ffn_dim": 8, "num_layers": 2}
    )
    monkeypatch.setattr(wan_step, "LATENTS", (1, 16, 1, 24, 24))
    for name in ("hip", "triton"):
        monkeypatch.setattr(paths.load(name), "check_chip", lambda chip: "it needs the real GPU")
    monkeypatch.setattr(wan_step, "_ROUNDS", 1)
    with amd.aiter_stand_in() as aiter, amd.on_chip("gfx942"):
        stock, sglang, ours = rows = wan_step.measure(Machine(GFX942, "a stand-in", 0, {}))
    assert [row["calls"] for row in rows] == [{}, {"aiter": 4}, {"framework": 4}]
    assert {given["how_v3_bf16_cvt"] for _, given in aiter.calls} == {2}
    assert stock["distance"] == ours["distance"] == 0 and sglang["distance"] < 0.01
    assert "Over aiter v3 in sglang diffusion" in report._step(rows)


@pytest.mark.slow
def test_a_timed_step_does_not_pay_for_the_guard(simulated, served_by, monkeypatch):
    judged = []
    monkeypatch.setattr(guard, "demotes", lambda *call: judged.append(call))
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    model = small_wan.transformer(layers=1, heads=1).bfloat16()
    inputs = {name: x.bfloat16() for name, x in small_wan.inputs(1, 8, 8).items()}
    with torch.no_grad(), served_by(hip=4):
        with wan_step.late_step(model, Choice("int8")):
            model(**inputs)
        assert not judged
        enable(model, "int8")
        model(**inputs)
    assert len(judged) == 2
