"""Measures the host time of a repeated call that our HIP kernels serve, with the launch stubbed.

    python benchmarks/host_time.py [--against OTHER_CHECKOUT]

It needs no GPU: the tensors are on the CPU, and are described as an AMD GPU's. Each checkout runs
in a process of its own, and they take turns. A figure is the least CPU time of any round.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from time import thread_time
from typing import Any

import torch

CALLS, ROUNDS = 200, 40
CASES = {
    "Dense": ("gfx942", "dense"),
    "Causal, with LSE": ("gfx942", "lse"),
    "Paged, into `out`": ("gfx942", "paged"),
    "Dense FP8, from bf16": ("gfx950", "fp8"),
    "Plugin: diffusers": ("gfx942", "diffusers"),
    "Plugin: an LLM server's paged prefill": ("gfx942", "prefill"),
}
COMPUTE_UNITS = {"gfx942": 304, "gfx950": 256}
WORKER_ENVIRONMENT = {
    "WAVEPAIR_PATH": "",
    "WAVEPAIR_SELF_CHECK": "off",
    "WAVEPAIR_TUNING": "off",
    # Makes malloc reuse freed memory with no system call, as torch's GPU allocator does.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


def first_module(*names: str) -> Any:
    """Modules have moved since the first release."""
    for name in names[:-1]:
        try:
            return import_module(f"wavepair.{name}")
        except ModuleNotFoundError:
            pass
    return import_module(f"wavepair.{names[-1]}")


def use_checkout(checkout: Path) -> None:
    sys.path.insert(0, str(checkout / "backend"))
    runtime = first_module("paths.hip.runtime", "paths.hip.library")
    assert Path(runtime.__file__).is_relative_to(checkout), runtime.__file__
    runtime.why_not, runtime.launch = lambda: None, lambda launch: None
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)


@cache
def repeated_call(kind: str) -> Callable[[], Any]:
    wavepair = import_module("wavepair")
    q, k, v = torch.empty(3, 1, 4096, 8, 128, dtype=torch.bfloat16)
    if kind == "diffusers":
        import_module("wavepair.plugins.diffusers")
        dispatch = import_module("diffusers.models.attention_dispatch")
        backends = dispatch._AttentionBackendRegistry._backends
        return partial(backends[dispatch.AttentionBackendName("wavepair")], q, k, v)
    dense: dict[str, dict[str, Any]] = {
        "dense": {},
        "lse": {"causal": True, "return_lse": True},
        "fp8": {"precision": "fp8"},
    }
    if kind == "fp8":  # a shorter call would run in 16 bits
        q, k, v = torch.empty(3, 1, 16384, 8, 128, dtype=torch.bfloat16)
        assert wavepair.explain(q, k, v, precision="fp8").precision == "fp8"
    if kind in dense:
        return partial(wavepair.flash_attn_func, q, k, v, **dense[kind])

    pool = torch.empty(256, 16, 2, 128, dtype=torch.bfloat16)
    cu_seqlens = torch.arange(0, 4097, 1024, dtype=torch.int32)
    options = {
        "cu_seqlens_q": cu_seqlens,
        "cu_seqlens_k": cu_seqlens,
        "causal": True,
        "max_seqlen_q": 1024,
        "max_seqlen_k": 1024,
        "out": v[0],
        "block_table": torch.arange(256, dtype=torch.int32).view(4, 64),
    }
    if kind == "paged":
        return partial(wavepair.flash_attn_varlen_func, q[0], pool, pool, **options)
    if attend := getattr(import_module("wavepair.plugins.prefill"), "attend", None):
        return partial(attend, q[0], pool, pool, **options)  # before `api.offer`
    integration = import_module("wavepair.plugins.integration")
    return partial(integration.attend, integration.OWN_KERNEL, q[0], pool, pool, options)


def microseconds(arch: str, kind: str) -> float:
    devices, stats = first_module("core.devices", "devices"), import_module("wavepair").stats
    chip = devices.Chip(arch, COMPUTE_UNITS[arch])
    devices.chip_of = lambda device: chip
    call = repeated_call(kind)
    call()
    before, start = stats().get("hip", 0), thread_time()
    for _ in range(CALLS):
        call()
    seconds = thread_time() - start
    assert stats().get("hip") == before + CALLS, f"{kind} did not run on hip: {stats()}"
    return seconds / CALLS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, help="another checkout, with its kernels built")
    against = parser.parse_args().against
    checkouts = [Path(__file__).parents[1], *([against] if against else [])]
    print("| Microseconds | This checkout |" + " The other | Ratio |" * bool(against))
    print("|---|--:|" + "--:|--:|" * bool(against))
    os.environ.update(WORKER_ENVIRONMENT)
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, use_checkout, (each.resolve(),)))
            for each in checkouts
        ]
        for name, case in CASES.items():
            rounds = [
                [worker.submit(microseconds, *case).result() for worker in workers]
                for _ in range(ROUNDS)
            ]
            best = [min(column) for column in zip(*rounds, strict=True)]
            cells = [f"{each:.1f}" for each in best]
            cells += [f"{best[0] / other:.2f}" for other in best[1:]]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
