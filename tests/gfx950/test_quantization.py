"""Scales, the rotation and the mean key."""

import pytest
import torch

from tests.gfx950.inputs import TOTAL_ERROR
from tests.support.reference import attention, normal_inputs, relative_error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rotate", ["on", "off"])
def test_a_power_of_two_changes_no_code(attend, monkeypatch, dtype, rotate):
    monkeypatch.setenv("WAVEPAIR_FP8_ROTATE", rotate)
    q, k, v = (x.float().mul(16).round().div(16).to(dtype) for x in normal_inputs(20, 200))
    factor = 2.0 ** (60 if dtype == torch.bfloat16 else 8)
    out = attend(q, k, v)
    assert relative_error(out, attention(q, k, v)[0]) < TOTAL_ERROR
    assert torch.equal(attend(q * factor, k / factor, v), out)
    assert relative_error(attend(q / factor, k * factor, v * factor) / factor, out) < 1e-6


def test_each_query_and_each_block_has_its_own_scale(attend):
    q, k, v = normal_inputs(256, 256)
    q[:, 1::2] *= 2**-20
    k[:, 128:] *= 2**20  # seen only by later rows, as are these values
    v[:, 128:] *= 2**20
    out, (exact, _) = attend(q, k, v, causal=True), attention(q, k, v, causal=True)
    for rows in (slice(0, 128, 2), slice(129, 256, 2)):
        assert relative_error(out[:, rows], exact[:, rows]) < TOTAL_ERROR


@pytest.mark.parametrize("dim", [128, 192])
def test_the_rotation_spreads_outlier_channels(attend, monkeypatch, dim):
    monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", "keep")
    q, k, v = normal_inputs(128, 256, dim=dim)
    q[..., 7], k[..., 7], v = q[..., 7] + 20, k[..., 7] + 20, v[..., :128]
    exact, _ = attention(q, k, v)
    rotated = relative_error(attend(q, k, v), exact)
    monkeypatch.setenv("WAVEPAIR_FP8_ROTATE", "off")
    assert rotated < 0.5 * relative_error(attend(q, k, v), exact)


@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (192, torch.float16)], ids=str)
@pytest.mark.parametrize("units", [1, 16])
def test_a_large_mean_key_is_removed_and_the_lse_corrected(
    attend, monkeypatch, compute_units, dim, dtype, units
):
    compute_units(units)
    q, k, v = normal_inputs(40, 300 if units == 1 else 1500, dim=dim, dtype=dtype)
    k, v = k + 10 * k[:, :1], v[..., :128]
    exact, exact_lse = attention(q, k, v)
    out, lse = attend(q, k, v, return_lse=True)
    assert relative_error(out, exact) < TOTAL_ERROR
    assert (lse - exact_lse).abs().max() < 0.02
    monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", "keep")
    assert relative_error(attend(q, k, v), exact) > 3 * TOTAL_ERROR
