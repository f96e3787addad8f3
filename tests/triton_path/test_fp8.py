"""FP8 faults that attention libraries have shipped."""

import math

import pytest
import torch

import wavepair
from tests.cases.test_values import rows, with_logits
from tests.support.ragged import packed_attention, paged
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.core import devices
from wavepair.paths.triton import tiles

CONSTANT_LOGITS = 0.08  # there rounding does not average out
QUANTIZED = 0.065  # of normal inputs: Q, K, V and P each add about 2.7%
FP8 = {"precision": "fp8"}


def own_format(target):
    return tiles.fp8_dtype(devices.chip_of(torch.empty(0, device=target.device).device))


@pytest.mark.slow
@pytest.mark.parametrize(("logit", "last"), [(8, False), (8, True), (14, False), (14, True)])
def test_small_probabilities_survive(target, logit, last):
    keys = 32760 if target.device == "cuda" else 2040
    order = slice(None, None, -1 if last else 1)
    q, k, v = with_logits(([logit] + [0] * (keys - 1))[order], ([0] + [1] * (keys - 1))[order])
    v[..., 64:] = 1
    out = target.attend(q, k, v, softmax_scale=1.0, **FP8)
    share = (keys - 1) / (keys - 1 + math.exp(logit))
    assert rows(out[..., :64]) == pytest.approx([share], rel=CONSTANT_LOGITS)
    assert rows(out[..., 64:]) == pytest.approx([1], rel=0.01)


@pytest.mark.parametrize("deviation", [0.25, 0.5, 1, 2, 4])
def test_large_probabilities_do_not_clip(target, deviation):
    """The inputs are exact in FP8, rotated or not, so all the error is P's: about 3%."""
    q, k, v = (x.to(torch.float8_e4m3fn).bfloat16() for x in normal_inputs(64, 500))
    q[..., 1:], k[..., 1:] = 0, 0
    out = target.attend(q, k, v, softmax_scale=deviation, **FP8)
    assert relative_error(out, attention(q, k, v, scale=deviation)[0]) < 0.04


@pytest.mark.parametrize("zero", ["one channel of v", "q", "spread of k", "k", "v"])
def test_a_zero_scale(target, zero):
    q, k, v = normal_inputs(20, 200)
    v += 1
    if zero == "spread of k":
        k[:] = k[:, :1].clone()
    else:
        {"one channel of v": v[..., 5], "q": q, "k": k, "v": v}[zero].zero_()
    out, exact = target.attend(q, k, v, **FP8), attention(q, k, v)[0]
    assert torch.equal(out == 0, exact == 0)
    assert zero == "v" or relative_error(out, exact) < 0.02


@pytest.mark.parametrize("size", [1e2, 1e4, 1e9, 1e30])
@pytest.mark.parametrize("sign", [1, -1])
def test_logits_of_any_finite_size(target, size, sign):
    logits = [sign * size * (0.5 if j % 3 else 1) for j in range(200)]
    q, k, v = with_logits(logits, [1 if j % 3 else 4 for j in range(200)])
    out, lse = target.attend(q, k, v, softmax_scale=1.0, return_lse=True, **FP8)
    exact, exact_lse = attention(q, k, v, scale=1.0)
    assert relative_error(out, exact) < 0.01
    assert relative_error(lse, exact_lse) < 2**-4  # the keys' own rounding


def test_blocks_of_very_different_sizes(target):
    q, k, v = normal_inputs(64, 384)
    k[:, :128] *= 2**-12
    v[:, 128:256] *= 2**40
    v[:, 256:] *= 2**-40
    assert relative_error(target.attend(q, k, v, **FP8), attention(q, k, v)[0]) < QUANTIZED


def test_the_rotation_tames_an_outlier_channel(target):
    q, k, v = normal_inputs(128, 256)
    q[..., 7] *= 8
    k[..., 7] *= 8
    exact = attention(q, k, v)[0]
    unrotated = attention(q.to(torch.float8_e4m3fn), k.to(torch.float8_e4m3fn), v)[0]
    assert relative_error(target.attend(q, k, v, **FP8), exact) < 0.8 * relative_error(
        unrotated, exact
    )


def test_the_rotation_can_be_turned_off(target, monkeypatch):
    """The inputs are exact in FP8 until rotated, and the LSE feels little of P's rounding."""
    q, k, v = (x.mul(2).round().clamp(-7, 7).div(2) for x in normal_inputs(64, 200))
    exact = attention(q, k, v)[1]
    errors = {}
    for rotate in ("on", "off"):
        monkeypatch.setenv("WAVEPAIR_FP8_ROTATE", rotate)
        errors[rotate] = (target.attend(q, k, v, return_lse=True, **FP8)[1] - exact).abs().mean()
    assert errors["off"] < 0.7 * errors["on"]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_what_is_not_finite_never_becomes_finite(target, bad):
    q, k, v = normal_inputs(20, 200, heads=3)
    q[0, 3, 0, 9], k[0, 150, 1, 9], v[0, 150, 2, 9] = bad, bad, bad
    spoilt = torch.zeros_like(q, dtype=torch.bool)
    spoilt[0, 3, 0], spoilt[0, :, 1], spoilt[0, :, 2, 9] = True, True, True
    assert torch.equal(target.attend(q, k, v, **FP8).isnan(), spoilt)


