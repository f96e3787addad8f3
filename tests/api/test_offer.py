"""A plugin asks once, and gets the result or the call back."""

import pytest
import torch

import wavepair
from tests.support.amd import aiter_stand_in, on_chip
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.api import offer, validation
from wavepair.core.call import Feature
from wavepair.dispatch import dispatcher, self_check
from wavepair.paths import hip
from wavepair.paths.hip import aiter_cost, runtime

RTNE, RTZ, NOT_AITER = offer.Baseline("rtne"), offer.Baseline("rtz"), offer.Baseline(None)
INPUTS = normal_inputs(8, 12)


@pytest.fixture(autouse=True)
def simulated(fresh_process, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")


def test_our_kernel_keeps_its_own_rounding_and_a_repeat_decides_nothing(served_by, monkeypatch):
    with served_by(hip=3):
        expected = wavepair.flash_attn_func(*INPUTS, return_lse=True)
        offer.attend(RTZ, *INPUTS, return_lse=True)
        monkeypatch.setattr(validation, "check", None)
        monkeypatch.setattr(dispatcher, "decide", None)
        assert all(map(torch.equal, offer.attend(RTZ, *INPUTS, return_lse=True), expected))
    assert relative_error(expected[0], attention(*INPUTS)[0]) < 4e-3


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dropout_p": 0.5}, "hip: no support for dropout_p"),
        ({"softcap": 30.0}, "triton: the portable kernel has not been measured"),
        ({"softcap": 30.0, "precision": "fp8"}, "FP8 would be no faster"),
        ({"k_descale": torch.ones(1)}, "k_descale is for FP8 tensors"),
    ],
    ids=str,
)
def test_a_call_comes_back_untouched_with_its_reason(
    options, reason, served_by, monkeypatch, caplog
):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(hip, "features", hip.features - {Feature.SOFTCAP})  # so Triton is next
    out = torch.zeros_like(INPUTS[0])
    with served_by():
        assert reason in offer.attend(RTZ, *INPUTS, out=out, **options)
        assert reason in offer.plan(RTZ, *INPUTS, **options)
    assert not out.any() and not caplog.messages


@pytest.mark.parametrize("keys", [12, 0])
def test_the_off_switch_hands_back_every_call(keys, served_by, monkeypatch):
    inputs = normal_inputs(8, keys)
    assert offer.attend(RTZ, *inputs).shape == inputs[0].shape
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")
    with served_by():
        assert offer.attend(RTZ, *inputs) == "WAVEPAIR_PATH=aiter"


def test_any_other_forced_path_runs_or_raises(served_by, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    with served_by(torch=1):
        offer.attend(RTZ, *INPUTS)
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    with pytest.raises(wavepair.UnsupportedCallError, match="dropout_p"):
        offer.attend(RTZ, *INPUTS, dropout_p=0.5)
    with pytest.raises(ValueError, match="k_descale"):
        offer.attend(RTZ, *INPUTS, k_descale=torch.ones(1))


def test_a_kernel_that_fails_its_self_check_hands_the_call_back(served_by, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SELF_CHECK", "on")
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(self_check, "_disabled", {})
    monkeypatch.setattr(self_check, "find_fault", lambda *arguments: "a planted fault")
    with served_by():
        assert all("a planted fault" in offer.attend(RTZ, *INPUTS) for _ in range(2))


def test_a_backward_pass_is_still_refused():
    q, k, v = normal_inputs(8, 12)
    with pytest.raises(RuntimeError, match="no backward pass"):
        offer.attend(RTZ, q.requires_grad_(), k, v).sum().backward()


def test_routing_compares_with_what_the_framework_runs(monkeypatch):
    def ours_against(baseline):
        inputs = (torch.empty(128, dtype=torch.bfloat16).expand(1, n, 24, 128) for n in lengths)
        return {x.shape[1] for x in inputs if not isinstance(offer.plan(baseline, x, x, x), str)}

    lengths = range(1024, 16385, 256)
    monkeypatch.setattr(runtime, "why_not", lambda: None)
    with on_chip("gfx942"), aiter_stand_in():
        assert set() < ours_against(RTZ) < ours_against(RTNE) < ours_against(NOT_AITER)
        assert ours_against(NOT_AITER) == set(lengths)


@pytest.mark.parametrize(("speedup", "is_ours"), [(1.0, True), (1.09, True), (1.11, False)])
def test_a_frameworks_newer_kernel_is_given_its_lead(monkeypatch, speedup, is_ours):
    ours = offer.plan(NOT_AITER, *INPUTS).cycles
    monkeypatch.setattr(aiter_cost, "cycles", lambda call: 1.1 * ours)
    assert isinstance(offer.plan(RTZ._replace(speedup=speedup), *INPUTS), str) != is_ours
