"""Faults that attention libraries have shipped. Each test runs on every path that accepts it."""

from dataclasses import dataclass
from typing import Any

import pytest
import torch

import wavepair
from tests.support.ragged import starts


@dataclass
class Target:
    """Calls one path on one device. Takes tensors from anywhere, and returns them on the CPU."""

    path: str
    device: str
    served_by: Any

    def attend(self, q, k, v, **options):
        return self._call(wavepair.flash_attn_func, q=q, k=k, v=v, **options)

    def attend_varlen(self, q, k, v, q_lengths, k_lengths, **options):
        options = {
            "cu_seqlens_q": starts(q_lengths),
            "cu_seqlens_k": starts(k_lengths),
            "max_seqlen_q": max(q_lengths),
            "max_seqlen_k": max(k_lengths),
            **options,
        }
        return self._call(wavepair.flash_attn_varlen_func, q=q, k=k, v=v, **options)

    def accepts(self, q, k, v, **options):
        return wavepair.explain(**self._placed(q=q, k=k, v=v, **options)).path == self.path

    def _call(self, function, **arguments):
        arguments = self._placed(**arguments)
        with self.served_by(**{self.path: 1}):
            result = function(**arguments)
        return tuple(x.cpu() for x in result) if isinstance(result, tuple) else result.cpu()

    def _placed(self, **arguments):
        return {
            name: x.to(self.device) if isinstance(x, torch.Tensor) else x
            for name, x in arguments.items()
        }


_ON_CPU = {
    "hip": {"WAVEPAIR_SIMULATE": "gfx942"},
    "triton": {"TRITON_INTERPRET": "1"},
    "torch": {},
}


@pytest.fixture(
    params=[
        *(pytest.param((path, "cpu"), id=path) for path in _ON_CPU),
        *(
            pytest.param((path, "cuda"), id=f"{path}-gpu", marks=pytest.mark.gpu)
            for path in ("hip", "aiter", "triton", "torch")
        ),
    ]
)
def target(request, monkeypatch, served_by):
    path, device = request.param
    if (path, device) == ("triton", "cpu") and torch.cuda.is_available():
        pytest.skip("one process cannot both interpret and compile Triton; the GPU runs this")
    for name, value in {
        "WAVEPAIR_PATH": path,
        **(_ON_CPU[path] if device == "cpu" else {}),
    }.items():
        monkeypatch.setenv(name, value)
    if device == "cuda":
        x = torch.empty(1, 64, 1, 128, dtype=torch.bfloat16, device=device)
        if declined := wavepair.explain(x, x, x).declined:
            pytest.skip(f"{path}: {declined[path]}")
    return Target(path, device, served_by)
