"""A call that leaves the precision, or the path, that it would first have had."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import torch

import wavepair
from tests.support.amd import aiter_stand_in, on_chip
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair import paths
from wavepair.core.call import Feature
from wavepair.core.plan import BuildError, FunctionPlan
from wavepair.dispatch import dispatcher
from wavepair.paths import torch as torch_path
from wavepair.paths.hip import aiter_cost, simulated


@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
def test_a_short_fp8_call_keeps_the_16_bit_kernel_and_says_so_once(monkeypatch, served_by, caplog):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    for length in (4, 5):
        inputs = normal_inputs(length, length)
        with served_by(hip=2):
            out = wavepair.flash_attn_func(*inputs, precision="fp8")
            assert torch.equal(out, wavepair.flash_attn_func(*inputs))
    (line,) = caplog.messages
    assert "FP8 would be no faster on gfx942" in line and "computing in torch.bfloat16" in line
    monkeypatch.setenv("WAVEPAIR_PATH", "triton")
    assert wavepair.explain(*inputs, precision="fp8").precision == "fp8"


@pytest.mark.parametrize(
    ("arch", "dims", "asked", "served"),
    [
        *(("gfx950", (128, 128), name, name) for name in ("int8", "fp8", "mxfp6")),
        *(("gfx942", (128, 128), name, name) for name in ("int8", "fp8")),
        *(("gfx942", (128, 128), name, "fp8") for name in ("mxfp6", "mxfp4")),
        ("gfx950", (192, 128), "mxfp4", "fp8"),
    ],
    ids=str,
)
def test_a_chip_without_the_format_takes_the_next_more_exact_one_and_says_so_once(
    arch, dims, asked, served, monkeypatch, served_by, caplog
):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
    monkeypatch.setattr(simulated, "launch", lambda launch: None)
    for length in (8192, 9000):
        q, v = (torch.empty(1, length, 32, dim, dtype=torch.bfloat16) for dim in dims)
        with served_by(hip=1):
            wavepair.flash_attn_func(q, q, v, precision=asked)
        assert wavepair.explain(q, q, v, precision=asked).precision == served
    notice = f"wavepair: no {asked.upper()} path on {arch} for this call; computing in {served}"
    assert [x.partition(" (hip: ")[0] for x in caplog.messages] == [notice] * (asked != served)


@pytest.mark.parametrize(
    ("fp8", "native", "forced", "precision"),
    [
        (99, 100, "", "fp8"),
        (100, 100, "", "native"),
        (200, 100, "hip", "fp8"),
        (200, None, "", "fp8"),
    ],
)
def test_fp8_runs_where_it_has_fewer_cycles_or_is_forced(
    fp8, native, forced, precision, monkeypatch
):
    def plan(call):
        return FunctionPlan(
            call.precision.name, None, cycles=fp8 if call.precision.reduced else native
        )

    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setenv("WAVEPAIR_PATH", forced)
    monkeypatch.setattr(paths.load("hip"), "plan", plan)
    choice = wavepair.explain(*normal_inputs(4, 4), precision="fp8")
    assert (choice.path, choice.precision, choice.kernel) == ("hip", precision, precision)
    assert ("no faster" in str(choice)) == (precision == "native")


def test_fp8_is_weighed_against_aiter_where_aiter_would_run_the_16_bit_call(monkeypatch):
    def plan(call):
        return FunctionPlan("ours", None, cycles=90 if call.precision.reduced else 100)

    monkeypatch.setattr(paths.load("hip"), "plan", plan)
    for theirs, expected in ((80, ("aiter", "native")), (95, ("hip", "fp8"))):
        monkeypatch.setattr(aiter_cost, "cycles", lambda call, cycles=theirs: cycles)
        with on_chip("gfx950"), aiter_stand_in():
            choice = wavepair.explain(*normal_inputs(200, 200), precision="fp8")
        assert (choice.path, choice.precision) == expected


def test_each_step_down_gives_its_own_reason(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    reason = wavepair.explain(*normal_inputs(4, 4, dim=320), precision="mxfp4").declined["hip"]
    assert "'mxfp4'; in mxfp6, no support for precision='mxfp6'; in fp8, " in reason


def test_fp8_inputs_have_no_16_bit_call_to_give_way_to(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    inputs = normal_inputs(4, 4, dtype=torch.float8_e4m3fn)
    descales = {f"{name}_descale": torch.ones(1) for name in "qkv"}
    choice = wavepair.explain(*inputs, precision="fp8", **descales)
    assert (choice.path, choice.precision, choice.notice) == ("hip", "fp8", None)


def test_fp8_inputs_keep_the_hip_kernel_under_any_precision(monkeypatch):
    """Here Triton accepts INT8 for them, which HIP does not."""
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    triton = paths.load("triton")
    monkeypatch.setattr(triton, "features", frozenset(Feature))
    monkeypatch.setattr(triton, "check_chip", lambda chip: None)
    monkeypatch.setattr(triton, "plan", lambda call: FunctionPlan("portable", None))
    inputs = normal_inputs(4, 4, dtype=torch.float8_e4m3fn)
    descales = {f"{name}_descale": torch.ones(1) for name in "qkv"}
    assert wavepair.explain(*inputs, precision="int8", **descales).path == "hip"


@pytest.fixture
def builds(monkeypatch):
    """An AITER whose causal kernel does not build. Lists its attempts."""
    attempts = []

    def fail(operands):
        attempts.append(operands)
        raise BuildError("no hipcc")

    def plan(call):
        working = FunctionPlan("unmasked", partial(torch_path.run, call))
        return replace(working, kernel="masked", run=fail) if call.causal else working

    monkeypatch.setattr(paths.load("aiter"), "plan", plan)
    monkeypatch.setattr(paths.load("aiter"), "features", frozenset({Feature.CAUSAL}))
    monkeypatch.setattr(paths.load("triton"), "check_chip", lambda chip: "not here")
    monkeypatch.setattr(dispatcher, "_unbuilt", {})
    with on_chip("gfx942"):
        yield attempts


def test_a_kernel_that_does_not_build_falls_to_the_next_path(builds, served_by, caplog):
    for length in (4, 4, 5):
        inputs = normal_inputs(length, length, dim=64)
        with served_by(torch=1, aiter=1):
            out = wavepair.flash_attn_func(*inputs, causal=True, out=torch.empty_like(inputs[0]))
            wavepair.flash_attn_func(*inputs)
        assert relative_error(out, attention(*inputs, causal=True)[0]) < 4e-3
    assert len(builds) == 1
    assert caplog.text.count("not using aiter: masked did not build: no hipcc") == 1


def test_a_forced_kernel_that_does_not_build_raises(builds, served_by, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")
    with served_by(), pytest.raises(wavepair.UnsupportedCallError, match="no hipcc"):
        wavepair.flash_attn_func(*normal_inputs(4, 4, dim=64), causal=True)
