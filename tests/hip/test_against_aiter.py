"""Our shipped binary beside AITER's, both in the simulator with its checks on."""

import pytest
import torch

import aiter_binaries
import wavepair
from tests.support.activations import LAYERS, real_activations
from tests.support.reference import attention, normal_inputs, relative_error

pytestmark = pytest.mark.parametrize("rounding", ["rtne", "rtna", "rtz"])


@pytest.fixture
def both(rounding, served_by):
    def run(q, k, v, scale=None, causal=False):
        with served_by(hip=1):
            ours = wavepair.flash_attn_func(
                q, k, v, softmax_scale=scale, causal=causal, rounding=rounding, return_lse=True
            )
        aiter = aiter_binaries.v3_launch(
            "gfx942", q, k, v, scale=scale, causal=causal, rounding=rounding
        )
        aiter.run()
        return ours, (aiter.out, aiter.lse)

    return run


def assert_as_accurate(both, q, k, v, **options):
    ours, aiter = both(q, k, v, **options)
    exact, exact_lse = attention(q, k, v, **options)
    assert relative_error(ours[0], exact) <= 1.1 * relative_error(aiter[0], exact)
    assert (ours[1] - exact_lse).abs().max() < 1e-4


@pytest.mark.parametrize(("len_q", "len_k"), [(256, 256), (400, 1000)])
def test_error_on_normal_inputs(both, len_q, len_k):
    assert_as_accurate(both, *normal_inputs(len_q, len_k))


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "causal"), [(LAYERS[0], False), (LAYERS[3], True)])
def test_error_on_real_activations(both, layer, causal):
    q, k, v, scale = real_activations(layer, tokens=768).ungrouped()
    assert_as_accurate(both, q, k, v, scale=scale, causal=causal)


def test_nan_and_inf_land_in_the_same_places(both, rounding):
    q, k, v = normal_inputs(64, 200, heads=10)
    q[0, 3, 0, 5] = k[0, 70, 1, 9] = v[0, 100, 2, 7] = torch.nan
    q[0, 5, 3, 1] = k[0, 130, 4, 2] = v[0, 9, 5, 3] = v[0, 9, 6, 3] = torch.inf
    k[0, 0, 7, 2] = v[0, 190, 6, 3] = -torch.inf
    q[0, :, 8:, 0] = 1
    k[0, :, 8, 0] = k[0, :64, 9, 0] = -torch.inf  # every score, and the first block's

    ours, aiter = both(q, k, v)
    assert all(x.any() for x in (aiter[0].isnan(), aiter[0].isinf(), aiter[1].isinf()))
    # Where a whole row is NaN, so is the LSE of AITER's wheel. Its later binaries write -inf there.
    aiter[1][aiter[0].isnan().all(-1).transpose(1, 2) & aiter[1].isneginf()] = torch.nan
    for mine, theirs in zip(ours, aiter, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0.02, atol=0.01, equal_nan=True)
    if rounding != "rtz":
        assert (ours[0][ours[0].isnan()].view(torch.int16) == 0x7FFF).all()


def test_a_tie_rounds_by_the_rule(both, rounding):
    """The mean of two neighbouring bf16 values lies exactly between them."""
    ulp = 2**-7
    q = torch.zeros(1, 1, 1, 128, dtype=torch.bfloat16)
    v = torch.zeros(1, 2, 1, 128, dtype=torch.bfloat16)
    v[0, :, 0, :3] = torch.tensor([[1, 1 + ulp, -1], [1 + ulp, 1 + 2 * ulp, -1 - ulp]])
    expected = {
        "rtne": [1, 1 + 2 * ulp, -1],
        "rtna": [1 + ulp, 1 + 2 * ulp, -1 - ulp],
        "rtz": [1, 1 + ulp, -1],
    }
    for out, _ in both(q, torch.zeros_like(v), v):
        assert out[0, 0, 0, :3].tolist() == expected[rounding]
