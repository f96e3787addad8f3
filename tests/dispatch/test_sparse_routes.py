"""A sparse call runs as one only where that is faster than dense."""

import pytest
import torch

import wavepair
from tests.support import amd
from tests.support.reference import normal_inputs
from wavepair.core.plan import FunctionPlan
from wavepair.dispatch import dispatcher


def explained(tokens, heads=40, dim=128, **options):
    q = torch.empty((), dtype=torch.bfloat16).expand(1, tokens, heads, dim)
    return wavepair.explain(q, q, q, density=0.25, **options)


def test_a_cpu_runs_the_reference():
    assert (explained(64).path, explained(64).density) == ("torch", 0.25)


def test_a_gpu_never_does():
    with amd.on_chip("gfx942"):
        found = explained(75600, dim=320)
    assert (found.path, found.density) == ("torch", 1)
    assert "skips no work" in found.notice and "computing every score" in found.notice


@pytest.mark.parametrize(("sparse_cycles", "density"), [(99, 0.25), (100, 1)])
def test_the_modelled_cycles_decide(monkeypatch, sparse_cycles, density):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")

    def ask(name, call):
        cycles = sparse_cycles if call.sparse else 100
        return FunctionPlan("any", None, cycles=cycles) if name == "hip" else "not this one"

    monkeypatch.setattr(dispatcher, "_ask", ask)
    assert explained(4096).density == density


def test_a_short_call_is_the_dense_call_and_says_so(monkeypatch, served_by, caplog):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    tensors = normal_inputs(300, 300)
    with served_by(hip=2):
        outputs = [wavepair.flash_attn_func(*tensors, density=each) for each in (0.25, 1)]
    assert torch.equal(*outputs) and "computing every score" in caplog.text
