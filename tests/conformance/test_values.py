"""Scales, causal masks and extreme values, mostly where the result is known in closed form."""

import math

import pytest
import torch

from tests.conformance.target import OCTAVES, rows, same_bits
from tests.conformance.variants import (
    EIGHT_BIT,
    EMPTY_ROWS,
    FP8_KV,
    LSE,
    PAGED,
    QUANTIZES,
)
from tests.support.ragged import packed_attention, paged
from tests.support.reference import attention, relative_error

core, needs = pytest.mark.core, pytest.mark.needs


@pytest.mark.parametrize("scale", [1.0, None])
def test_the_scale_is_used(target, scale):
    expected = 1 / (1 + math.exp(-2 * (scale or target.variant.head_dims[0] ** -0.5)))
    out, _ = target.attend(*target.with_logits([0, 2], [0, 1]), softmax_scale=scale)
    assert rows(out) == pytest.approx([expected], rel=min(target.tolerance.constant, 0.03))


def test_padding_keys_take_no_weight(target):
    out, _ = target.attend(*target.with_logits([-20] * 70, [1] * 70), softmax_scale=1.0)
    assert rows(out) == pytest.approx([1], rel=2**-7)


def test_causal_masks_align_bottom_right(target):
    out, _ = target.attend(*target.with_logits([0] * 5, [1, 2, 3, 4, 5], queries=2), causal=True)
    assert rows(out) == [2.5, 3]


@needs(EMPTY_ROWS, LSE)
def test_causal_rows_above_the_first_key_are_empty(target):
    inputs = target.with_logits([0, 0], [1, 3], queries=4)
    out, lse = target.attend(*inputs, causal=True, return_lse=True)
    assert rows(out) == [0, 0, 1, 2]
    assert lse.flatten().tolist() == pytest.approx([-math.inf, -math.inf, 0, math.log(2)], abs=1e-5)


@needs(LSE)
@pytest.mark.parametrize("exponent", [6, 13, 30, 100, 127])
def test_logits_of_any_finite_size(target, exact_logits, exponent):
    """In one head all are negative, in one they rise, and in one they fall."""
    if target.variant.precision == "int8":
        exponent = min(exponent, 100)  # beyond that its descales overflow, and rows are NaN
    hip_quantizes = target.variant.path == "hip" and target.variant.has(QUANTIZES)
    if hip_quantizes and target.dtypes[1] == torch.float16:
        exponent = min(exponent, 15 + 40)  # fp16 holds 2^15, and a scale above 2^40 is refused
    signs = torch.tensor([[-1, -1, -1], [-1, 0, 1], [1, 0, -1]]).repeat_interleave(130, dim=1)
    # What the keys' format cannot hold goes into their descale, or else into the scale.
    held = min(exponent, math.frexp(torch.finfo(target.dtypes[1]).max)[1] - 1)
    inputs = target.with_logits(signs * 1.5 * 2.0**held, torch.arange(390) % 13)
    factor = 2.0 ** (exponent - held)
    options = {"softmax_scale": factor * OCTAVES, "return_lse": True}
    if target.variant.has(FP8_KV):
        options |= {"softmax_scale": OCTAVES, "k_descale": torch.tensor([factor])}
    out, lse = target.attend(*inputs, **options)
    exact, exact_lse = attention(*inputs, scale=factor * OCTAVES)
    assert relative_error(out, exact) < 2**-7
    # Hopper's FP8 softmax is in fp16, where the row's maximum may round by half a binade.
    in_fp16 = (target.arch, target.variant.precision) == ("sm_90", "fp8")
    rounded = in_fp16 and (lse - exact_lse).abs().max() < 0.35
    assert rounded or relative_error(lse, exact_lse) < max(1e-5, target.logit_rounding)


@core
@needs(LSE)
def test_lse_merges_ring_shards(target):
    shards = [target.with_logits([logit] * 128, [value] * 128) for logit, value in ((0, 0), (2, 1))]
    results = [target.attend(*shard, softmax_scale=1.0, return_lse=True) for shard in shards]
    lses = torch.tensor([lse.item() for _, lse in results])
    assert lses.tolist() == pytest.approx([4.8520, 6.8520], abs=1e-4)
    merged = lses.softmax(0) @ torch.tensor([rows(out)[0] for out, _ in results])
    assert merged.item() == pytest.approx(0.8808, abs=1e-4)


@pytest.mark.parametrize("rounding", ["rtne", "rtna"])
def test_rounding_to_nearest_has_no_bias(target, rounding):
    q, k, v = target.inputs(256, 256)
    v = v.abs().to(torch.float8_e4m3fn).float()  # so that quantizing adds no bias of its own
    out, _ = target.attend(q, k, v, rounding=rounding)
    bias = (out / attention(q, k, v)[0] - 1).mean().abs()
    # Truncating the output gives 3e-3. Hopper's narrow FP8 accumulator gives 7e-4.
    limit = 1e-3 if target.arch == "sm_90" else 5e-4
    assert bias < (limit if target.variant.has(EIGHT_BIT) else 1e-4)


