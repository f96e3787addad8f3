"""Seeded draws of shapes, strides, lengths and options, against float64."""

import math

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.conformance.variants import EIGHT_BIT, EMPTY_ROWS, LSE, PAGED, SOFTCAP, WINDOW
from tests.support.ragged import packed_attention, paged
from tests.support.reference import attention

pytestmark = [pytest.mark.slow, pytest.mark.needs(LSE, EMPTY_ROWS)]

seeded = settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

# Tile and block edges, and anything between.
lengths = st.sampled_from([1, 47, 48, 64, 65, 128, 193, 256, 384, 385]) | st.integers(1, 450)
head_counts = st.sampled_from([(1, 1), (2, 2), (2, 1), (3, 1), (4, 2)])


def draw_options(target, data):
    """The options, the reference's, and the slack on the tolerance."""
    scales = [None, 0.02] + [0.6] * (not target.variant.has(EIGHT_BIT))
    scale = data.draw(st.sampled_from(scales))
    rounding = data.draw(st.sampled_from(["rtne", "rtna", "rtz"]))
    causal, window, softcap = data.draw(st.booleans()), (-1, -1), 0.0
    if target.device == "cuda" and target.variant.path == "triton":
        causal = True  # every other choice would be one more build
    elif target.variant.has(WINDOW):
        window = data.draw(st.sampled_from([(-1, -1), (40, -1), (17, 70)]))
        softcap = data.draw(st.sampled_from([0.0, 3.0 * target.variant.has(SOFTCAP)]))
    shared = {"causal": causal, "softcap": softcap}
    return (
        {"softmax_scale": scale, "window_size": window, "rounding": rounding, **shared},
        {"scale": scale, "window": window, **shared},
        2.7 if rounding == "rtz" and not target.variant.has(EIGHT_BIT) else 1.3,
    )


def restrided(x, data):
    """The same values with the outer axes in another order in memory, and gaps between rows."""
    order = [*data.draw(st.permutations(range(x.dim() - 1))), x.dim() - 1]
    gap = data.draw(st.sampled_from([0, 16, 128]))
    stored = x.new_full([*x.permute(order).shape[:-1], x.shape[-1] + gap], math.nan)
    return stored[..., : x.shape[-1]].permute(torch.tensor(order).argsort().tolist()).copy_(x)


@seeded
@given(lengths, lengths, st.integers(1, 2), head_counts, st.data())
def test_batches(target, len_q, len_k, batch, heads, data):
    options, reference, slack = draw_options(target, data)
    inputs = target.inputs(len_q, len_k, batch, *heads)
    views = [restrided(x, data) for x in target.stored(*inputs)]
    result = target.attend(*views, return_lse=True, **options)
    target.check(result, attention(*inputs, **reference), slack)


@seeded
@given(
    st.lists(st.tuples(st.just(0) | lengths, st.just(0) | lengths), max_size=2),
    st.tuples(lengths, lengths),
    st.sampled_from([None, 1, 3, 16, 100]),
    head_counts,
    st.data(),
)
def test_packed_and_paged_sequences(target, others, nonempty, page_size, heads, data):
    assume(not page_size or target.variant.has(PAGED))
    options, reference, slack = draw_options(target, data)
    q_lengths, k_lengths = zip(*data.draw(st.permutations([nonempty, *others])), strict=True)
    q, k, v = target.packed_inputs(q_lengths, k_lengths, *heads)
    exact = packed_attention(q, k, v, q_lengths, k_lengths, **reference)
    k, v, table = paged(k, v, k_lengths, page_size) if page_size else (k, v, None)
    views = [restrided(x, data) for x in target.stored(q, k, v)]
    result = target.attend_varlen(*views, q_lengths, k_lengths, block_table=table, **options)
    target.check(result, exact, slack)
