"""Takes over the attention of vLLM's vision and audio encoders, always in 16 bits."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from wavepair.core import site
from wavepair.plugins import dense, integration, prefill

with integration.version_guard("vllm"):
    from vllm import envs
    from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
    from vllm.utils.gpu_sync_debug import gpu_sync_allowed
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

# Those that ROCm chooses by itself.
_METHODS = "_forward_fa", "_forward_sdpa"


def take_over(multimodal_config: Any) -> None:
    """An encoder is built before its language model, so this changes the class."""
    if multimodal_config.mm_encoder_attn_backend is None:
        _extend_class()


@cache
def _extend_class() -> None:
    with integration.version_guard("vllm"):
        for name in _METHODS:
            method = getattr(MMEncoderAttention, name)
            integration.require_signature(method, "self", "query", "key", "value", "cu_seqlens")
            integration.wrap(MMEncoderAttention, name, _forward)


def _forward(stock: Callable[..., Tensor], layer: Any, query: Tensor, *rest: Any) -> Tensor:
    if torch.compiler.is_compiling():
        dense.leave_to_framework("no support for a compiled multimodal encoder", query)
        return stock(layer, query, *rest)
    extras = {
        "an encoder inside a graph": integration.is_capturing(),
        "batch invariance": envs.VLLM_BATCH_INVARIANT,
    }
    if refusal := prefill.why_untranslatable(extras):
        integration.leave_to_framework(refusal)
        return stock(layer, query, *rest)
    with site.at(layer.layer_name):
        out = _attend(layer, query, *rest)
    return stock(layer, query, *rest) if out is None else out.view(query.shape)


def _attend(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | None = None,
) -> Tensor | None:
    q, k, v = layer.view_qkv_to_4d(query, key, value, *query.shape[:2], key.shape[1])
    on_aiter = layer.attn_backend is AttentionBackendEnum.ROCM_AITER_FA
    baseline = integration.AITER_DEFAULT if on_aiter else integration.OWN_KERNEL
    options: dict[str, Any] = {"softmax_scale": layer.scale}
    if cu_seqlens is not None:
        if max_seqlen is None:  # SDPA, which splits every row of the batch at the same places
            lengths = cu_seqlens.diff().repeat(len(q))
            cu_seqlens, max_seqlen = prefill.starts_of(lengths), lengths.max()
        with gpu_sync_allowed():  # as each of vLLM's own kernels does here
            longest, starts = int(max_seqlen), cu_seqlens.to(q.device, torch.int32)
        options |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
        options |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return integration.attend(baseline, q, k, v, options)
