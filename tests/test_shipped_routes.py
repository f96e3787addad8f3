"""Where the shipped table sends calls on an MI300X that has AITER."""

import pytest
import torch

import wavepair
from tests.support.amd import aiter_stand_in, on_chip
from wavepair.paths.hip import library


@pytest.fixture(autouse=True)
def mi300x(monkeypatch):
    monkeypatch.setattr(library, "why_not", lambda: None)
    with on_chip("gfx942"):
        yield


def explain(batch, heads, len_q, len_k, **options):
    q, k = (torch.empty(batch, n, heads, 128, dtype=torch.bfloat16) for n in (len_q, len_k))
    return wavepair.explain(q, k, k, **options)


@pytest.mark.parametrize(
    ("shape", "options", "path"),
    [
        ((1, 12, 32760, 32760), {}, "hip"),
        ((1, 12, 32760, 512), {}, "hip"),
        ((1, 24, 4608, 4608), {}, "hip"),
        ((1, 32, 8192, 8192), {"causal": True}, "hip"),
        ((1, 32, 256, 8192), {"causal": True}, "hip"),
        ((8, 32, 256, 8192), {"causal": True}, "aiter"),
        ((1, 16, 8192, 8192), {"causal": True}, "aiter"),
        ((1, 32, 2048, 2048), {}, "aiter"),
        ((1, 32, 8192, 8192), {"window_size": (4096, 0)}, "aiter"),
    ],
    ids=str,
)
def test_our_kernel_serves_where_the_model_has_it_ahead(shape, options, path):
    with aiter_stand_in():
        assert explain(*shape, **options).path == path


def test_without_aiter_nothing_yields():
    assert explain(8, 32, 256, 8192, causal=True).path == "hip"
