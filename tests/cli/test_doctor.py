import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

from tests.cli import sabotage
from wavepair.cli import doctor, machine
from wavepair.cli.machine import Machine
from wavepair.core import config
from wavepair.core.devices import Chip
from wavepair.dispatch import samples, self_check
from wavepair.paths import hip
from wavepair.paths.hip import manifest

ROOT = Path(__file__).parents[2]
SAMPLE = Path(__file__).parents[1] / "released/tuning-v1.toml"


def doctor_on_a_copy(folder, image, checks, *arguments):
    """Runs the real command from a copy of the package that holds `image` and only `checks`."""
    package = shutil.copytree(ROOT / "backend/wavepair", folder / "wavepair")
    shutil.copytree(ROOT / "configs", package / "configs")
    (package / "code_objects" / sabotage.SHIPPED.name).write_bytes(image)
    (package / "configs/workloads.toml").write_text(f"[models]\n[checks]\nhip = {checks}")
    line = [sys.executable, "-m", "wavepair", "doctor", *arguments]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_a_wrong_kernel_is_told_from_a_right_one(simulated, tmp_path, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_TUNING", str(SAMPLE))
    image = sabotage.without_exponentials(sabotage.SHIPPED.read_bytes(), "attention_rtz")
    done = doctor_on_a_copy(tmp_path, image, ["rounding=rtne", "rounding=rtz"], "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 1 and "[2/2" in done.stderr
    assert [kernel["status"] for kernel in report["kernels"]] == ["ok", "failed"]
    (problem,) = report["problems"]
    assert problem.startswith("hip rounding=rtz: the error of its output")
    assert report["machine"]["arch"] == "gfx942" and report["machine"]["simulated"]
    assert "routes: 3; measured with another torch" in report["tuning"]["detail"]


@pytest.mark.slow
def test_a_kernel_that_hangs_is_reported(simulated, tmp_path):
    image = sabotage.looping_forever(sabotage.SHIPPED.read_bytes(), "attention_rtne")
    done = doctor_on_a_copy(tmp_path, image, ["causal"], "--time-limit=5")
    assert done.returncode == 1
    assert "PROBLEM: hip causal: no answer within 5 s" in done.stdout


def test_with_no_gpu_it_says_what_to_try(command, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    status, out, _ = command("doctor")
    assert status == 0 and "WAVEPAIR_SIMULATE=gfx942 checks" in out and torch.__version__ in out


def test_a_plugin_left_out_and_an_untested_version_are_shown(command, monkeypatch):
    monkeypatch.setattr(machine, "version", {"vllm": "9.9", "sglang": "1.0.1"}.get)
    monkeypatch.setattr(doctor, "_kernels", lambda *arguments: [])
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    status, report, _ = command("doctor", "--json")
    assert status == 1 and report["problems"] == ["vLLM: VLLM_PLUGINS=other leaves wavepair out"]
    statuses = [plugin["status"] for plugin in report["plugins"]]
    assert statuses[:3] == ["found", "found", "failed"] and len(statuses) == 4
    untested = {row["name"] for row in report["software"] if row["untested"]}
    assert "vllm" in untested and "sglang" not in untested


def test_a_reader_that_has_left_is_no_error(command, monkeypatch):
    monkeypatch.setattr(doctor, "_kernels", lambda *arguments: [])
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, redirect_stdout(pipe):
        assert command("doctor") == (0, "", "")


def test_a_misspelt_setting_stops_the_command(command, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULAT", "gfx942")
    status, out, err = command("doctor")
    assert (status, out) == (2, "") and "did you mean WAVEPAIR_SIMULATE?" in err


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_the_checks_reach_every_compiled_kernel(arch, monkeypatch):
    units = config.table("devices")[arch]["compute_units"]
    calls = doctor.variants("hip", Machine(Chip(arch, units, simulated=True), "", 0, {}))
    reached = set()
    for call in calls.values():
        for trial in self_check.trials(hip, call):
            operands = samples.hostile(trial)
            for p, mean_key in itertools.product(("lean", "exact"), ("keep", "remove")):
                monkeypatch.setenv("WAVEPAIR_FP8_P", p)
                monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", mean_key)
                steered = trial.with_precision(trial.precision.name)
                if steered.sparse and steered.precision.reduced and p == "exact":
                    continue  # the sparse kernels have only the lean P
                launches, _ = hip.plan(steered).launches(operands)
                reached |= {launch.kernel for launch in launches}
    assert reached == {kernel.name for kernel in manifest.kernels(arch)}
