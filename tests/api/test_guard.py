import math
from unittest import mock

import pytest
import torch

import wavepair
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.api import excerpt, guard, offer
from wavepair.api.request import Request
from wavepair.core import site
from wavepair.core.call import Feature
from wavepair.dispatch import accuracy, choice, samples, self_check


@pytest.fixture
def judged(monkeypatch):
    """The errors that the guard has found. Calls this short would otherwise stay in 16 bits."""
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setattr(choice, "_why_slower", lambda reduced, exact: None)
    errors, error = [], guard.error
    monkeypatch.setattr(guard, "error", lambda *call: errors.append(error(*call)) or errors[-1])
    return errors


def ruinous():
    """Logits in the hundreds, on which the error of any 8-bit format changes the winning key."""
    q, k, v = normal_inputs(64, 128)
    shared = k[:, :8].repeat(1, 16, 1, 1)
    return 8 * q, 24 * shared + k / 4, v


def call(layer, tensors, **options):
    with site.at(layer):
        return offer.attend(offer.Baseline(None), *tensors, **{"precision": "int8"} | options)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_ruinous_layer_alone_goes_back_to_16_bits(judged, caplog, precision, served_by):
    layers = {"blocks.0": normal_inputs(64, 128), "blocks.1": ruinous()}
    for calls in (3, 2):  # the first ruined result is made again
        with served_by(hip=calls):
            good, bad = (
                relative_error(call(*layer, precision=precision), attention(*layer[1])[0])
                for layer in layers.items()
            )
        assert bad < 4e-3 < 0.02 < good < 0.07
    assert len(judged) == 2 and judged[0] == pytest.approx(good, rel=0.2) and judged[1] > 0.2
    assert f"layer blocks.1 errs by {judged[1]:.0%} in {precision}" in caplog.text
    assert "blocks.0" not in caplog.text


def test_the_callers_out_and_lse_are_mended_too(judged):
    tensors = [x.transpose(1, 2) for x in ruinous()]
    out = torch.empty_like(tensors[0])
    _, lse = call("1", tensors, out=out, return_lse=True, layout="bhsd")
    exact, exact_lse = attention(*ruinous())
    assert (
        relative_error(out.transpose(1, 2), exact) < 4e-3 and (lse - exact_lse).abs().max() < 0.01
    )


def test_layers_without_names_are_all_judged(judged, caplog):
    call("", normal_inputs(64, 128))
    assert relative_error(call("", ruinous()), attention(*ruinous())[0]) < 4e-3
    assert "all such layers use 16 bits" in caplog.text


@pytest.mark.parametrize("value", [0, math.nan])
def test_a_blank_warm_up_does_not_use_up_the_check(judged, monkeypatch, value):
    monkeypatch.setattr(guard, "_BLANK_CHECKS", 1)
    blank = [torch.full_like(x, value) for x in normal_inputs(8, 8)]
    call("1", blank)
    assert relative_error(call("1", ruinous()), attention(*ruinous())[0]) < 4e-3
    for _ in range(3):
        call("2", blank)
    assert len(judged) == 4


def test_it_waits_for_the_end_of_a_capture(judged, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(self_check, "is_capturing", lambda device: True)
        call("1", ruinous())
    assert not judged
    call("1", ruinous())
    assert len(judged) == 1


@pytest.mark.parametrize(("name", "value"), [("GUARD", "off"), ("PATH", "hip")])
def test_it_can_be_overruled(judged, monkeypatch, caplog, name, value):
    monkeypatch.setenv(f"WAVEPAIR_{name}", value)
    assert relative_error(call("1", ruinous()), attention(*ruinous())[0]) > 0.2
    assert ("it stays in int8" in caplog.text) == (name == "PATH")


def test_it_fails_no_call_for_want_of_memory(judged, monkeypatch, caplog):
    monkeypatch.setattr(excerpt, "attention", mock.Mock(side_effect=torch.OutOfMemoryError))
    assert call("1", normal_inputs(8, 8)).isfinite().all() and "no memory to check" in caplog.text


def test_only_an_output_that_alone_is_not_finite_is_blamed():
    request = Request(*normal_inputs(4, 4))
    described, nan = request.describe(), torch.full_like(request.tensors.q, math.nan)
    assert guard.error(described, request.tensors, nan) == math.inf
    assert guard.error(described, request.tensors._replace(q=nan), nan) == 0


@pytest.mark.parametrize(
    "changes",
    [
        {"causal": True, "window": (5, -1), "softcap": 2.0, "extras": {Feature.SINKS}},
        {"window": (-1, 2), "extras": {Feature.KEY_MASK}},
        {"causal": True, "seqlen_q": 40},  # rows with no keys
        {"causal": True, "varlen": True, "extras": {Feature.SEQUSED_K}},
        {"causal": True, "varlen": True, "page_size": 4, "kv_dtype": torch.float8_e4m3fn},
    ],
    ids=str,
)
def test_its_reference_knows_every_kind_of_call(changes):
    described = Request(*normal_inputs(9, 30, batch=3, heads=4, kv_heads=2)).describe()
    described = described._replace(**changes | {"extras": frozenset(changes.get("extras", ()))})
    operands = samples.hostile(described)
    exact = accuracy.exact(described, operands).out
    assert guard.error(described, operands, exact) < 1e-5
    assert guard.error(described, operands, 1.5 * exact) == pytest.approx(0.5, rel=1e-4)


def test_its_rows_are_spread_over_the_longest_sequence():
    q = torch.zeros(1100, 1, 8)
    cu = torch.tensor([0, 40, 1064, 1100]).int()
    request = Request(
        q, q, q, cu_seqlens_q=cu, cu_seqlens_k=cu, max_seqlen_q=1024, max_seqlen_k=1024
    )
    part = excerpt.largest(request.describe(), request.tensors)
    rows = excerpt.spread_rows(part, guard.ROWS).sort().values
    assert (
        part.sequence == 1 and rows[-1] == 1023 and 0 < rows.diff().min() < rows.diff().max() < 64
    )


def test_a_direct_call_is_not_guarded(judged):
    wavepair.flash_attn_func(*ruinous(), precision="int8")
    assert not judged
