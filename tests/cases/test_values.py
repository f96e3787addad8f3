"""Inputs whose right result is known in closed form."""

import math

import pytest
import torch

import wavepair
from tests.support.reference import attention, normal_inputs, relative_error

BF16_ULP = 2**-7


def with_logits(logits, values, queries=1):
    """Under a scale of 1, every query gives key j the logit logits[j]; V_j = values[j]."""
    q = torch.zeros(1, queries, 1, 128)
    k = torch.zeros(1, len(logits), 1, 128)
    q[..., 0], k[0, :, 0, 0] = 1, torch.tensor(logits, dtype=torch.float32)
    v = torch.tensor(values, dtype=torch.float32)[None, :, None, None].expand_as(k)
    return [x.bfloat16().contiguous() for x in (q, k, v)]


def rows(out):
    """The one value of each row; all its channels must agree."""
    assert (out == out[..., :1]).all()
    return out[0, :, 0, 0].tolist()


@pytest.mark.parametrize(("scale", "expected"), [(1.0, 0.8808), (None, 0.5441)])
def test_the_scale_is_used(target, scale, expected):
    out = target.attend(*with_logits([0, 2], [0, 1]), softmax_scale=scale)
    assert rows(out) == pytest.approx([expected], rel=BF16_ULP)


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"causal": True, "window_size": (3, 0)}, {"causal": True, "window": (3, 0)}),
        ({"window_size": (2, 5)}, {"window": (2, 5)}),
        ({"softcap": 0.5}, {"softcap": 0.5}),
        ({"alibi_slopes": torch.tensor([0.5, 0.1])}, {"slopes": torch.tensor([0.5, 0.1])}),
        ({"softmax_scale": -0.3}, {"scale": -0.3}),
        ({"softmax_scale": 0.0, "causal": True}, {"scale": 0.0, "causal": True}),
    ],
    ids=lambda options: "+".join(options),
)
def test_an_option_is_honoured_or_refused_by_name(target, options, reference):
    q, k, v = normal_inputs(16, 24, heads=2)
    if target.accepts(q, k, v, **options):
        exact, _ = attention(q, k, v, **reference)
        assert relative_error(target.attend(q, k, v, **options), exact) < 4e-3
    else:
        with pytest.raises(wavepair.UnsupportedCallError, match="|".join(options)):
            target.attend(q, k, v, **options)


def test_a_causal_window_ends_at_the_diagonal(target):
    inputs, options = with_logits([0] * 16, range(16), 16), {"causal": True, "window_size": (3, 0)}
    if not target.accepts(*inputs, **options):
        pytest.skip(f"{target.path} has no windows; its refusal is tested above")
    assert rows(target.attend(*inputs, **options))[-1] == 13.5


def test_padding_keys_take_no_weight(target):
    out = target.attend(*with_logits([-20] * 70, [1] * 70), softmax_scale=1.0)
    assert rows(out) == pytest.approx([1], rel=BF16_ULP)


def test_causal_masks_align_bottom_right(target):
    out = target.attend(*with_logits([0] * 5, [1, 2, 3, 4, 5], queries=2), causal=True)
    assert rows(out) == [2.5, 3]


def test_causal_rows_above_the_first_key_are_empty(target):
    out, lse = target.attend(*with_logits([0, 0], [1, 3], queries=4), causal=True, return_lse=True)
    assert rows(out) == [0, 0, 1, 2]
    assert lse.flatten().tolist() == pytest.approx([-math.inf, -math.inf, 0, math.log(2)], abs=1e-6)


@pytest.mark.parametrize("size", [1e2, 1e4, 1e9, 1e30, 3e38])
@pytest.mark.parametrize("shape", ["all negative", "rising", "falling"])
def test_logits_of_any_finite_size(target, size, shape):
    ramp = [size * (-1 if j < 70 else 0 if j < 140 else 1) for j in range(200)]
    logits = {"all negative": [-size] * 200, "rising": ramp, "falling": ramp[::-1]}[shape]
    q, k, v = with_logits(logits, range(200))
    out, lse = target.attend(q, k, v, softmax_scale=1.0, return_lse=True)
    exact, exact_lse = attention(q, k, v, scale=1.0)
    assert relative_error(out, exact) < BF16_ULP
    assert relative_error(lse, exact_lse) < 1e-5


def test_lse_merges_ring_shards(target):
    shards = [with_logits([logit] * 128, [value] * 128) for logit, value in ((0, 0), (2, 1))]
    results = [target.attend(*shard, softmax_scale=1.0, return_lse=True) for shard in shards]
    lses = torch.tensor([lse.item() for _, lse in results])
    assert lses.tolist() == pytest.approx([4.8520, 6.8520], abs=1e-4)
    merged = lses.softmax(0) @ torch.tensor([rows(out)[0] for out, _ in results])
    assert merged.item() == pytest.approx(0.8808, abs=1e-4)


@pytest.mark.parametrize("rounding", ["rtne", "rtna"])
def test_rounding_to_nearest_has_no_bias(target, rounding):
    q, k, v = normal_inputs(128, 256)
    out = target.attend(q, k, v.abs(), rounding=rounding)
    exact, _ = attention(q, k, v.abs())
    assert abs(((out - exact) / exact).mean()) < 1e-4  # truncation would give -3e-3


def test_repeated_runs_are_bit_identical(target):
    inputs = normal_inputs(70, 200, heads=2)
    first = target.attend(*inputs)
    assert all(torch.equal(target.attend(*inputs), first) for _ in range(2))


def test_a_neighbours_values_do_not_change_a_result(target):
    lengths = [30, 70, 20]
    q, k, v = (x[0] for x in normal_inputs(120, 120))
    calm = target.attend_varlen(q, k, v, lengths, lengths, causal=True)
    for x in (q, k, v):
        x[:30], x[100:] = torch.nan, 1e30
    wild = target.attend_varlen(q, k, v, lengths, lengths, causal=True)
    assert torch.equal(wild[30:100], calm[30:100])
