"""The sparse method, in the PyTorch form that the kernels follow."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import wavepair
from tests.support import sparse
from tests.support.ragged import starts
from tests.support.reference import attention, relative_error
from wavepair.core import sparse_method
from wavepair.core.sparse_method import Tiling

SCALE = 128**-0.5


@pytest.fixture(autouse=True)
def _on_the_torch_path(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")


def by_head(inputs):
    return [x[0].transpose(0, 1).float() for x in inputs]


def test_needles_are_found(served_by):
    inputs = sparse.needles(1024, 4096)
    with served_by(torch=1, sparse=1):
        out = wavepair.flash_attn_func(*inputs, density=0.25)
    assert relative_error(out, attention(*inputs)[0]) < 0.1


def needle_error(tiling, seed):
    """At CogVideoX's length and head dim, on every fourth row of each tile."""
    q, k, v = by_head(sparse.needles(17776, 17776, dim=64, seed=seed))
    q_order, k_order, exact = sparse_method.select(q, k, v, 64**-0.5, 0.25, tiling)
    q = sparse_method.ordered(q, q_order[:, ::4])
    selection = sparse_method.Selection(torch.arange(q.shape[1])[None], k_order, exact)
    tiling = tiling._replace(rows=tiling.rows // 4)
    out, _ = sparse_method.attend(q, k, v, 64**-0.5, selection, tiling)
    # The float64 reference would hold gigabytes of scores.
    return relative_error(out, scaled_dot_product_attention(q[None], k[None], v[None])[0])


@pytest.mark.slow
@pytest.mark.parametrize("tiling", [Tiling(512, 64, 2, 32), Tiling(256, 128, 2, 32)], ids=str)
def test_most_needles_are_found_at_head_dim_64_on_the_hip_kernels_tiles(tiling):
    """A needle stands out less in 64 channels, so single seeds lie on either side of 10%."""
    assert max(needle_error(tiling, seed) for seed in range(2)) < 0.12


def test_a_head_that_attends_by_position_does_no_worse_than_in_the_given_order():
    inputs, tiling = sparse.by_position((9, 15, 26)), Tiling()
    q, k, v = by_head(inputs)
    place = torch.arange(q.shape[1])[None]
    exact = sparse_method.choose(sparse_method.expected_errors(q * SCALE, k, v, tiling), 0.25)
    given = sparse_method.Selection(place, place, exact)
    dense = (q @ k.mT * SCALE).softmax(2) @ v
    unordered = relative_error(sparse_method.attend(q, k, v, SCALE, given, tiling)[0], dense)
    out = wavepair.flash_attn_func(*inputs, density=0.25)
    assert relative_error(out[0].transpose(0, 1), dense) < unordered


@pytest.mark.parametrize("lengths", [(1, 1), (3, 63), (257, 64), (300, 65), (700, 1001)], ids=str)
def test_what_means_stand_for_exactly_is_exact(lengths):
    q, k, v = sparse.clustered(*lengths, heads=4, kv_heads=2, dtype=torch.float32)
    out = wavepair.flash_attn_func(q, k, torch.full_like(v, 3), density=0.01)
    torch.testing.assert_close(out, torch.full_like(q, 3))
    for queries, density in (0 * q, 0.01), (q, 0.9999):
        out, lse = wavepair.flash_attn_func(queries, k, v, density=density, return_lse=True)
        exact, exact_lse = attention(queries, k, v)
        assert relative_error(out, exact) < 1e-5 and (lse - exact_lse).abs().max() < 1e-4


@pytest.mark.parametrize("tiling", [Tiling(256, 128), Tiling(384, 64, 2)], ids=str)
def test_the_budget_is_kept_and_goes_to_the_heads_that_need_it(tiling):
    q, k, v = by_head(sparse.clustered(1000, 3001, heads=3))
    q_order, k_order, exact = sparse_method.select(q, k, v, SCALE, 0.25, tiling)
    for order in (*q_order, *k_order):
        assert order.sort().values.tolist() == list(range(len(order)))
    assert exact.sum() == math.ceil(exact.numel() / 4)
    assert exact.sum(2).min() >= sparse_method.floor(0.25, exact.shape[2])
    assert exact[0].sum() > 2 * exact[-1].sum()


def test_ties_go_to_the_first():
    exact = sparse_method.choose(torch.ones(1, 2, 8), 0.5)
    assert exact[0].int().tolist() == [[1, 1, 1, 1, 1, 1, 0, 0], [1, 1, 0, 0, 0, 0, 0, 0]]


def test_a_sequence_has_its_own_budget_and_keeps_its_nan():
    q, k, v = sparse.clustered(300, 700, heads=2)
    alone = wavepair.flash_attn_func(q, k, v, density=0.25)
    others = torch.full_like(q, math.nan), 9 * k, 9 * v
    batch = [torch.cat(both) for both in zip(others, (q, k, v), strict=True)]
    out = wavepair.flash_attn_func(*batch, density=0.25)
    assert out[0].isnan().all() and torch.equal(out[1:], alone)
    lengths = starts([0, 300, 300]), starts([0, 700, 700]), 300, 700
    packed = [x.flatten(0, 1) for x in batch]
    out = wavepair.flash_attn_varlen_func(*packed, *lengths, density=0.25)
    assert torch.equal(out[300:], alone[0])
