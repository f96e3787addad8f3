"""Sparse calls on a GPU's own kernels."""

import math
from collections import Counter

import pytest
import torch

import wavepair
from tests.support import sparse
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.core import sparse_method

pytestmark = pytest.mark.gpu

TOLERANCE = {"native": 6e-3, "int8": 0.06, "fp8": 0.08}


def on_gpu(inputs):
    return [x.cuda() for x in inputs]


@pytest.fixture
def attend(path, precision, served_by):
    inputs = normal_inputs(8, 8, device="cuda")
    if declined := wavepair.explain(*inputs, precision=precision, density=0.5).declined:
        pytest.skip(f"{path}: {declined[path]}")

    def call(*inputs, density=0.25, **options):
        with served_by(**{path: 1, "sparse": 1}):
            return wavepair.flash_attn_func(
                *inputs, precision=precision, density=density, **options
            )

    return call


@pytest.mark.parametrize("path", ["triton"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_main_loop_computes_what_the_lists_say(attend, precision, dtype, monkeypatch):
    from wavepair.paths.triton.sparse import Selector

    seen, select = [], Selector.__call__

    def record(selector, *arguments):
        seen[:] = selector._call, select(selector, *arguments)
        return seen[1]

    monkeypatch.setattr(Selector, "__call__", record)
    for lengths in (1, 1), (129, 127), (64, 128), (700, 2049), (5000, 3072), (300, 16500):
        inputs = on_gpu(sparse.clustered(*lengths, heads=6, kv_heads=2, dtype=dtype))
        inputs = [torch.cat([x.flip(2), x / 2]).transpose(1, 2) for x in inputs]
        out, lse = attend(*inputs, layout="bhsd", return_lse=True)
        call, selected = seen
        for at in range(2):
            selection, tiling = selected.lists.selection(call, at), sparse_method.Tiling(128, 128)
            wide = (x[at].double() for x in inputs)
            exact, exact_lse = sparse_method.attend(*wide, call.scale, selection, tiling)
            assert relative_error(out[at], exact) < TOLERANCE[precision], lengths
            assert (lse[at] - exact_lse).abs().max() < 10 * TOLERANCE[precision], lengths


def test_needles_are_found(attend):
    inputs = on_gpu(sparse.needles(2000, 75600, heads=2, count=54))
    assert relative_error(attend(*inputs), attention(*inputs)[0]) < 0.1


def test_needles_are_found_among_a_million_tokens(attend, precision):
    generator, tokens = torch.Generator("cuda").manual_seed(0), 2**20 + 1
    k, v = torch.randn(2, 1, tokens, 1, 128, generator=generator, device="cuda").bfloat16()
    needles = torch.randint(tokens, (12,), generator=generator, device="cuda")
    matched = needles[torch.arange(tokens, device="cuda") % 12]
    out = attend(3 * k[:, matched], k, v, density=0.02)
    assert (out - v[:, matched]).float().norm(dim=-1).max() < 0.1 * 128**0.5


def test_a_long_call_is_routed_to_a_sparse_kernel(caplog):
    inputs = normal_inputs(32760, 32760, heads=4, device="cuda")
    if (found := wavepair.explain(*inputs, density=0.25)).density == 1:
        assert torch.version.hip or torch.cuda.get_device_capability() != (9, 0), found
        pytest.skip(found.notice)
    before = Counter(wavepair.stats())
    wavepair.flash_attn_func(*inputs, density=0.25)
    assert Counter(wavepair.stats()) - before == {found.path: 1, "sparse": 1}
    assert found.path in ("hip", "triton") and "SELF-CHECK" not in caplog.text


@pytest.mark.parametrize("density", [0.001, 0.3])
def test_equal_scores_and_equal_values_are_exact(attend, precision, density):
    q, k, v = on_gpu(sparse.clustered(1000, 20001, heads=2))
    out = attend(q, k, torch.full_like(v, 3), density=density, return_lse=True)[0]
    assert (out - 3).abs().max() <= 2**-6
    out, lse = attend(0 * q, k, v, density=density, return_lse=True)
    assert relative_error(out, v.double().mean(1, keepdim=True).expand_as(q)) < TOLERANCE[precision]
    assert (lse - math.log(20001)).abs().max() < 0.01


def test_a_sequence_keeps_its_bits_whatever_is_beside_it(attend):
    q, k, v = on_gpu(sparse.clustered(9000, 9000, heads=4))
    alone = attend(q, k, v)
    others = torch.full_like(q, math.nan), 9 * k, 9 * v
    out = attend(*(torch.cat(both) for both in zip(others, (q, k, v), strict=True)))
    assert out[0].isnan().all() and torch.equal(out[1:], alone)


def test_it_needs_no_host_sync_and_replays_with_new_inputs(attend, precision):
    first = on_gpu(sparse.clustered(3000, 4000, heads=2))
    second = normal_inputs(3000, 4000, heads=2, kv_heads=1, device="cuda")
    expected, graph = attend(*second), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(*first)
    for x, new in zip(first, second, strict=True):
        x.copy_(new)
    graph.replay()
    assert torch.equal(out, expected)
    compiled = torch.compile(wavepair.flash_attn_func, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*second, precision=precision, density=0.25), expected)


def test_it_takes_less_memory_than_a_copy_of_its_inputs(attend):
    inputs = normal_inputs(32760, 32760, heads=2, device="cuda")
    out = attend(*inputs)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    attend(*inputs, out=out)
    assert torch.cuda.max_memory_allocated() - before < sum(x.nbytes for x in inputs)
