"""Scalars and values at the edge of their range."""

import math

import pytest
import torch

import wavepair
from tests.support.reference import attention, normal_inputs, relative_error


@pytest.mark.parametrize("keys", [1, 3, 15, 16, 40])
@pytest.mark.parametrize("causal", [False, True])
def test_a_nan_query_gives_a_nan_row_and_no_other(keys, causal, served_by):
    q, k, v = normal_inputs(keys, keys)
    q[0, 0, 0, 0] = math.nan
    with served_by(torch=1):
        out = wavepair.flash_attn_func(q, k, v, causal=causal)
    assert out[0, 0].isnan().all() and out[0, 1:].isfinite().all()


@pytest.mark.parametrize("scale", [1e-50, 1e-39, 0.0, -1e-50])
def test_a_scale_that_fp32_loses_leaves_the_kernels_and_is_right(scale, served_by, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    inputs = normal_inputs(20, 20)
    with served_by(torch=1):
        out = wavepair.flash_attn_func(*inputs, softmax_scale=scale, causal=True)
    assert relative_error(out, attention(*inputs, scale=scale, causal=True)[0]) < 4e-3


@pytest.mark.parametrize("path", ["torch", "hip"])
def test_the_largest_softcap_is_no_cap(path, served_by, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    monkeypatch.setenv("WAVEPAIR_PATH", path)
    inputs = normal_inputs(20, 20)
    with served_by(**{path: 2}):
        capped = wavepair.flash_attn_func(*inputs, softcap=torch.finfo(torch.float32).max)
        assert torch.equal(capped, wavepair.flash_attn_func(*inputs))
