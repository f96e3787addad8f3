from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import wavepair
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair import ops


@pytest.fixture
def repeated():
    """Inputs whose call has been made once."""
    inputs = normal_inputs(8, 12)
    wavepair.flash_attn_func(*inputs, causal=True)
    return inputs


def test_a_repeat_skips_the_operator_but_not_the_work(repeated, served_by):
    fresh = normal_inputs(8, 12, seed=1)
    with mock.patch.object(ops, "attention", side_effect=AssertionError), served_by(torch=1):
        out = wavepair.flash_attn_func(*fresh, causal=True)
    assert relative_error(out, attention(*fresh, causal=True)[0]) < 4e-3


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
