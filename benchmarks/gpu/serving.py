"""Times whole public calls on a server's prefill batches, beside FlashAttention-4.

Run from the repository's root: `python -m benchmarks.gpu.serving`.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import wavepair
from wavepair.cli import display, peers, timing
from wavepair.cli.timing import Contender
from wavepair.core import config
from wavepair.dispatch import dispatcher

from .speed import machine

HEADS, KV_HEADS, DIM = 32, 8, 128
PEER_PAGE = 128  # the only size that FlashAttention-4 reads through TMA, and so its fastest


class Batch(NamedTuple):
    """Causal sequences. Without `cached`, each attends to its own new tokens only."""

    new: list[int]
    cached: list[int] | None = None
    page_size: int = 0
    window: int = 0


PACKED_8K = Batch([700, 50, 4000, 130, 1500, 333, 79, 1000, 400])
PACKED_64K = Batch([2048, 16384, 5000, 9000, 3000, 12000, 7104, 4000, 7000])
LARGE = {
    "packed, 8K": PACKED_8K,
    "packed, 64K": PACKED_64K,
    "2K after 16K, pages of 128": Batch([2048], [16384], 128),
    "2K after 16K, pages of 16": Batch([2048], [16384], 16),
    "2K after 16K, pages of 1": Batch([2048], [16384], 1),
    "window of 1K over 16K": Batch([16384], window=1024),
}
SMALL = {
    **{f"1 x {n}": Batch([n]) for n in (64, 256, 512, 1024, 2048)},
    **{f"{8192 // n} x {n}": Batch([n] * (8192 // n)) for n in (16, 64, 256, 512, 1024)},
    **{f"{n} after 8K": Batch([n], [8192]) for n in (16, 128, 512)},
    **{f"{n} after {k}, paged": Batch([n], [k], 16) for n in (2, 128) for k in (512, 8192)},
    "64 x 1 after 2K, paged": Batch([1] * 64, [2048] * 64, 16),
    "64 x 1 after 2K, pages of 1": Batch([1] * 64, [2048] * 64, 1),
}
SCHEDULED = {
    "packed, 8K": PACKED_8K,
    "packed, 8K, longest last": Batch(sorted(PACKED_8K.new)),
    "packed, 64K": PACKED_64K,
    "128 x 64": Batch([64] * 128),
    "32 after 32K": Batch([32], [32768], 16),
    "640 after 16K": Batch([640], [16384], 16),
    "mixed": Batch([300, 40, 900, *[2] * 20, 256], [0, 5000, 0, *[3000] * 20, 60000], 16),
}
IDEAS = {"pack": 1, "longest_first": False, "dynamic": False, "split_kv": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.2, help="for each contender and batch")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--small", action="store_true", help="small batches, in graph replay")
    choice.add_argument("--ideas", action="store_true", help="without each scheduling idea")
    options = parser.parse_args()
    os.environ["WAVEPAIR_PATH"] = "triton"

    batches = SCHEDULED if options.ideas else SMALL if options.small else LARGE
    rows = []
    for name, batch in batches.items():
        contenders = list(without_each_idea(batch) if options.ideas else beside_the_peer(batch))
        if options.small:
            contenders = [Contender(each.name, captured(each.call)) for each in contenders]
        times = timing.interleaved(contenders, options.seconds, torch.cuda.synchronize)
        first = times[contenders[0].name].microseconds
        cells = (f"{us:6.0f} {first / us:.2f}x {spread:3.0%}" for us, spread in times.values())
        rows.append([name, *cells])
    print(f"{machine()}\nmicroseconds, speed over the first column, spread")
    print(display.table(["", *times], rows))


def beside_the_peer(batch: Batch) -> Iterator[Contender]:
    """A paged batch runs in FP8 from an FP8 cache. Any other is quantized within the call."""
    if peers.has_flash_attention_4():
        yield Contender("FlashAttention-4", flash_attention_4(batch))
    yield Contender("bf16", ours(batch))
    yield Contender("FP8", ours(batch, "fp8"))


def without_each_idea(batch: Batch) -> Iterator[Contender]:
    @contextmanager
    def changed(**settings: Any) -> Iterator[None]:
        with mock.patch.dict(config.table("tiles")["hopper"], settings):
            dispatcher.forget()
            with mock.patch.dict(os.environ, WAVEPAIR_SELF_CHECK="off"):
                yield

    call = ours(batch)
    for name, settings in [("all", {}), *((f"no {k}", {k: off}) for k, off in IDEAS.items())]:
        with changed(**settings):
            yield Contender(name, captured(call))


def ours(batch: Batch, precision: str = "native") -> Callable[[], Any]:
    arguments = inputs(batch)
    if precision == "fp8" and batch.page_size:
        for name in "kv":
            arguments[name] = arguments[name].to(torch.float8_e4m3fn)
            arguments[f"{name}_descale"] = torch.ones(1, device="cuda")
    window = (batch.window - 1, 0) if batch.window else (-1, -1)
    return partial(
        wavepair.flash_attn_varlen_func, **arguments, window_size=window, precision=precision
    )


def flash_attention_4(batch: Batch) -> Callable[[], Any]:
    cute = import_module("flash_attn.cute")
    arguments = inputs(batch._replace(page_size=PEER_PAGE * (batch.page_size > 0)))
    window = (batch.window - 1, 0) if batch.window else (None, None)
    if batch.page_size:
        arguments["page_table"] = arguments.pop("block_table")
        arguments["seqused_k"] = arguments.pop("cu_seqlens_k").diff()
    elif len(batch.new) == 1:  # its batched form is the faster
        q, k, v = (arguments[name][None] for name in "qkv")
        return partial(cute.flash_attn_func, q, k, v, causal=True, window_size=window)
    return partial(cute.flash_attn_varlen_func, **arguments, window_size=window)


def inputs(batch: Batch) -> dict[str, Any]:
    """Normal values. Pages lie in a random order."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(*shape, DIM, dtype=torch.bfloat16, device="cuda")

    def starts(lengths: list[int]) -> Tensor:
        return torch.tensor([0, *lengths], device="cuda").cumsum(0).int()

    keys = [a + b for a, b in zip(batch.new, batch.cached or [0] * len(batch.new), strict=True)]
    shape, paging = [sum(keys)], {}
    if batch.page_size:
        shape = [len(keys) * -(-max(keys) // batch.page_size), batch.page_size]
        paging["block_table"] = torch.randperm(shape[0], device="cuda").view(len(keys), -1).int()
    return {
        "q": normal(sum(batch.new), HEADS),
        "k": normal(*shape, KV_HEADS),
        "v": normal(*shape, KV_HEADS),
        "cu_seqlens_q": starts(batch.new),
        "cu_seqlens_k": starts(keys),
        "max_seqlen_q": max(batch.new),
        "max_seqlen_k": max(keys),
        "causal": True,
        **paging,
    }


def captured(call: Callable[[], Any]) -> Callable[[], Any]:
    """The call as a graph, which leaves out the host's time."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return partial(lambda inputs_kept_alive: graph.replay(), call)


if __name__ == "__main__":
    main()
