"""Decides whether an LLM server's prefill is ours, and runs it if so.

The server's own backend is the fallback. It knows its cache layouts and its models' quirks, so
it keeps every call that would not reach one of our kernels.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import wavepair
from wavepair.core import settings
from wavepair.paths.hip.program import MAX_GATHERED_BYTES
from wavepair.plugins import integration


def left_to_framework(extras: Mapping[str, Any]) -> bool:
    """Whether the framework asks for any of `extras`, which only its own kernel honours.

    Plugins pass every argument that they do not know, so that a new one is never dropped.
    """
    if asked := asked_for(extras):
        integration.leave_to_framework(f"no support for {', '.join(asked)}")
    return bool(asked)


def asked_for(extras: Mapping[str, Any]) -> list[str]:
    return [name for name, value in extras.items() if isinstance(value, Tensor) or value]


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """The result of `flash_attn_varlen_func`, or None if the framework should serve the call."""
    if reason := _why_not_ours(q, k, v, options):
        integration.leave_to_framework(reason)
        return None
    return wavepair.flash_attn_varlen_func(q, k, v, **options)


def split(options: Mapping[str, Any], *known: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options named in `known`, and the others."""
    others = dict(options)
    return {name: others.pop(name) for name in known if name in others}, others


def in_place_of_aiter(kernel: Callable[..., Any], precision: str, *rest: Any, **named: Any) -> Any:
    """Stands where `aiter.flash_attn_varlen_func` stood, and falls back to that `kernel`."""
    leading = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    given = dict(zip(leading[: len(rest)], rest, strict=True)) | named
    shared, extras = split(given, *leading, "softmax_scale", "causal", "return_lse", "out")
    result = None if left_to_framework(extras) else attend(precision=precision, **shared)
    return kernel(*rest, **named) if result is None else result


def starts_of(lengths: Tensor) -> Tensor:
    """`cu_seqlens` for these lengths."""
    return pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def gathered_bytes(q: Tensor, kv_heads: int, sequences: int, keys: int) -> int:
    """The most that FP8 prefill allocates for its copy of a 16-bit paged cache."""
    page = q.new_empty((1, 1, kv_heads, q.shape[-1]))
    starts = q.new_empty(2, dtype=torch.int32)
    packing = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "block_table": starts[None]}
    sizes = {"max_seqlen_q": len(q), "max_seqlen_k": keys}
    choice = wavepair.explain(q, page, page, causal=True, precision="fp8", **packing, **sizes)
    if (choice.path, choice.precision) != ("hip", "fp8"):
        return 0
    longest = 2 * keys * page.numel()
    return min(sequences * longest, max(longest, MAX_GATHERED_BYTES))


def _why_not_ours(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> str | None:
    if forced := settings.forced_path():
        return "WAVEPAIR_PATH=aiter" if forced == "aiter" else None
    try:
        choice = wavepair.explain(q, k, v, **options)
    except (TypeError, ValueError) as error:  # such as a cache in e5m2, which only it can read
        return str(error)
    beats_framework = choice.precision == "fp8" or not integration.has_aiter()
    if choice.path == "hip" or (choice.path == "triton" and beats_framework):
        return None
    reasons = (f"{path}: {why}" for path, why in choice.declined.items() if path != "aiter")
    return "; ".join(reasons) or f"the routing table prefers {choice.path}"
