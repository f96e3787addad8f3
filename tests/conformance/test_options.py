"""The options that only some variants have. Each is honoured, or refused by name."""

import math
from contextlib import nullcontext

import pytest
import torch

import wavepair
from tests.conformance.target import rows
from tests.conformance.variants import (
    ALIBI,
    ANY_SCALE,
    EMPTY_ROWS,
    KEY_MASK,
    LSE,
    PAGED,
    SEQUSED_K,
    SINKS,
    SOFTCAP,
    WINDOW,
)
from tests.support.ragged import packed_attention, paged, starts
from tests.support.reference import attention

needs = pytest.mark.needs
PER_HEAD = torch.tensor([0.5, 0.1])
MASK = torch.arange(200)[None] % 3 > 0


def refused_unless(honoured, name):
    return nullcontext() if honoured else pytest.raises(wavepair.UnsupportedCallError, match=name)


@pytest.mark.parametrize(
    ("feature", "value", "in_reference"),
    [
        pytest.param(WINDOW, (2, 5), "window", id="window"),
        pytest.param(SOFTCAP, 0.5, "softcap", id="softcap"),
        pytest.param(SOFTCAP, 1e8, "softcap", id="a soft cap that caps nothing"),
        pytest.param(ALIBI, PER_HEAD, "slopes", id="alibi"),
        pytest.param(ANY_SCALE, -0.1, "scale", id="negative scale"),
        pytest.param(ANY_SCALE, 0.0, "scale", id="zero scale"),
        pytest.param(SINKS, 10 * PER_HEAD, "sinks", id="sinks"),
        pytest.param(KEY_MASK, MASK, "key_mask", id="key_mask"),
    ],
)
def test_an_option_is_honoured_or_refused_by_name(target, feature, value, in_reference):
    inputs = target.inputs(140, 200, heads=2)
    beyond_aiter = target.variant.path == "aiter" and feature == SOFTCAP and value > 1024
    with refused_unless(target.variant.has(feature) and not beyond_aiter, feature):
        result = target.attend(*inputs, **{feature: value})
        target.check(result, attention(*inputs, **{in_reference: value}))


@needs(WINDOW)
def test_each_side_of_a_window_counts_in_calls_that_are_otherwise_equal(target):
    inputs = target.with_logits([0] * 16, range(16), queries=16)
    for left, right, mean in ((3, 1, 7), (3, 5, 9), (1, 5, 10)):
        out, _ = target.attend(*inputs, window_size=(left, right))
        assert rows(out)[8] == pytest.approx(mean, rel=0.01)


@needs(WINDOW)
def test_a_causal_window_ends_at_the_diagonal(target):
    inputs = target.with_logits([0] * 16, range(16), queries=16)
    out, _ = target.attend(*inputs, causal=True, window_size=(3, 2))
    assert rows(out)[-1] == pytest.approx(13.5, rel=0.01)


@needs(WINDOW, LSE)
@pytest.mark.parametrize(
    "window",
    [*(pytest.param(x, marks=needs(EMPTY_ROWS)) for x in [(70, 0), (0, 70), (-1, 5)]), (100, -1)],
)
def test_a_window_over_many_blocks(target, compute_units, window):
    """Waves start and end at different blocks. With no left side the first rows see no key."""
    compute_units(1)
    inputs = target.inputs(420, 400)
    result = target.attend(*inputs, window_size=window, return_lse=True)
    target.check(result, attention(*inputs, window=window))


@pytest.mark.core
@needs(WINDOW, SINKS, KEY_MASK, LSE)
def test_a_window_counts_the_keys_that_a_mask_hides(target):
    q, k, v = target.inputs(70, 330, heads=2, kv_heads=1)
    shared = {"key_mask": torch.arange(330)[None] % 7 < 4, "sinks": 10 * PER_HEAD}
    if target.variant.has(SOFTCAP):
        shared["softcap"] = 3.0
    exact = attention(q, k, v, window=(90, 7), **shared)
    k[~shared["key_mask"]] = math.nan
    target.check(target.attend(q, k, v, window_size=(90, 7), return_lse=True, **shared), exact)


@needs(SINKS, LSE)
@pytest.mark.parametrize("page_size", [None, pytest.param(16, marks=needs(PAGED))])
def test_sinks_enter_each_row_once(target, compute_units, page_size):
    """Also a row whose keys are split, and one with no keys, whose LSE is its sink."""
    compute_units(32)
    q_lengths, k_lengths = [9, 3, 4], [1500, 0, 2]
    q, k, v = target.packed_inputs(q_lengths, k_lengths, heads=4, kv_heads=2)
    sinks = torch.tensor([8, -math.inf, 12, -2])
    exact = packed_attention(q, k, v, q_lengths, k_lengths, causal=True, sinks=sinks)
    k, v, table = paged(k, v, k_lengths, page_size) if page_size else (k, v, None)
    result = target.attend_varlen(q, k, v, q_lengths, k_lengths, block_table=table, sinks=sinks)
    target.check(result, exact)


@needs(KEY_MASK, LSE)
def test_hidden_keys_may_hold_anything(target):
    """The sequences hide scattered keys, their first blocks, and every key."""
    q, k, v = target.inputs(20, 300, batch=3, heads=2, kv_heads=1)
    key = torch.arange(300)
    key_mask = torch.stack([key % 7 < 4, key >= 270, key < 0])
    exact = attention(q, k, v, causal=True, key_mask=key_mask)
    k[~key_mask], v[~key_mask] = math.nan, math.nan
    target.check(target.attend(q, k, v, causal=True, key_mask=key_mask, return_lse=True), exact)


@pytest.mark.parametrize("page_size", [None, pytest.param(16, marks=needs(PAGED))])
def test_seqused_k_hides_the_rest_of_a_sequence(target, page_size):
    """The causal diagonal ends at the last key used."""
    q_lengths, room, used = [9, 3, 70], [200, 30, 140], [131, 0, 140]
    q, k, v = target.packed_inputs(q_lengths, room, heads=2, kv_heads=1)
    seen = torch.cat([torch.arange(n) < kept for n, kept in zip(room, used, strict=True)])
    exact = packed_attention(q, k[seen], v[seen], q_lengths, used, causal=True)
    k[~seen], v[~seen] = math.nan, math.nan
    options = {"seqused_k": torch.tensor(used).int()}
    if page_size:
        k, v, options["block_table"] = paged(k, v, room, page_size)
        options["cu_seqlens_k"] = starts([0] * 3)  # it is not read
    paged_on_aiter = target.variant.path == "aiter" and page_size
    with refused_unless(target.variant.has(SEQUSED_K) or paged_on_aiter, SEQUSED_K):
        target.check(target.attend_varlen(q, k, v, q_lengths, room, **options), exact)
