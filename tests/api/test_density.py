"""`density` is refused where it has no meaning, and never reaches a path that lacks it."""

import math

import pytest
import torch

import wavepair
from tests.support.reference import normal_inputs
from wavepair import paths
from wavepair.api.request import Request
from wavepair.core.call import Feature
from wavepair.dispatch import dispatcher

Q, K, V = normal_inputs(6, 10, heads=2, kv_heads=2, dtype=torch.float32)


@pytest.mark.parametrize("density", [0, -0.25, 1.01, math.nan, None, True, "0.5"], ids=repr)
def test_a_density_outside_its_range_is_refused(density, served_by):
    with served_by(), pytest.raises(ValueError, match=r"density must be a number in \(0, 1\]"):
        wavepair.flash_attn_func(Q, K, V, density=density)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("causal", True), ("window_size", (4, 4)), ("softcap", 9.0), ("dropout_p", 0.1)),
        *(("alibi_slopes", torch.ones(2)), ("sinks", torch.ones(2))),
        ("key_mask", torch.ones(1, 10).bool()),
    ],
)
def test_what_a_sparse_call_cannot_have_is_named(name, value, served_by):
    wavepair.flash_attn_func(Q, K, V, density=1, **{name: value})
    with served_by(), pytest.raises(ValueError, match=f"density below 1 .* not with {name}"):
        wavepair.flash_attn_func(Q, K, V, density=0.5, **{name: value})


def test_a_density_of_one_is_the_dense_call():
    assert Request(Q, K, V, density=1.0).describe() == Request(Q, K, V).describe()
    assert not Request(Q, K, V, density=1.0).describe().features
    dense = wavepair.flash_attn_func(Q, K, V)
    assert torch.equal(wavepair.flash_attn_func(Q, K, V, density=1), dense)


def test_a_forced_sparse_call_is_never_served_dense(monkeypatch, served_by):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    path = paths.load("torch")
    monkeypatch.setattr(path, "features", path.features - {Feature.SPARSE})
    dispatcher.forget()
    with served_by(), pytest.raises(dispatcher.UnsupportedCallError, match="support for density"):
        wavepair.flash_attn_func(Q, K, V, density=0.5)
    dispatcher.forget()
