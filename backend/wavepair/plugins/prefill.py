"""What the plugins of the LLM servers share in translating a prefill to our arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from wavepair import UnsupportedCallError
from wavepair.api import offer
from wavepair.core import settings
from wavepair.core.plan import Refusal
from wavepair.plugins import integration

MOST_GATHERED_BYTES = 1 << 30
# Gathering one key and value moves 8D bytes, and attending to them takes a query 4D FLOPs. At
# 2.6 TB/s and 600 TFLOP/s, the copy takes as long as about this many queries do.
_QUERIES_WORTH_A_GATHER = 512


def why_untranslatable(extras: Mapping[str, Any]) -> str | None:
    """Names whichever of `extras` the framework asks for. Our functions have no such arguments.

    Plugins pass every option that they do not know, so that a new one is never dropped.
    """
    asked = [name for name, value in extras.items() if isinstance(value, Tensor) or value]
    return f"no support for {', '.join(asked)}" if asked else None


def starts_of(lengths: Tensor) -> Tensor:
    """`cu_seqlens` for these lengths."""
    return pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def sinks_of(sinks: Tensor | None) -> Tensor | None:
    """Models keep them in 16 bits. No copy is remembered, since weights may be reloaded."""
    return None if sinks is None else sinks.detach().float()


def within_window(options: Mapping[str, Any], left: int, page_size: int) -> dict[str, Any]:
    """A paged call's lengths and table, without the pages before each sequence's window.

    A hybrid cache has freed those, so they may hold anything, and would reach an 8-bit scale.
    """
    if options["max_seqlen_k"] <= left + 1:
        return {"block_table": options["block_table"]}
    longest = most_in_window(options["max_seqlen_q"], left, page_size)
    table, lengths = options["block_table"], options["cu_seqlens_k"].diff()
    skipped = (lengths - options["cu_seqlens_q"].diff() - left).clamp_(min=0) // page_size
    longest = min(longest, options["max_seqlen_k"])
    pages = skipped[:, None] + torch.arange(-(-longest // page_size), device=table.device)
    return {
        "cu_seqlens_k": starts_of(lengths - skipped * page_size),
        "max_seqlen_k": longest,
        "block_table": table.gather(1, pages.clamp_(max=table.shape[1] - 1)),
    }


def most_in_window(queries: int, left: int, page_size: int) -> int:
    """The keys that `within_window` may leave to so many queries."""
    return queries + left + page_size - 1


def why_not_gather(
    source: str, size: int, group: int, seqlens_q: Sequence[int], seqlens_k: Sequence[int]
) -> str | None:
    """Why `size` bytes should not be copied from a cache that our kernels cannot read in place."""
    if size > MOST_GATHERED_BYTES:
        return f"gathering from {source} would take more than 1 GiB"
    scores = sum(q * k for q, k in zip(seqlens_q, seqlens_k, strict=True))
    pays = scores * group >= _QUERIES_WORTH_A_GATHER * sum(seqlens_k)
    if not (pays or settings.forced_path()):
        return f"too few queries to pay for gathering from {source} (modelled)"
    return None


def placeholder(dtype: torch.dtype, *shape: int) -> Tensor:
    """A tensor to ask about, on this worker's device. It has one element."""
    return torch.empty((), dtype=dtype, device=integration.device()).expand(shape)


def workspace_bytes(
    baseline: offer.Baseline,
    q: Tensor,
    page: Tensor,
    sequences: int,
    keys: int,
    options: dict[str, Any],
) -> int | None:
    """The most that a prefill of `q` over such pages allocates. None if none would be ours.

    The largest batch need not take the most, since it may run in another precision.
    """
    one = placeholder(torch.float32)
    descales = {
        f"{name}_descale": one
        for name, x in zip("qkv", (q, page, page), strict=True)
        if x.itemsize == 1
    }
    sizes = []
    for batch in {min(int(2 ** (n / 4)), sequences) for n in range(4 * sequences.bit_length())}:
        table = {"block_table": placeholder(torch.int32, batch, -(-keys // page.shape[1]))}
        sizes.append(_planned(baseline, q, page, page, batch, keys, options | descales | table))
    return max((size for size in sizes if size is not None), default=None)


def mla_workspace_bytes(
    dtype: torch.dtype, heads: int, dims: tuple[int, int], queries: int, keys: int, precision: str
) -> int:
    """Likewise, for so many keys that the framework has expanded from a latent cache."""
    q, k, v = (
        placeholder(dtype, tokens, heads, dim)
        for tokens, dim in ((queries, dims[0]), (keys, dims[0]), (keys, dims[1]))
    )
    return _planned(integration.OWN_KERNEL, q, k, v, 1, keys, {"precision": precision}) or 0


def _planned(
    baseline: offer.Baseline,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: int,
    keys: int,
    options: dict[str, Any],
) -> int | None:
    starts = placeholder(torch.int32, batch + 1)
    lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    bounds = {"max_seqlen_q": min(len(q), keys), "max_seqlen_k": keys}
    try:
        plan = offer.plan(baseline, q, k, v, **lengths, **bounds, **options)
    except UnsupportedCallError:  # strict mode raises when such a call really comes
        return None
    return None if isinstance(plan, Refusal) else plan.workspace_bytes