@pytest.mark.parametrize("page_size", [None, pytest.param(16, marks=needs(PAGED))])
def test_a_neighbours_values_change_no_bit(target, page_size):
    lengths = [30, 140, 20]

    def attend(q, k, v):
        k, v, table = paged(k, v, lengths, page_size) if page_size else (k, v, None)
        return target.attend_varlen(q, k, v, lengths, lengths, block_table=table)

    inputs = target.packed_inputs(lengths, lengths)
    calm = attend(*inputs)
    target.check(calm, packed_attention(*inputs, lengths, lengths, causal=True))
    for x, dtype in zip(inputs, target.dtypes, strict=True):
        x[:30], x[170:] = math.nan, min(1e30, torch.finfo(dtype).max)
    assert same_bits([attend(*inputs).out[30:170]], [calm.out[30:170]])


@pytest.mark.parametrize("bad", [math.nan, pytest.param(math.inf, marks=needs(QUANTIZES))])
def test_what_is_not_finite_never_becomes_finite(target, bad):
    q, k, v = target.inputs(20, 200, heads=3)
    q[0, 3, 0, 9], k[0, 150, 1, 9], v[0, 150, 2, 9] = bad, bad, bad
    spoilt = target.new_out(q, 0).bool().cpu()
    spoilt[0, 3, 0], spoilt[0, :, 1], spoilt[0, :, 2, 9] = True, True, True
    assert torch.equal(target.attend(q, k, v).out.isnan(), spoilt)


@pytest.mark.slow
@pytest.mark.parametrize("peak_at", [0, -1], ids=["first", "last"])
def test_small_probabilities_do_not_vanish(target, exact_logits, compute_units, peak_at):
    """One key has a logit of about 8, 11 or 14. V is 1, but 0 at that key after channel 0."""
    compute_units(1)  # a KV split without the peak would hide the fault
    keys, peaks = 32760 if target.device == "cuda" else 640, torch.tensor([12.0, 16, 20])
    logits = torch.zeros(3, keys)
    # An 8-bit P has one scale for a block, so the keys beside the peak may vanish.
    logits[:, slice(128) if peak_at == 0 else slice(-128, None)] = -peaks[:, None]
    logits[:, peak_at] = peaks
    q, k, v = target.with_logits(logits, logits == 0)
    v[..., 0] = 1
    out, _ = target.attend(q, k, v, softmax_scale=OCTAVES)
    assert out[..., 0].flatten().tolist() == pytest.approx([1, 1, 1], rel=0.01)
    shares = attention(q, k, v, scale=OCTAVES)[0][0, 0, :, 1].tolist()
    for head, share in enumerate(shares):
        if share > 0.005 or not target.drops_light_keys:
            assert rows(out[..., 1:], head) == target.approx([share])


def test_large_probabilities_do_not_clip(target, exact_logits, compute_units):
    """Each head has another spread of logits. The format holds the inputs exactly."""
    compute_units(5)
    q, k, v = (x.to(torch.float8_e4m3fn).float() for x in target.inputs(32, 380, heads=5))
    if target.variant.precision == "mxfp4":
        q, k = (x.sign() * x.abs().log2().round().exp2() for x in (q, k))
    q[..., 1:], k[..., 1:] = 0, 0
    q *= torch.tensor([0.25, 1, 2, 4, 8])[:, None]
    q, k, v = target.rounded(q, k, v)
    out, _ = target.attend(q, k, v, softmax_scale=OCTAVES)
    errors = map(relative_error, out.unbind(2), attention(q, k, v, scale=OCTAVES)[0].unbind(2))
    assert max(errors) < min(target.tolerance.out, 0.04)


@core
def test_tensors_of_zeros(target):
    """A scale found by dividing by the largest value would be NaN. Each head has one case."""
    q, k, v = target.inputs(20, 70, heads=5)
    v = (v + 1).to(torch.float8_e4m3fn).float()
    q[:, :, 0], k[:, :, 1], k[:, :, 2] = 0, 0, k[:, :1, 2].clone()
    v[:, :, 3, 5], v[:, :, 4] = 0, 0
    q, k, v = target.rounded(q, k, v)
    out, exact = target.attend(q, k, v).out, attention(q, k, v)[0]
    assert torch.equal(out == 0, exact == 0)
    assert relative_error(out[:, :, :3], exact[:, :, :3]) < 4e-3  # the mean of V
    assert relative_error(out, exact) < target.tolerance.out
