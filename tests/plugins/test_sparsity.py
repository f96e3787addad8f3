"""Sparse joint attention loses no text token."""

import pytest
import torch

import wavepair
from tests.support import reference
from tests.support.reference import normal_inputs, relative_error
from wavepair.api import guard
from wavepair.plugins import dense, integration, sparsity
from wavepair.plugins.sparsity import Text

TOKENS = 1280
ROUNDING = 1e-5


@pytest.fixture(autouse=True)
def as_asked(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")


def attend(q, k, v, text, **options):
    options = {"causal": False, "dropout_p": 0.0, "density": 0.1} | options
    return dense.offer(integration.OWN_KERNEL, q, k, v, options, text)


def is_text(text):
    place = torch.arange(TOKENS) % (text.shard or TOKENS)
    return (place < text.leading) | (place >= (text.shard or TOKENS) - text.trailing)


@pytest.mark.parametrize(
    "text", [Text(100, 0), Text(0, 77), Text(30, 30), Text(9, 50, TOKENS // 2)]
)
@pytest.mark.parametrize("masked", [False, True])
def test_text_rows_and_text_keys_are_exact(served_by, text, masked):
    """Video keys are all alike, so any density attends to them exactly."""
    q, k, v = normal_inputs(TOKENS, TOKENS, batch=2, heads=2, kv_heads=1, dtype=torch.float32)
    words = is_text(text)
    k[:, ~words] = k[:, ~words][:, :1] / 4
    seen = (~words | (torch.arange(TOKENS) % 3 > 0)).expand(2, -1) if masked else None
    out = torch.empty_like(q)
    with served_by(torch=3, sparse=1):
        assert attend(q, k, v, text, key_mask=seen, out=out) is out
    assert relative_error(out, reference.attention(q, k, v, key_mask=seen)[0]) < ROUNDING


def test_text_is_in_16_bits_once_the_guard_has_demoted_its_layer(monkeypatch, precisions):
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    monkeypatch.setattr(guard, "_demoted", {("", "int8")})
    attend(*normal_inputs(300, 300), Text(20), precision="int8")
    assert precisions() == "---"


def test_without_that_the_text_would_be_estimated():
    q, k, v = normal_inputs(TOKENS, TOKENS, dtype=torch.float32)
    exact = reference.attention(q, k, v)[0][:, :100]
    assert relative_error(attend(q, k, v, Text(100))[:, :100], exact) < ROUNDING
    assert relative_error(wavepair.flash_attn_func(q, k, v, density=0.1)[:, :100], exact) > 0.1


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (Text(20, 20), {}),
        (Text(1, 1, 7), {}),
        (Text(), {"causal": True}),
        (Text(), {"key_mask": torch.ones(1, 40, dtype=torch.bool)}),
    ],
    ids=["all text", "uneven shards", "causal", "masked"],
)
def test_a_call_that_cannot_be_sparse_is_one_dense_call(served_by, text, options):
    with served_by(torch=1):
        attend(*normal_inputs(40, 40), text, **options)


@pytest.mark.parametrize(("ends", "why"), [(20, "may be text"), (2, "computing every score")])
def test_the_log_says_why_a_joint_call_stays_dense(monkeypatch, caplog, served_by, ends, why):
    monkeypatch.delenv("WAVEPAIR_PATH")
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    with served_by(hip=1):
        attend(*normal_inputs(40, 40), Text(ends, ends))
    assert why in caplog.text


def test_a_masked_call_is_sparse_only_if_the_mask_hides_only_text():
    def density(seen, given, shard=0):
        return sparsity.density_under(seen, given, Text(0, 8, shard), 0.25)

    place = torch.arange(40)[None]
    text, video, sharded = place < 35, place < 30, place % 20 < 15
    assert [density(text, text), density(text, place[:, :8] < 3)] == [0.25, 0.25]
    assert [density(video, video), density(video, place[:, :9] < 0), density(text, None)] == [1] * 3
    assert [density(sharded, sharded[:, :20], shard) for shard in (20, 0)] == [0.25, 1]
