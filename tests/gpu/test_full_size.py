"""Lengths and tensors of real video models, against float64 on a sample of rows."""

import pytest
import torch

import wavepair
from tests.support.reference import attention, relative_error

pytestmark = pytest.mark.gpu


def normal(*shape):
    generator = torch.Generator("cuda").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16)


def sampled_error(out, q, k, v, causal=False, heads=slice(None)):
    """Of 32 rows at each of nine places, the first and last among them."""
    results, exact = [], []
    for end in torch.linspace(32, q.shape[1], 9).long().tolist():
        rows, keys = slice(end - 32, end), slice(end if causal else None)
        inputs = q[:, rows, heads], k[:, keys, heads], v[:, keys, heads]
        results.append(out[:, rows, heads])
        exact.append(attention(*inputs, causal=causal)[0])
    return max(map(relative_error, results, exact))


@pytest.mark.parametrize(
    ("heads", "tokens", "causal"), [(12, 32760, False), (2, 131072, False), (2, 131072, True)]
)
def test_long_sequences(attend, heads, tokens, causal):
    q, k, v = normal(3, 1, tokens, heads, 128)
    out = attend(q, k, v, causal=causal)
    assert out.isfinite().all()
    assert sampled_error(out, q, k, v, causal) < attend.tolerance


def test_long_sums_do_not_stall(attend):
    """With V of one sign the sums only grow, and a narrow accumulator would stop adding."""
    q, (k, v) = normal(1, 256, 2, 128) / 4, normal(2, 1, 131072, 2, 128)
    v = v.abs() + torch.linspace(0, 4, 131072, device="cuda")[:, None, None].bfloat16()
    assert sampled_error(attend(q, k, v), q, k, v) < 0.01


def test_the_lse_of_long_rows(precision):
    q, (k, v) = normal(1, 64, 2, 128), normal(2, 1, 131072, 2, 128)
    _, lse = wavepair.flash_attn_func(q, k, v, precision=precision, return_lse=True)
    assert (lse - attention(q, k, v)[1]).abs().max() < (1e-4 if precision == "native" else 0.03)


def test_views_beyond_32_bits(attend):
    """Q, K and V are slices of one buffer of 2.4e9 elements."""
    fused = torch.empty(2, 4096, 3, 768, 128, device="cuda", dtype=torch.bfloat16)
    q, k, v = fused[:, :, :, -2:].copy_(normal(2, 4096, 3, 2, 128)).unbind(2)
    out = attend(q, k, v)
    assert sampled_error(out, q, k, v) < attend.tolerance
    assert torch.equal(out, attend(q.contiguous(), k.contiguous(), v.contiguous()))


@pytest.mark.parametrize("long", ["q", "k"])
def test_tensors_beyond_32_bits(attend, long):
    """Here the output, or the quantized K and V, pass element 2^31 too."""
    big, small = normal(1, 133_000, 128, 128), normal(1, 64, 128, 128)
    q, k = (big, small) if long == "q" else (small, big)
    assert sampled_error(attend(q, k, k), q, k, k, heads=slice(-1, None)) < attend.tolerance


def test_more_heads_than_a_grid_axis_holds(attend):
    q, k, v = normal(3, 1, 40, 66_000, 128)
    out = attend(q, k, v)
    for heads in (slice(64), slice(-1000, None)):
        assert sampled_error(out, q, k, v, heads=heads) < attend.tolerance


def test_extra_memory_grows_linearly(attend):
    def peak(tokens):
        inputs = normal(3, 1, tokens, 4, 128)
        attend(*inputs)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        attend(*inputs)
        return torch.cuda.max_memory_allocated() - before

    assert peak(65536) <= 4.2 * peak(16384)
