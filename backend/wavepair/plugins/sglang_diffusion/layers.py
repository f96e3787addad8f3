"""What SGLang's attention layers keep from their backend: masks, and where the text lies.

They give a masked call to PyTorch, after any exchange between ranks. We take it from there.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from wavepair.plugins import dense, integration, masks

_ARGUMENTS = (
    *("self", "q", "k", "v", "attn_mask", "num_replicated_prefix", "num_replicated_suffix"),
    *("num_replicated_kv_prefix", "skip_sequence_parallel_override", "attn_mask_meta"),
    "qkv_pre_all_to_all",
)
_module: Any = None  # SGLang's, which imports its backends and so cannot be imported with ours


class Layout(NamedTuple):
    """Of the tokens in a layer's call, as its backend gets them."""

    replicated: tuple[int, int] = (0, 0)  # on every rank, at each end
    local_tokens: int = 0
    padding: tuple[int, int] = (0, 0)  # the span that evens out the ranks' shards


@cache
def take_over() -> None:
    global _module
    from sglang.multimodal_gen.runtime.layers.attention import layer as _module

    integration.require(_module, "get_ring_parallel_world_size", "get_current_replay_token")
    integration.require(_module.USPAttention, "_forward_with_kv_gather")
    for kind, count in ((_module.LocalAttention, 5), (_module.USPAttention, len(_ARGUMENTS))):
        integration.require_signature(kind.forward, *_ARGUMENTS[:count])
        # A breakable graph replays only what lies inside its break.
        kind.forward = kind.forward.__wrapped__
        integration.wrap(kind, "forward", _forward)
        kind.forward = _module._make_breakable_attention_forward(kind.forward)


def masked_sdpa(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, options: dict[str, Any]) -> Tensor:
    grouped, mask = q.shape[2] != k.shape[2], seen[:, None, None]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scale = options["softmax_scale"]
    out = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped)
    return out.transpose(1, 2)


def _forward(forward: Callable[..., Any], layer: Any, *rest: Any, **named: Any) -> Any:
    impl = layer.attn_impl
    if not hasattr(impl, "stock_backend"):
        return forward(layer, *rest, **named)
    given = dict(zip(_ARGUMENTS[1:], rest, strict=False)) | named
    impl.reached, impl.layout = False, _layout(given)
    mask = given.get("attn_mask")
    is_off = not torch.compiler.is_compiling() and integration.is_switched_off()
    try:
        if is_off or (mask is None and given.get("attn_mask_meta") is None):
            result = forward(layer, *rest, **named)
        else:
            result = _masked(partial(forward, layer, *rest, **named), layer, mask)
    finally:
        impl.layout = Layout()
    if not impl.reached:
        dense.leave_to_framework("SGLang gives a masked call to PyTorch", given["q"])
    return result


def _layout(given: dict[str, Any]) -> Layout:
    prefix = given.get("num_replicated_prefix") or given.get("num_replicated_kv_prefix") or 0
    tokens, meta, padding = given["q"].shape[1], given.get("attn_mask_meta"), (0, 0)
    if given.get("qkv_pre_all_to_all"):
        tokens //= _module.get_ulysses_parallel_world_size()
    if given.get("attn_mask") is None and isinstance(meta, dict):
        padding = meta.get("pad_start", 0), meta.get("pad_end", 0)
    return Layout((prefix, given.get("num_replicated_suffix") or 0), tokens, padding)


def _masked(forward: Callable[[], Any], layer: Any, mask: Tensor | None) -> Any:
    mode = getattr(layer, "sp_attention_mode", None)
    in_ring = mode == "ulysses" and not layer.causal and _module.get_ring_parallel_world_size() > 1
    if in_ring:  # SGLang's ring refuses a mask, and its exchange that gathers K and V does not
        layer.sp_attention_mode = "kv_gather"
    try:
        with dense.intercept(partial(_sdpa, layer.attn_impl, mask)):
            return forward()
    finally:
        if in_ring:
            layer.sp_attention_mode = mode


def _sdpa(impl: Any, given: Tensor | None, *arguments: Any) -> Tensor:
    q, k, v, mask, dropout_p, causal, scale, grouped = arguments
    # A graph's replay refills a mask unseen, so nothing learnt of its values would last.
    is_replay = not torch.compiler.is_compiling() and _module.get_current_replay_token() is not None
    seen = None
    if mask is not None and not (dropout_p or causal):
        impl.reached = True
        if (seen := _padding(given, mask, q.shape[0], is_replay)) is None:
            dense.leave_to_framework(masks.REFUSAL, q)
    if seen is None:
        return scaled_dot_product_attention(
            q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=grouped
        )
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = impl.batched(q, k, v, seen.keys, None if is_replay else given, (0.0, False, scale, False))
    return seen.applied_to(out).transpose(1, 2)


def _padding(given: Tensor | None, mask: Tensor, batch: int, is_replay: bool) -> masks.Seen | None:
    """SGLang has made `mask` for this call alone, from the one that the layer was `given`."""
    if (given is None or not given.is_floating_point()) and mask.shape[1:3] == (1, 1):
        return masks.padding(mask == 0 if mask.is_floating_point() else mask, batch)
    if given is None or is_replay:
        return None
    if given.is_floating_point() or given.shape[-1] != mask.shape[-1]:
        return masks.padding(mask, batch, source=given)
    return masks.padding(given[(slice(None), *[None] * (4 - given.dim()))], batch)
