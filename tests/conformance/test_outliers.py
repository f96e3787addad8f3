"""Inputs that ruin a plain quantizer. With no setting, each must give about the usual error."""

import pytest
import torch

from tests.conformance.variants import LSE, QUANTIZES
from tests.support.ragged import packed_attention
from tests.support.reference import attention, relative_error

core, needs = pytest.mark.core, pytest.mark.needs
pytestmark = needs(QUANTIZES)


def rotary(x):
    """RoPE with the usual base. The last two channels turn the slowest."""
    dim = x.shape[-1]
    angles = torch.arange(x.shape[1])[:, None, None] * 1e4 ** (-torch.arange(0, dim, 2) / dim)
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


@core
@needs(LSE)
@pytest.mark.parametrize("embed", [torch.clone, rotary], ids=["as is", "before RoPE"])
def test_a_bias_shared_by_the_keys(target, embed):
    q, k, v = target.inputs(96, 96, heads=2, kv_heads=1)
    k[..., -2:] += torch.tensor([300, -200])
    q, k, v = target.rounded(embed(q), embed(k), v)
    result = target.attend(q, k, v, causal=True, return_lse=True)
    target.check(result, attention(q, k, v, causal=True), slack=1.1)


@needs(LSE)
def test_each_sequence_has_its_own_bias(target):
    q_lengths, k_lengths = [20, 7, 30], [70, 140, 30]
    q, k, v = target.packed_inputs(q_lengths, k_lengths, heads=2)
    k[:70, 0, 3] += 300
    k[70:210, 1, 3] -= 300
    q, k, v = target.rounded(q, k, v)
    result = target.attend_varlen(q, k, v, q_lengths, k_lengths)
    target.check(result, packed_attention(q, k, v, q_lengths, k_lengths, causal=True))


@core
def test_channels_that_are_large_in_k_and_small_in_q(target):
    """Each head has one case."""
    q, k, v = target.inputs(96, 96, heads=4)
    cases = (5, 0.01, 100), (5, 100, 0.01), (5, 0, 100), (slice(64), 1 / 16, 16)
    for head, (channels, q_factor, k_factor) in enumerate(cases):
        q[..., head, channels] *= q_factor
        k[..., head, channels] *= k_factor
    q, k, v = target.rounded(q, k, v)
    target.check(target.attend(q, k, v, causal=True), attention(q, k, v, causal=True))


def test_rows_unlike_the_majority_are_not_made_outliers(target):
    q, k, v = target.inputs(96, 96)
    q[:, 8:, :, ::8] /= 1024
    target.check(target.attend(q, k, v), attention(q, k, v))


def test_a_channel_that_is_large_in_both(target):
    q, k, v = target.inputs(128, 256)
    q[..., 7] *= 8
    k[..., 7] *= 8
    exact = attention(q, k, v)[0]
    unrotated = attention(q.to(torch.float8_e4m3fn), k.to(torch.float8_e4m3fn), v)[0]
    error = relative_error(target.attend(q, k, v).out, exact)
    assert error < 0.8 * relative_error(unrotated, exact)


@pytest.mark.parametrize("loud", ["k", "v"])
def test_a_loud_later_token(target, loud):
    """INT8 has no exponent, so a loud key costs the others in its block their bits."""
    q, k, v = target.inputs(64, 64, heads=2)
    exact = attention(q, k, v, causal=True)[0][:, :-1]
    usual = relative_error(target.attend(q, k, v, causal=True).out[:, :-1], exact)
    factor = 8 if (loud, target.variant.precision) == ("k", "int8") else 1000
    {"k": k, "v": v}[loud][:, -1] *= factor
    assert relative_error(target.attend(q, k, v, causal=True).out[:, :-1], exact) < 2 * usual
