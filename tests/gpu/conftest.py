"""Checks that need a real GPU. They use only the public functions, so they serve any GPU."""

import pytest

import wavepair
from tests.support.ragged import starts
from tests.support.reference import normal_inputs


class Attention:
    """One way to call wavepair on [B, S, H, D] tensors, which one of our own kernels serves."""

    def __init__(self, precision, varlen):
        self.precision, self.varlen = precision, varlen
        self.tolerance = {"native": 4e-3, "int8": 0.06, "fp8": 0.08}[precision]
        self._starts = {}

    def __call__(self, q, k, v, **options):
        if not self.varlen:
            return wavepair.flash_attn_func(q, k, v, precision=self.precision, **options)
        packed = (x.flatten(0, 1) for x in (q, k, v))
        lengths = self.starts(q), self.starts(k), q.shape[1], k.shape[1]
        out = wavepair.flash_attn_varlen_func(
            *packed, *lengths, precision=self.precision, **options
        )
        return out.unflatten(0, q.shape[:2])

    def starts(self, x):
        """Kept, since a graph capture cannot copy from the host."""
        if (key := (x.shape[:2], x.device)) not in self._starts:
            self._starts[key] = starts([x.shape[1]] * len(x)).to(x.device)
        return self._starts[key]


@pytest.fixture(params=["hip", "triton"])
def path(request, monkeypatch):
    """Forced, so a call is either served by it or raises."""
    monkeypatch.setenv("WAVEPAIR_PATH", request.param)
    return request.param


@pytest.fixture(params=["native", "int8", "fp8"])
def precision(request, path):
    inputs = normal_inputs(8, 8, device="cuda")
    if declined := wavepair.explain(*inputs, precision=request.param).declined:
        pytest.skip(f"{path}: {declined[path]}")
    return request.param


@pytest.fixture(params=["batched", "varlen"])
def attend(request, precision):
    return Attention(precision, request.param == "varlen")
