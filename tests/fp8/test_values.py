"""The ways in which FP8 attention has gone wrong elsewhere, on inputs with a known result."""

import math

import pytest
import torch

import wavepair
from tests.fp8.inputs import (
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


@pytest.mark.slow
@pytest.mark.parametrize("peak_at", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize(("peak", "expected"), [(8, 0.9166), (14, 0.0265)])
def test_small_probabilities_do_not_vanish(attend, peak, expected, peak_at):
    """Channel 0 of V is 1 everywhere. The others are 0 at the peak."""
    logits = torch.zeros(32760)
    logits[peak_at] = peak
    q, k, v = with_logits(logits, logits == 0)
    v[..., 0] = 1
    out = attend(q, k, v, softmax_scale=1.0)
    assert out[0, 0, 0, 0].item() == 1
    assert value_of(out[..., 1:]) == pytest.approx(expected, rel=CONSTANT_LOGIT_ERROR)


def test_keys_far_below_the_peak_keep_their_weight(attend, every_p, compute_units):
    """As above, but with the keys split among workgroups."""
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


@pytest.mark.parametrize("zero", ["a channel of V", "V", "Q", "the keys' spread"])
@pytest.mark.parametrize("mean_key", ["keep", "remove"])
def test_zero_scales(attend, monkeypatch, zero, mean_key):
    monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", mean_key)
    q, k, v = (x.bfloat16() for x in fp8_inputs(9, 200))
    if zero.endswith("V"):
        channels = slice(None) if zero == "V" else slice(5, 6)
        v[..., channels] = 0
        out = attend(q, k, v)
        assert (out[..., channels] == 0).all() and out.isfinite().all()
    else:
        out = attend(q * 0, k, v) if zero == "Q" else attend(q, k[:, :1].expand_as(k), v)
        assert relative_error(out, v.double().mean(1, keepdim=True).expand_as(q)) < 4e-3


@pytest.mark.parametrize("descale", [0.0, -0.5])
def test_a_descale_of_zero_or_less(attend, descale):
    q, k, v = fp8_inputs(40, 200)
    options = UNIT_DESCALES | {"k_descale": torch.tensor([descale])}
    out, lse = attend(q, k, v, causal=True, return_lse=True, **options)
    exact, exact_lse = attention(q, k.double() * descale, v, causal=True)
    assert relative_error(out, exact) < P_ERROR
    assert (lse - exact_lse).abs().max() < 0.02


def test_fnuz_is_never_read_as_ocp(attend, monkeypatch):
    codes = torch.full((1, 9, 1, 128), 0x38, dtype=torch.uint8)
    assert value_of(attend(*[codes.view(FP8)] * 3, **UNIT_DESCALES)) == 1
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    fnuz = codes.view(torch.float8_e4m3fnuz)
    for q, descales in ((fnuz, "qkv"), (codes.bfloat16(), "kv")):
        options = {f"{name}_descale": torch.ones(1) for name in descales}
        with pytest.raises(wavepair.UnsupportedCallError, match="float8_e4m3fnuz"):
            wavepair.flash_attn_func(q, fnuz, fnuz, precision="fp8", **options)


@pytest.mark.parametrize(("scale", "expected"), [(1.0, 0.8808), (None, 0.5441)])
def test_the_scale_is_used(attend, every_p, scale, expected):
    out = attend(*with_logits([0, 2], [0, 1]), softmax_scale=scale)
    assert value_of(out) == pytest.approx(expected, rel=0.03)


def test_padding_keys_take_no_weight(attend, every_p):
    assert value_of(attend(*with_logits([-20] * 70, [1] * 70), softmax_scale=1.0)) == 1


def test_causal_masks_align_bottom_right(attend):
    q, k, v = with_logits([0] * 5, [1, 2, 3, 4, 5], queries=7)
    out, lse = attend(q, k, v, causal=True, return_lse=True)
    assert out[0, :, 0, 0].tolist() == [0, 0, 1, 1.5, 2, 2.5, 3]
    assert lse.exp().flatten().tolist() == pytest.approx([0, 0, 1, 2, 3, 4, 5], abs=1e-5)


@pytest.mark.parametrize("size", [2.0**7, 2.0**14, 2.0**30, 2.0**100, 2.0**127])
@pytest.mark.parametrize("signs", [(-1, -1, -1), (-1, 0, 1), (1, 0, -1)], ids=str)
def test_logits_of_any_finite_size(attend, size, signs):
    logits = torch.tensor(signs).repeat_interleave(140) * size
    q, k, v = with_logits(logits, torch.arange(420) % 13)
    out, lse = attend(q, k, v, softmax_scale=1.0, return_lse=True)
    exact, exact_lse = attention(q, k, v, scale=1.0)
    assert relative_error(out, exact) < 2**-7
    assert relative_error(lse, exact_lse) < 1e-5


@pytest.mark.parametrize("mean_key", ["keep", "remove"])
def test_lse_merges_ring_shards(attend, monkeypatch, mean_key):
    monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", mean_key)
    shards = with_logits([0] * 128, [0] * 128), with_logits([2] * 128, [1] * 128)
    outs, lses = zip(*(attend(*x, softmax_scale=1.0, return_lse=True) for x in shards), strict=True)
    lse = torch.cat(lses).flatten()
    assert lse.tolist() == pytest.approx([4.8520, 6.8520], abs=1e-4)
    assert lse.softmax(0) @ torch.tensor([*map(value_of, outs)]) == pytest.approx(0.8808, abs=1e-4)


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
