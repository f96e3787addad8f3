"""What the plugins share: settings, the worker's log lines, and errors when a seam has moved."""

import logging
import re
import subprocess
import sys
from importlib import metadata

import pytest

from wavepair.plugins import integration, precision_policy

GROUPS = "sglang.multimodal_gen.plugins", "sglang.srt.plugins", "vllm.general_plugins"
WORKERS = """
import multiprocessing, sys, torch, wavepair
from wavepair.plugins import integration

def work(calls):
    for _ in range(2):
        integration.announce("vllm", "wavepair")
    for _ in range(calls):
        wavepair.flash_attn_func(*torch.ones(3, 1, 1, 1, 8))

if __name__ == "__main__":
    wavepair.flash_attn_func(*torch.ones(3, 1, 1, 1, 8))
    for method, calls in (("spawn", 3), ("fork", 101)):
        worker = multiprocessing.get_context(method).Process(target=work, args=(calls,))
        worker.start()
        worker.join()
"""


@pytest.mark.slow
def test_each_worker_announces_itself_once_and_counts_its_own_calls(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    command = [sys.executable, tmp_path / "workers.py"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert re.findall(r"wavepair: rank 0 (is wavepair|calls.*)", log) == [
        "is wavepair",
        "calls: torch=3",
        "is wavepair",
        "calls so far: torch=100",
        "calls: torch=101",
    ]


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("flag", ["triton", "wavepair", "--attention-backend=WAVEPAIR_FP8"])
def test_a_moved_seam_breaks_no_launch_and_is_explained_to_ours(monkeypatch, caplog, group, flag):
    """Here every seam has moved, since the framework is not installed."""
    framework = group.partition(".")[0]
    monkeypatch.setitem(sys.modules, framework, None)
    monkeypatch.setattr(sys, "argv", [framework, "serve", flag])
    [entry_point] = metadata.entry_points(group=group, name="wavepair")
    with caplog.at_level(logging.INFO):
        entry_point.load()()
    if flag == "triton":
        assert not caplog.text
    else:
        assert f"tested with {framework} {integration.TESTED_VERSIONS[framework][0]}" in caplog.text


def test_the_setting_is_read_however_it_is_spaced(monkeypatch):
    monkeypatch.setenv(
        precision_policy.VARIABLE, " Layer=0-2, layer = 39,first_steps=2,last_steps=1,cross,"
    )
    keep = precision_policy.keep_16bit()
    assert [index for index in range(50) if keep.covers_layer(index)] == [0, 1, 2, 39]
    assert [n for n in range(6) if keep.covers_step(precision_policy.Step(n, 6))] == [0, 1, 5]
    assert keep.covers_layer(7, cross=True)
    assert keep.covers_step(None)


@pytest.mark.parametrize(
    "text", ["layer=0 1 2", "layer=0,1,2", "layer=0\t1 - 2 cross", "layer=0-2\n"]
)
def test_numbers_never_run_together(monkeypatch, text):
    monkeypatch.setenv(precision_policy.VARIABLE, text)
    assert [n for n in range(200) if precision_policy.keep_16bit().covers_layer(n)] == [0, 1, 2]


def test_a_count_of_steps_is_one_number(monkeypatch):
    monkeypatch.setenv(precision_policy.VARIABLE, "layer=3 first_steps=1 2")
    with pytest.raises(ValueError, match="WAVEPAIR_KEEP_16BIT has '2'"):
        precision_policy.keep_16bit()


def test_a_layer_without_a_number_is_kept_if_it_might_be_listed(monkeypatch):
    monkeypatch.setenv(precision_policy.VARIABLE, "cross")
    assert precision_policy.layer_precision("fp8", None) == "fp8"
    monkeypatch.setenv(precision_policy.VARIABLE, "layer=0")
    assert precision_policy.layer_precision("fp8", None) == "native"


@pytest.mark.parametrize("item", ["layers=1", "layer=3-1", "first_steps=-1", "7", "cross=1"])
def test_a_misspelt_setting_stops_the_launch(monkeypatch, item):
    monkeypatch.setenv(precision_policy.VARIABLE, f"cross,{item}")
    with pytest.raises(ValueError, match=f"WAVEPAIR_KEEP_16BIT has '{item}'"):
        integration.announce("sglang", "wavepair_fp8")


def test_a_misspelt_variable_stops_the_launch(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_KEEP_16BITS", "cross")
    with pytest.raises(ValueError, match="WAVEPAIR_KEEP_16BITS"):
        integration.announce("sglang", "wavepair_fp8")


@pytest.mark.parametrize("text", ["0", "1.5", "-0.25", "nan", "25%"])
def test_a_bad_density_stops_the_launch(monkeypatch, text):
    monkeypatch.setenv("WAVEPAIR_DENSITY", text)
    with pytest.raises(ValueError, match=rf"WAVEPAIR_DENSITY='{text}' is not a number in \(0, 1\]"):
        integration.announce("sglang", "wavepair")


@pytest.mark.parametrize("item", ["first_steps=101%", "layer=5%", "none"])
def test_a_misspelt_list_of_dense_calls_stops_the_launch(monkeypatch, item):
    monkeypatch.setenv("WAVEPAIR_KEEP_DENSE", f"cross,{item}")
    with pytest.raises(ValueError, match=f"WAVEPAIR_KEEP_DENSE has '{item}'"):
        integration.announce("sglang", "wavepair")


def test_by_default_a_fifth_of_the_steps_the_first_layer_and_cross_attention_are_dense():
    keep = precision_policy.keep_dense()
    assert [n for n in range(50) if keep.covers_step(precision_policy.Step(n, 50))] == [*range(10)]
    assert [n for n in range(40) if keep.covers_layer(n)] == [0]
    assert keep.covers_layer(7, cross=True)


def test_a_list_with_no_items_is_the_default(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_KEEP_DENSE", " , ")
    assert precision_policy.keep_dense().is_default


def test_a_count_that_keeps_every_step_is_reported(monkeypatch, caplog):
    monkeypatch.setenv("WAVEPAIR_KEEP_DENSE", "first_steps=20")
    for total in (1, 21, 8):
        assert precision_policy.keep_dense().covers_step(precision_policy.Step(0, total))
    assert caplog.messages == ["wavepair: WAVEPAIR_KEEP_DENSE: all 8 steps stay dense"]


def test_an_llm_says_that_it_ignores_the_density(monkeypatch, caplog):
    monkeypatch.setenv("WAVEPAIR_DENSITY", "0.25")
    precision_policy.report_unmatched_in_llm("native", 40)
    assert "an LLM's attention stays dense" in caplog.text
