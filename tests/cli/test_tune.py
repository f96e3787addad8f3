import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import wavepair
from tests.support.reference import normal_inputs
from wavepair.cli import machine, main, tune, workloads
from wavepair.cli.machine import Machine
from wavepair.core.devices import Chip
from wavepair.dispatch import tuning_file

SAMPLE = Path(__file__).parents[1] / "released/tuning-v1.toml"
CHIP = Chip("gfx942", 304, simulated=True)


class SimulatorAsGpu(Machine):
    device = torch.device("cpu")

    def synchronize(self):
        pass


@pytest.fixture
def default_file(simulated, monkeypatch, tmp_path):
    """Lets `tune` time the simulator, in this process. Torch is hundreds of times faster."""
    here = SimulatorAsGpu(CHIP, "a stand-in", 1, {"wavepair": "0.1.0", "rocm": None})
    worker = SimpleNamespace(call=lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(machine, "inspect", lambda worker: here)
    monkeypatch.setattr(tune, "Worker", lambda time_limit: nullcontext(worker))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("WAVEPAIR_TUNING")
    return tmp_path / "wavepair/gfx942-304.toml"


@pytest.mark.slow
def test_calls_follow_what_was_measured(default_file, command, served_by):
    status, out, _ = command("tune", "1x1x16", "1x1x16,varlen", "--seconds=0.01")
    assert status == 0 and f"Saved in {default_file}" in out and "compete for them: 1" in out
    _, notes, (route,) = tuning_file.read(default_file)
    assert route.order == ["torch", "hip"] and notes["gpu"] == "a stand-in"
    with served_by(torch=1):
        wavepair.flash_attn_func(*normal_inputs(20, 20))


def test_a_second_run_replaces_only_the_routes_that_it_measures(default_file, command, monkeypatch):
    def broken(plan, operands):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr("wavepair.paths.hip.planner.HipPlan.run", broken)
    output = default_file.parent.with_name("other.toml")
    output.write_text(SAMPLE.read_text())
    status, report, _ = command("tune", "1x16x128", "--seconds=0.01", "--json", "--output", output)
    assert status == 1 and report["problems"] == ["1x16x128 on hip: RuntimeError: no such kernel"]
    orders = [route.order for route in tuning_file.read(output).routes]
    assert orders == [["hip", "torch"], ["triton"], ["torch"]]
    assert f"set WAVEPAIR_TUNING={output}" in tune.render(report)


@pytest.mark.parametrize(
    ("text", "message"),
    [(SAMPLE.read_text().replace("= 304", "= 80"), "80 compute units"), ("my notes", "line 1")],
)
def test_a_file_that_cannot_be_added_to_is_not_overwritten(default_file, command, text, message):
    default_file.parent.mkdir()
    default_file.write_text(text)
    status, _, err = command("tune", "1x1x16")
    assert status == 2 and message in err and default_file.read_text() == text


def test_a_place_that_cannot_be_written_is_refused_before_any_timing(default_file, command):
    status, _, err = command("tune", "--output", SAMPLE / "tuning.toml")
    assert status == 2 and "not a writable folder" in err and "[1/" not in err


def test_a_read_only_file_is_not_replaced(default_file, command, monkeypatch):
    default_file.parent.mkdir()
    default_file.write_text(SAMPLE.read_text())
    monkeypatch.setattr(os, "access", lambda path, mode: path != default_file)  # root may write all
    status, _, err = command("tune", "1x1x16")
    assert status == 2 and "read-only" in err and default_file.read_text() == SAMPLE.read_text()


def test_ctrl_c_keeps_what_was_measured_even_in_a_file_that_was_empty(
    default_file, command, monkeypatch
):
    measurements = [tune.Measurement({"hip": 2.0, "aiter": 1.0}, "hip", {}), KeyboardInterrupt]
    monkeypatch.setattr(tune, "measure", mock.Mock(side_effect=measurements))
    default_file.parent.mkdir()
    default_file.touch()
    assert command("tune", "1x1x16", "1x1x32")[0] == 130
    assert [route.len_q for route in tuning_file.read(default_file).routes] == [16]


@pytest.mark.parametrize(("aiter", "first"), [(99.0, "hip"), (97.0, "aiter")])
def test_a_lead_within_the_noise_changes_nothing(aiter, first):
    measurement = tune.Measurement({"hip": 100.0, "aiter": aiter}, "hip", {})
    assert tune.route_from(workloads.parse("flux", CHIP).call, measurement).order[0] == first


def test_the_simulator_is_not_tuned(simulated, command):
    status, _, err = command("tune")
    assert status == 2 and "tune needs a GPU" in err


def test_by_default_every_shape_has_a_route_of_its_own(default_file, command, monkeypatch):
    measurement = tune.Measurement({"hip": 2.0, "aiter": 1.0}, "hip", {})
    monkeypatch.setattr(tune, "measure", lambda *arguments: measurement)
    status, report, _ = command("tune", "--json")
    assert (
        status == 0 and len(tuning_file.read(default_file).routes) == len(report["workloads"]) > 7
    )


@pytest.fixture
def instant(monkeypatch):
    measurement = tune.Measurement({"hip": 2.0, "torch": 1.0}, "hip", {})
    monkeypatch.setattr(tune, "measure", lambda *arguments: measurement)


def test_runs_at_the_same_time_lose_no_route(default_file, instant):
    runs = [["tune", *(f"1x{heads}x{n}" for n in range(1, 11))] for heads in range(1, 5)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(main.main, runs)) == [0] * 4
    assert len(tuning_file.read(default_file).routes) == 40
    assert list(default_file.parent.iterdir()) == [default_file]


def test_a_tilde_is_the_home_folder(default_file, instant, command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert command("tune", "1x1x16", "--output=~/t.toml")[0] == 0
    assert sorted(map(str, Path().rglob("*"))) == ["home", "home/t.toml"]


def test_what_a_killed_writer_left_is_cleared(default_file, instant, command):
    default_file.parent.mkdir()
    default_file.with_name(f".{default_file.name}.partial").write_text("format = ")
    assert command("tune", "1x1x16")[0] == 0
    assert list(default_file.parent.iterdir()) == [default_file]


@pytest.mark.parametrize("text", ["", "\ufeff\n# to be tuned\n"])
def test_an_empty_file_has_no_routes(default_file, instant, command, text, caplog):
    default_file.parent.mkdir()
    default_file.write_text(text)
    assert wavepair.explain(*normal_inputs(16, 16)).path == "hip" and not caplog.messages
    assert command("tune", "1x1x16")[0] == 0 and len(tuning_file.read(default_file).routes) == 1
