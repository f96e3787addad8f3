from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import wavepair
from tests.support.ragged import starts
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.api import ops, validation
from wavepair.dispatch import dispatcher


@pytest.fixture
def repeated():
    """Inputs whose call has been made once."""
    inputs = normal_inputs(8, 12)
    wavepair.flash_attn_func(*inputs, causal=True)
    return inputs


@pytest.mark.parametrize("into", [False, True])
def test_a_repeat_skips_validation_and_the_operator_but_not_the_work(served_by, monkeypatch, into):
    def attend(inputs):
        out = torch.empty_like(inputs[0]) if into else None
        return wavepair.flash_attn_func(*inputs, causal=True, window_size=[-1, -1], out=out)

    attend(normal_inputs(8, 12))
    for owner, name in ((ops, "attention"), (ops, "attention_into"), (validation, "check")):
        monkeypatch.setattr(owner, name, None)
    fresh = normal_inputs(8, 12, seed=1)
    with served_by(torch=1):
        assert relative_error(attend(fresh), attention(*fresh, causal=True)[0]) < 4e-3


@pytest.mark.parametrize("watched", [False, True], ids=["eager", "operator"])
def test_autograd_learns_that_a_kernel_wrote_to_out(monkeypatch, served_by, watched):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    inputs, weight = normal_inputs(8, 12), torch.ones((), requires_grad=True)
    out = torch.zeros_like(inputs[0])
    loss = (out * weight).sum()
    with served_by(hip=1), torch.device("cpu") if watched else nullcontext():
        wavepair.flash_attn_func(*inputs, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_length_in_a_tensor_is_read_at_every_call(served_by):
    q, k, v = (x[0] for x in normal_inputs(8, 12))
    longest = torch.tensor(0)
    with served_by():
        wavepair.flash_attn_varlen_func(q, k, v, starts([8]), starts([0]), 8, longest)
    with served_by(torch=1):
        wavepair.flash_attn_varlen_func(q, k, v, starts([8]), starts([12]), 8, longest.fill_(12))


def test_a_kernel_never_reads_a_negated_view_as_it_lies(monkeypatch, served_by):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    q, k, v = normal_inputs(8, 12)
    with served_by(hip=2):
        outs = [wavepair.flash_attn_func(q, k, x) for x in (v, torch._neg_view(-v))]
    assert torch.equal(*outs)


def test_a_repeated_explain_decides_nothing_and_shares_nothing(repeated, monkeypatch):
    wavepair.explain(*repeated, causal=True).declined.clear()
    monkeypatch.setattr(validation, "check", None)
    monkeypatch.setattr(dispatcher, "decide", None)
    assert "hip" in wavepair.explain(*repeated, causal=True).declined


def test_a_repeat_with_one_thing_wrong_is_still_refused(repeated):
    q, k, v = repeated
    with pytest.raises(ValueError, match="causal"):
        wavepair.flash_attn_func(q, k, v, causal=1.0)
    with pytest.raises(TypeError, match="v has dtype"):
        wavepair.flash_attn_func(q, k, v.half(), causal=True)
    with pytest.raises(ValueError, match="k is on meta"):
        wavepair.flash_attn_func(q, k.to("meta"), v, causal=True)
    with pytest.raises(ValueError, match="v has shape"):
        wavepair.flash_attn_func(q, k, v[:, 1:], causal=True)


def test_a_repeat_follows_the_settings(repeated, monkeypatch, served_by):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    with served_by(hip=1):
        wavepair.flash_attn_func(*repeated, causal=True)


def test_a_repeat_still_refuses_a_backward_pass(repeated):
    q, k, v = repeated
    with pytest.raises(RuntimeError, match="no backward pass"):
        wavepair.flash_attn_func(q.requires_grad_(), k, v, causal=True).sum().backward()


def test_modes_and_the_profiler_still_see_the_operator(repeated):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    with Watch():
        wavepair.flash_attn_func(*repeated, causal=True)
    assert seen == [ops.attention]
    with torch.profiler.profile() as profile:
        wavepair.flash_attn_func(*repeated, causal=True)
    assert "wavepair::attention" in {event.name for event in profile.events()}


def test_meta_tensors_never_reach_a_path(served_by):
    q, k, v = (x.to("meta") for x in normal_inputs(8, 12))
    with served_by():
        assert [wavepair.flash_attn_func(q, k, v).shape for _ in range(2)] == [q.shape] * 2
