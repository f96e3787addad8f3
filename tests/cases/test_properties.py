"""Seeded draws of shapes, strides, lengths and options, against float64."""

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.support.ragged import packed_attention, paged
from tests.support.reference import attention, normal_inputs, relative_error

pytestmark = pytest.mark.slow

seeded = settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

# Tile and block edges, and anything between.
lengths = st.sampled_from([1, 47, 48, 64, 65, 128, 193, 384, 385]) | st.integers(1, 450)
head_counts = st.sampled_from([(1, 1), (2, 2), (2, 1), (3, 1), (4, 2)])
formats = st.just((torch.bfloat16, 128)) | st.tuples(
    st.sampled_from([torch.bfloat16, torch.float16]), st.sampled_from([64, 128, 256])
)
options = st.fixed_dictionaries(
    {
        "causal": st.booleans(),
        "softmax_scale": st.sampled_from([None, 0.02, 0.6]),
        "rounding": st.sampled_from(["rtne", "rtna", "rtz"]),
        "window_size": st.sampled_from([(-1, -1)] * 3 + [(40, -1), (17, 70)]),
        "softcap": st.sampled_from([0.0] * 3 + [3.0]),
    }
)


def reference_options(drawn):
    return {
        "scale": drawn["softmax_scale"],
        "causal": drawn["causal"],
        "window": drawn["window_size"],
        "softcap": drawn["softcap"],
    }


def restrided(x, data, device):
    """The same values with the outer axes in another order in memory, and gaps between rows."""
    order = [*data.draw(st.permutations(range(x.dim() - 1))), x.dim() - 1]
    gap = data.draw(st.sampled_from([0, 8, 128]))
    stored = torch.nn.functional.pad(x.to(device).permute(order), (0, gap), value=torch.nan)
    return stored.contiguous()[..., : x.shape[-1]].permute(torch.tensor(order).argsort().tolist())


def assert_close(result, exact, drawn):
    assert relative_error(result[0], exact[0]) < (8e-3 if drawn["rounding"] == "rtz" else 4e-3)
    torch.testing.assert_close(result[1].double(), exact[1], rtol=1e-4, atol=1e-3)


@seeded
@given(lengths, lengths, st.integers(1, 2), head_counts, formats, options, st.data())
def test_batches(target, len_q, len_k, batch, heads, number_format, drawn, data):
    dtype, dim = number_format
    inputs = normal_inputs(len_q, len_k, batch, *heads, dim=dim, dtype=dtype)
    assume(target.accepts(*inputs, **drawn))
    views = [restrided(x, data, target.device) for x in inputs]
    result = target.attend(*views, return_lse=True, **drawn)
    assert_close(result, attention(*inputs, **reference_options(drawn)), drawn)


@seeded
@given(
    st.lists(st.tuples(st.just(0) | lengths, st.just(0) | lengths), max_size=3),
    st.tuples(lengths, lengths),
    st.sampled_from([None, 1, 3, 16, 100]),
    head_counts,
    options,
    st.data(),
)
def test_packed_and_paged_sequences(target, others, nonempty, page_size, heads, drawn, data):
    q_lengths, k_lengths = zip(*data.draw(st.permutations([nonempty, *others])), strict=True)
    batched = normal_inputs(sum(q_lengths), sum(k_lengths), 1, *heads)
    assume(target.accepts(*batched, **drawn))
    q, k, v = (x[0] for x in batched)
    exact = packed_attention(q, k, v, q_lengths, k_lengths, **reference_options(drawn))
    k, v, table = paged(k, v, k_lengths, page_size) if page_size else (k, v, None)
    views = [restrided(x, data, target.device) for x in (q, k, v)]
    result = target.attend_varlen(
        *views, q_lengths, k_lengths, block_table=table, return_lse=True, **drawn
    )
    assert_close(result, exact, drawn)
