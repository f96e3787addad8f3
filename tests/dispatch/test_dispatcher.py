"""Which path runs, and the record of it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import wavepair
from tests.support.amd import on_chip
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.core import devices


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def test_one_process_mixes_calls_and_logs_each_reason_once(simulated, served_by, caplog):
    slopes = torch.tensor([0.3, 0.1])
    cases = [
        ("hip", {}, {}),
        ("hip", {"kv_heads": 1}, {}),
        ("hip", {"dim": 64}, {}),
        ("torch", {"dim": 20}, {}),
        ("torch", {"dim": 384}, {}),
        ("torch", {"dtype": torch.float32}, {}),
        ("torch", {}, {"alibi_slopes": slopes}),
    ]
    for length in (20, 21):
        for path, shape, options in cases:
            inputs = normal_inputs(length, 30, heads=2, **shape)
            with served_by(**{path: 1}):
                out = wavepair.flash_attn_func(*inputs, **options)
            exact, _ = attention(*inputs, slopes=options.get("alibi_slopes"))
            assert relative_error(out, exact) < 4e-3
    for reason in ("head dims 20/20", "head dims 384/384", "float32", "alibi_slopes"):
        assert sum("not using hip" in line and reason in line for line in caplog.messages) == 1


def test_explain_names_the_path_and_every_better_ones_reason(simulated, served_by):
    with served_by():
        assert wavepair.explain(*normal_inputs(4, 4)).path == "hip"
        explanation = wavepair.explain(*normal_inputs(4, 4), alibi_slopes=torch.ones(1))
    assert explanation.path == "torch"
    assert list(explanation.declined) == ["hip", "aiter", "triton"]
    assert "not hip: no support for alibi_slopes" in str(explanation)


def test_a_forced_path_serves_or_raises(simulated, served_by, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    with served_by(torch=1):
        wavepair.flash_attn_func(*normal_inputs(4, 4))
    monkeypatch.setenv("WAVEPAIR_PATH", "HIP")
    message = "(?s)WAVEPAIR_PATH=hip.*float32"
    with served_by(), pytest.raises(wavepair.UnsupportedCallError, match=message):
        wavepair.flash_attn_func(*normal_inputs(4, 4, dtype=torch.float32))


@pytest.mark.parametrize("variable", ["WAVEPAIR_PATH", "WAVEPAIR_SIMULATE"])
def test_a_wrong_setting_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "gfx90a")
    with pytest.raises(ValueError, match=f"{variable}='gfx90a' is not one of"):
        wavepair.flash_attn_func(*normal_inputs(4, 4))


def test_an_unknown_chip_falls_back_with_a_notice(served_by, caplog):
    with on_chip("gfx9999"), served_by(torch=1):
        wavepair.flash_attn_func(*normal_inputs(4, 4))
    assert "not using hip: no kernel for gfx9999" in caplog.text


def test_an_amd_chip_is_read_from_the_device(monkeypatch):
    properties = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=228)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", {3: properties}.get)
    assert devices._gpu.__wrapped__(3) == devices.Chip("gfx942", 228)


def test_without_an_fp8_path_the_call_runs_in_16_bits_and_says_so_once(
    simulated, served_by, caplog
):
    inputs = normal_inputs(4, 4, dim=96)
    with served_by(hip=3):
        results = [wavepair.flash_attn_func(*inputs, precision=p) for p in ("fp8", "fp8", "native")]
    assert torch.equal(results[0], results[2])
    assert sum("no FP8 path on gfx942" in line for line in caplog.messages) == 1


def test_a_call_that_leaves_fp8_keeps_the_reason(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    explanation = wavepair.explain(*normal_inputs(4, 4), precision="fp8", softcap=30.0)
    assert (explanation.path, explanation.precision) == ("hip", "native")
    assert "softcap in 8 bits" in explanation.notice


def test_threads_get_their_own_results_and_all_are_counted(simulated, served_by):
    problems = [normal_inputs(4, 1500, seed=seed) for seed in range(3)]  # long enough to split
    with served_by(hip=3), ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda inputs: wavepair.flash_attn_func(*inputs), problems))
    for inputs, out in zip(problems, results, strict=True):
        assert relative_error(out, attention(*inputs)[0]) < 3e-3
