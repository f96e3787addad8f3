"""A server's batches on the Hopper kernel: their lengths and page tables are on the device."""

import math

import pytest
import torch

import wavepair
from tests.support.ragged import packed_attention, paged, starts
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.paths.triton import launch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
        reason="needs an H100 or H200",
    ),
]

HEADS, KV_HEADS = 8, 2
# Page size and precision. In 8 bits, packed keys are quantized and a paged cache is FP8 already.
FORMS = [(0, "native"), (0, "fp8"), (16, "native"), (16, "fp8"), (1, "native"), (1, "fp8")]
INT8 = (0, "int8")
BATCHES = [
    ([300, 1, 0, 211], [300, 4000, 9, 500]),
    ([2, 3, 5, 7], [9000, 1, 2500, 0]),  # the keys get split
    ([128, 128, 128, 128], [128, 129, 127, 1000]),
]


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_PATH", "triton")


def batch(q_lengths, k_lengths, page_size, precision, seed=0):
    """The call's arguments, and the packed q, k and v that they stand for."""
    inputs = normal_inputs(sum(q_lengths), sum(k_lengths), 1, HEADS, KV_HEADS, seed=seed)
    q, k, v = (x[0] for x in inputs)
    arguments = {"q": q, "k": k, "v": v}
    if page_size:
        if precision == "fp8":
            k, v = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in (k, v))
            arguments |= {"k_descale": torch.ones(1), "v_descale": torch.ones(1)}
        *pools, arguments["block_table"] = paged(k, v, k_lengths, page_size, seed)
        dtype = torch.float8_e4m3fn if precision == "fp8" else k.dtype
        arguments["k"], arguments["v"] = (x.to(dtype) for x in pools)
    arguments |= {"cu_seqlens_q": starts(q_lengths), "cu_seqlens_k": starts(k_lengths)}
    arguments = {name: x.cuda() for name, x in arguments.items()}
    arguments |= {"max_seqlen_q": max(q_lengths), "max_seqlen_k": max(k_lengths)}
    arguments |= {"precision": precision, "causal": True, "return_lse": True}
    return arguments, [x.cuda() for x in (q, k, v)]


def attend(**arguments):
    assert wavepair.explain(**arguments).kernel.startswith("hopper")
    return wavepair.flash_attn_varlen_func(**arguments)


def check(result, exact, precision):
    rows = len(exact[0])
    assert relative_error(result[0][:rows], exact[0]) < (3e-3 if precision == "native" else 0.065)
    limit = 1e-4 if precision == "native" else 0.2
    torch.testing.assert_close(result[1][:, :rows].double(), exact[1], rtol=1e-5, atol=limit)


@pytest.mark.parametrize(("page_size", "precision"), [*FORMS, INT8])
def test_a_graph_replays_with_other_lengths_and_pages(page_size, precision):
    held, _ = batch([150] * 4, [9000] * 4, page_size, precision)
    held["max_seqlen_q"] = 300
    attend(**held)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = attend(**held)
    for seed, lengths in enumerate(BATCHES, 1):
        arguments, packed = batch(*lengths, page_size, precision, seed)
        for name, x in arguments.items():
            if isinstance(x, torch.Tensor):
                held[name][tuple(map(slice, x.shape))] = x
        graph.replay()
        check(result, packed_attention(*packed, *lengths, causal=True), precision)


@pytest.mark.parametrize(("page_size", "precision"), FORMS)
def test_no_batch_compiles_anything(page_size, precision, monkeypatch):
    """The first is too short to be split, and so has nothing to combine."""
    monkeypatch.setenv("WAVEPAIR_SELF_CHECK", "off")
    attend(**batch([1], [1], page_size, precision)[0])
    monkeypatch.setattr(launch.Kernel, "compile", lambda *_: pytest.fail("a length compiled"))
    for lengths in BATCHES:
        arguments, packed = batch(*lengths, page_size, precision)
        check(attend(**arguments), packed_attention(*packed, *lengths, causal=True), precision)


@pytest.mark.parametrize("precision", ["native", "fp8"])
def test_splits_combine_whatever_their_logits(precision):
    """Most splits weigh nothing beside the one with the peak."""
    arguments, (q, k, v) = batch([3], [20000], 0, precision)
    k[7000] = 4 * q[0, :: HEADS // KV_HEADS]
    out, lse = attend(**arguments | {"k": k})
    exact, exact_lse = packed_attention(q, k, v, [3], [20000], causal=True)
    assert relative_error(out[0, 0], v[7000, 0]) < (0.04 if precision == "fp8" else 1e-3)
    assert relative_error(out, exact) < (0.08 if precision == "fp8" else 3e-3)
    assert relative_error(lse, exact_lse) < (0.02 if precision == "fp8" else 1e-5)


@pytest.mark.parametrize(("page_size", "precision"), FORMS[:4])
def test_keys_left_of_every_window_may_hold_anything(page_size, precision):
    lengths, left = ([200, 5], [3000, 2100]), 1500
    arguments, packed = batch(*lengths, page_size, precision)
    exact = packed_attention(*packed, *lengths, causal=True, window=(left, 0))
    for sequence, (new, keys) in enumerate(zip(*lengths, strict=True)):
        key = torch.arange(keys - new - left, device="cuda")
        if page_size:
            where = arguments["block_table"][sequence, key // page_size].long(), key % page_size
        else:
            where = arguments["cu_seqlens_k"][sequence] + key
        for name in "kv":
            x = arguments[name].float()
            x[where] = math.nan
            arguments[name] = x.to(arguments[name].dtype)
    check(attend(**arguments, window_size=(left, 0)), exact, precision)


@pytest.mark.parametrize("precision", ["native", "fp8"])
def test_more_sequences_than_a_grid_axis_holds(precision):
    count = 70_000
    q, k, v = (
        torch.randn(count, 2, heads, 128, device="cuda").bfloat16()
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    lengths = starts([2] * count).cuda()
    out, _ = attend(
        q=q.flatten(0, 1), k=k.flatten(0, 1), v=v.flatten(0, 1), cu_seqlens_q=lengths,
        cu_seqlens_k=lengths, max_seqlen_q=2, max_seqlen_k=2, causal=True, return_lse=True,
        precision=precision,
    )  # fmt: skip
    exact = attention(q, k, v, causal=True)[0]
    assert relative_error(out.view_as(q), exact) < (0.065 if precision == "fp8" else 3e-3)