@pytest.mark.parametrize(("len_q", "len_k"), [(1, 257), (65, 1), (300, 129), (129, 300)])
@pytest.mark.parametrize("causal", [False, True])
def test_tails_and_what_lies_beyond_them(target, len_q, len_k, causal):
    inputs = normal_inputs(len_q, len_k, heads=2, kv_heads=1)
    views = [torch.cat([x, x * 1e30], dim=1).to(target.device)[:, : x.shape[1]] for x in inputs]
    out, lse = target.attend(*views, causal=causal, return_lse=True, **FP8)
    exact, exact_lse = attention(*inputs, causal=causal)
    assert relative_error(out, exact) < QUANTIZED
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=0.15)


@pytest.mark.parametrize(
    ("dim", "dim_v", "dtype"),
    [
        (64, 64, torch.float16),
        (96, 32, torch.bfloat16),
        (128, 128, torch.float16),
        (192, 128, torch.bfloat16),
        (256, 256, torch.bfloat16),
    ],
)
def test_head_dims(target, dim, dim_v, dtype):
    q, k, v = normal_inputs(70, 200, dim=dim, dtype=dtype)
    v = v[..., :dim_v]
    exact = attention(q, k, v)[0]
    assert relative_error(target.attend(q, k, v), exact) < (
        3e-3 if dtype == torch.bfloat16 else 4e-4
    )
    assert relative_error(target.attend(q, k, v, **FP8), exact) < QUANTIZED


def test_a_scale_never_mixes_sequences(target):
    lengths = [30, 140, 0, 20]
    q, k, v = (x[0] for x in normal_inputs(190, 190))
    calm = target.attend_varlen(q, k, v, lengths, lengths, causal=True, **FP8)
    assert (
        relative_error(calm, packed_attention(q, k, v, lengths, lengths, causal=True)[0])
        < QUANTIZED
    )
    for x in (q, k, v):
        x[:30], x[170:] = torch.nan, 1e30
    wild = target.attend_varlen(q, k, v, lengths, lengths, causal=True, **FP8)
    assert torch.equal(wild[30:170], calm[30:170])


@pytest.mark.parametrize("queries", ["16-bit", "quantized", "FP8"])
def test_an_fp8_cache_keeps_its_descales(target, queries):
    q, k, v = (x[0] for x in normal_inputs(300, 300, heads=2, kv_heads=1))
    k, v = (x.to(own_format(target)).float() for x in (k * 4, v * 2))
    options = {"k_descale": torch.tensor(0.25), "v_descale": torch.tensor(0.5), "causal": True}
    exact = attention(q[None], k[None] * 0.25, v[None] * 0.5, causal=True)[0][0]
    if queries == "FP8":
        q, options["q_descale"] = (q * -8).to(own_format(target)), torch.tensor(-0.125)
    options["precision"] = "fp8" if queries == "quantized" else "native"
    *pools, table = paged(k, v, [300], 16)
    k, v, *pools = (x.to(own_format(target)) for x in (k, v, *pools))

    whole = target.attend_varlen(q, k, v, [300], [300], **options)
    new = target.attend_varlen(q[256:], *pools, [44], [300], block_table=table, **options)
    limit = 3e-3 if queries == "16-bit" else 0.045
    assert relative_error(whole, exact) < limit
    assert relative_error(new, exact[256:]) < limit


@pytest.mark.parametrize(
    ("arch", "dtype", "value"),
    [("gfx942", torch.float8_e4m3fnuz, 0.5), ("gfx950", torch.float8_e4m3fn, 1.0)],
)
def test_each_chip_reads_its_own_format_and_refuses_the_other(
    interpreted, monkeypatch, arch, dtype, value
):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
    bits = torch.full((1, 20, 1, 128), 0x38, dtype=torch.uint8)
    descales = {f"{name}_descale": torch.tensor(1.0) for name in "qkv"}
    assert rows(interpreted.attend(*[bits.view(dtype)] * 3, **descales)) == [value] * 20

    (other,) = {torch.float8_e4m3fn, torch.float8_e4m3fnuz} - {dtype}
    with pytest.raises(wavepair.UnsupportedCallError, match=f"FP8 on {arch} is {dtype}"):
        interpreted.attend(*[bits.view(other)] * 3, **descales)

    inputs = normal_inputs(150, 200, heads=5)  # more tiles than dies, and no multiple
    assert relative_error(interpreted.attend(*inputs, **FP8), attention(*inputs)[0]) < QUANTIZED
