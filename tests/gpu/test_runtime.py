"""Graphs, streams, devices, `torch.compile`, determinism and compile stalls."""

import os
import subprocess
import sys

import pytest
import torch

import wavepair
from tests.gpu.conftest import Attention
from tests.support.reference import attention, normal_inputs, relative_error

pytestmark = pytest.mark.gpu


def test_a_graph_replays_on_new_values(attend, path, served_by):
    q, k, v = normal_inputs(300, 500, batch=2, heads=4, device="cuda")
    attend(q, k, v.fill_(1))
    graph = torch.cuda.CUDAGraph()
    with served_by(**{path: 1}), torch.cuda.graph(graph):
        out = attend(q, k, v)
    for value in (3, 1024):  # the second needs another FP8 scale
        v.fill_(value)
        graph.replay()
        assert relative_error(out, torch.full_like(out, value)) < 0.01


def test_a_call_waits_for_its_own_stream(attend):
    q, k, v = normal_inputs(300, 500, device="cuda")
    attend(q, k, v.fill_(1))
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        out = attend(q, k, v.fill_(3))
    side.synchronize()
    assert relative_error(out, torch.full_like(out, 3)) < 0.01


def test_calls_on_two_streams_share_no_scratch(attend):
    inputs = [normal_inputs(1000, 4000, heads=2, seed=seed, device="cuda") for seed in (0, 1)]
    alone = [attend(*each) for each in inputs]
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for turn in range(20):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(attend(*inputs[turn % 2]))
    torch.cuda.synchronize()
    assert all(torch.equal(out, alone[turn % 2]) for turn, out in enumerate(results))


def test_a_call_never_waits_for_the_gpu(attend):
    inputs = normal_inputs(300, 500, device="cuda")
    attend(*inputs)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    attend(*inputs)
    assert not torch.cuda.current_stream().query()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device(attend):
    q, k, v = normal_inputs(300, 500, device="cuda:1")
    with torch.cuda.device(0):
        assert relative_error(attend(q, k, v), attention(q, k, v)[0]) < attend.tolerance
        assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="k is on cuda:0"):
        attend(q, k.to("cuda:0"), v)


@pytest.mark.parametrize("causal", [False, True])
def test_a_hundred_runs_are_bit_identical(attend, causal):
    q, k, v = normal_inputs(3000, 3100, batch=2, heads=12, kv_heads=4, device="cuda")
    first = attend(q * 3, k, v, causal=causal)
    assert relative_error(first, attention(q * 3, k, v, causal=causal)[0]) < 1.5 * attend.tolerance
    assert all(torch.equal(attend(q * 3, k, v, causal=causal), first) for _ in range(100))


def test_neighbours_in_a_batch_change_nothing(attend):
    q, k, v = normal_inputs(333, 333, batch=3, heads=2, device="cuda")
    calm = attend(q, k, v, causal=True)[1]
    for x in (q, k, v):
        x[0], x[2] = torch.nan, 1e30
    assert torch.equal(attend(q, k, v, causal=True)[1], calm)


@pytest.mark.parametrize("return_lse", [False, True])
def test_torch_compile_matches_eager(path, precision, return_lse, served_by):
    def model(q, k, v):
        result = wavepair.flash_attn_func(
            q.transpose(1, 2), k * 2, v, precision=precision, return_lse=return_lse
        )
        return result if return_lse else (result,)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for length in (200, 333):
        q, k, v = normal_inputs(length, length + 50, batch=2, heads=3, device="cuda")
        q = q.transpose(1, 2).contiguous()
        with served_by(**{path: 2}):
            pairs = list(zip(compiled(q, k, v), model(q, k, v), strict=True))
        assert all(torch.equal(a, b) and a.stride() == b.stride() for a, b in pairs)


def test_no_length_compiles_anything(attend, monkeypatch):
    triton = pytest.importorskip("triton")
    q, k, v = normal_inputs(1000, 1000, heads=2, device="cuda")
    attend(q, k, v, causal=True)
    monkeypatch.setattr(triton, "compile", lambda *_: pytest.fail("a length caused a compile"))
    for length in (1, *range(2, 1000, 5)):
        inputs = q[:, :length], k[:, : 1001 - length], v[:, : 1001 - length]
        exact = attention(*inputs, causal=True)[0]
        assert relative_error(attend(*inputs, causal=True), exact) < 1.5 * attend.tolerance


@pytest.mark.parametrize("precision", ["native", "fp8"])
def test_the_public_launcher_gives_the_same_bits(precision, monkeypatch):
    """It turns integers that equal 1 into constants, so most sizes here do."""
    monkeypatch.setenv("WAVEPAIR_PATH", "triton")
    launch = pytest.importorskip("wavepair.paths.triton.launch")
    attend = Attention(precision, varlen=True)
    inputs = normal_inputs(1, 3000, device="cuda")
    private = attend(*inputs)
    monkeypatch.setattr(launch, "_private_works", False)
    monkeypatch.setattr(launch.Kernel, "_launch", launch.Kernel._launch_first)
    assert torch.equal(attend(*inputs), private)


def test_eight_processes_start_at_once_without_a_writable_cache(tmp_path):
    """Half share one empty cache. The others' lies under a file, which stops even root."""
    (tmp_path / "file").touch()
    program = (
        "import torch, wavepair; x = torch.ones(1, 200, 1, 64, device='cuda').half(); "
        "assert wavepair.flash_attn_func(x, x, x).eq(1).all(); print(wavepair.stats())"
    )
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", program],
            env={
                **os.environ,
                "WAVEPAIR_PATH": "triton",
                "TRITON_CACHE_DIR": str(tmp_path / cache),
            },
            stdout=subprocess.PIPE,
            text=True,
        )
        for cache in ["cache", "file/cache"] * 4
    ]
    assert [each.communicate(timeout=300)[0] for each in processes] == ["{'triton': 1}\n"] * 8
