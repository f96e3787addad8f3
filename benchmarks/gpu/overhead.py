"""Measures a call's host time, and the GPU memory that it takes beside its output.

Run from the repository's root: `python -m benchmarks.gpu.overhead`.
"""

import os
import statistics
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import wavepair

from .speed import machine

CALLS = 200  # too few to fill the launch queue, so the host never waits for the GPU
ROUNDS = 25


def inputs(tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    q, k, v = torch.randn(3, 1, tokens, 12, 128, dtype=torch.bfloat16, device="cuda")
    return q, k, v


def host_microseconds(call: Callable[[], Any]) -> float:
    rounds = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = perf_counter()
        for _ in range(CALLS):
            call()
        rounds.append((perf_counter() - start) / CALLS * 1e6)
    return statistics.median(rounds)


def extra_bytes(call: Callable[[], torch.Tensor]) -> int:
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = call()
    return torch.cuda.max_memory_allocated() - before - out.nbytes


def main() -> None:
    os.environ.setdefault("WAVEPAIR_PATH", "triton")
    print(f"{machine()}\nHost time of one call, median")
    q, k, v = inputs(256)
    starts = torch.tensor([0, 100, 256], dtype=torch.int32, device="cuda")
    attend = partial(wavepair.flash_attn_func, q, k, v)
    calls: dict[str, Callable[[], Any]] = {
        "16-bit": attend,
        "16-bit, causal, LSE": partial(attend, causal=True, return_lse=True),
        "16-bit, out=": partial(attend, out=torch.empty_like(q)),
        "FP8": partial(attend, precision="fp8"),
        "varlen": partial(
            wavepair.flash_attn_varlen_func, q[0], k[0], v[0], starts, starts, 156, 156
        ),
        "PyTorch's SDPA": partial(
            scaled_dot_product_attention, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        ),
    }
    for name, call in calls.items():
        print(f"  {name:22}{host_microseconds(call):6.1f} us")

    print("Peak memory beside the output, 12 heads")
    for tokens in (8192, 32768, 131072):
        attend = partial(wavepair.flash_attn_func, *inputs(tokens))
        native, fp8 = (extra_bytes(partial(attend, precision=p)) / 2**20 for p in ("native", "fp8"))
        print(f"  {tokens:6} tokens: 16-bit {native:.1f} MiB, FP8 {fp8:.1f} MiB")


if __name__ == "__main__":
    main()
