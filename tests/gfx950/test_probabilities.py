"""The lean and the exact form of P, under both rules by which the hardware might round."""

import math

import pytest
import torch

from tests.gfx950.inputs import (
    FP8,
    P_ERROR,
    TOTAL_ERROR,
    UNIT_DESCALES,
    fp8_inputs,
    value_of,
    with_logits,
)
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.paths.hip import simulated

CONSTANT_LOGIT_ERROR = 0.08  # their rounding does not average out


def test_keys_far_below_the_peak_keep_their_weight(attend, every_p, compute_units):
    compute_units(16)
    q, k, v = with_logits([14] + [0] * 4095, [0] + [1] * 4095)
    expected = 4095 / (4095 + math.exp(14))
    out = attend(q, k, v, softmax_scale=1.0)
    assert value_of(out) == pytest.approx(expected, rel=CONSTANT_LOGIT_ERROR)


def test_large_probabilities_do_not_clip(attend, every_p):
    """Each head has another spread of logits."""
    deviations = torch.tensor([0.25, 0.5, 1, 2, 3, 4])
    q, k, v = fp8_inputs(64, 640, heads=6)
    out = attend(q, k, v, **UNIT_DESCALES | {"q_descale": deviations})
    exact, _ = attention(q.double() * deviations[:, None], k, v)
    assert max(map(relative_error, out.unbind(2), exact.unbind(2))) < P_ERROR


def test_every_code_of_a_rising_peak_is_finite(attend, every_p):
    """Row i's second block tops its first by i / 40 octaves: every code, and past the headroom."""
    q, k, v = (x.to(FP8) for x in with_logits([0] * 128 + [1], [0] * 128 + [1]))
    rises = torch.arange(256) / 40 * math.log(2)
    q = q.expand(1, 1, 8, 128).repeat(1, 32, 1, 1).float()
    q[..., 0] = (rises.view(32, 8) / rises[-8:].clamp(min=1)).to(FP8).float()
    options = UNIT_DESCALES | {"q_descale": rises[-8:].clamp(min=1), "softmax_scale": 1.0}
    out = attend(q.to(FP8), k, v, **options)
    exact, _ = attention(q * options["q_descale"][:, None], k, v, scale=1.0)
    assert (out / exact - 1).abs().max() < CONSTANT_LOGIT_ERROR


def test_lean_p_is_the_same_under_both_rounding_rules(attend, monkeypatch):
    inputs = fp8_inputs(64, 300)
    nearest = attend(*inputs, **UNIT_DESCALES)
    monkeypatch.setattr(
        simulated, "launch", lambda launch: simulated.simulate(launch, converts_truncate=True)
    )
    assert relative_error(attend(*inputs, **UNIT_DESCALES), nearest) < P_ERROR / 20


def test_exact_p_is_more_accurate(attend, monkeypatch):
    inputs = fp8_inputs(128, 512)
    lean = relative_error(attend(*inputs, **UNIT_DESCALES), attention(*inputs)[0])
    monkeypatch.setenv("WAVEPAIR_FP8_P", "exact")
    assert relative_error(attend(*inputs, **UNIT_DESCALES), attention(*inputs)[0]) < 0.9 * lean


def test_rounding_has_no_bias(attend, every_p):
    q, k, v = fp8_inputs(256, 512)
    v = v.float().abs().to(FP8)
    out, lse = attend(q, k, v, return_lse=True, **UNIT_DESCALES)
    exact, exact_lse = attention(q, k, v)
    assert abs((out / exact - 1).mean()) < 2e-4
    assert abs((lse - exact_lse).mean()) < 2e-3


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["q", "k", "v"])
def test_a_bad_value_is_not_lost(attend, every_p, where, bad):
    """It spoils the rows that see it. One in V also spoils its channel in the rest of its block."""
    inputs = dict(zip("qkv", normal_inputs(160, 160), strict=True))
    exact, _ = attention(**inputs, causal=True)
    inputs[where][0, 140, 0, 3] = bad
    out = attend(**inputs, causal=True)
    spoilt = torch.zeros_like(out, dtype=torch.bool)
    rows = {"q": slice(140, 141), "k": slice(140, None), "v": slice(128, None)}[where]
    spoilt[0, rows, 0, 3 if where == "v" else slice(None)] = True
    assert torch.equal(out.isnan(), spoilt)
    assert relative_error(out[~spoilt], exact[~spoilt]) < TOTAL_ERROR
