"""Takes over vLLM's prefill for multi-head latent attention (MLA), whichever backend it chose."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from wavepair.core import site
from wavepair.plugins import integration, precision_policy, prefill
from wavepair.plugins.vllm import MLA_PREFILL, chosen_name

with integration.version_guard("vllm"):
    from vllm import envs
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.attention.mla_attention import (
        MLAAttention,
        MLACommonMetadataBuilder,
    )
    from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend


def take_over(backend: Any) -> None:
    _extend_prefill_backends()
    integration.wrap(backend.get_impl_cls(), "__init__", partial(_construct_layer, backend))


@cache
def _extend_prefill_backends() -> None:
    new_tokens = MLAPrefillBackend.run_prefill_new_tokens
    chunk = MLAPrefillBackend.run_prefill_context_chunk
    integration.require_signature(new_tokens, "self", "q", "k", "v", "return_softmax_lse", "out")
    integration.require_signature(chunk, "self", "chunk", "q", "k", "v", "out")
    integration.wrap(MLAPrefillBackend, "__init__", _construct_prefill)
    integration.wrap(MLAAttention, "forward_impl", _name_layer)


def _name_layer(forward: Callable[..., Any], layer: Any, *rest: Any, **named: Any) -> Any:
    """A prefill backend serves many layers, and is not told which."""
    with site.at(layer.layer_name):
        return forward(layer, *rest, **named)


def _construct_layer(
    backend: Any, init: Callable[..., None], impl: Any, *rest: Any, **named: Any
) -> None:
    """Reports the kernels that vLLM runs without asking its prefill backend."""
    init(impl, *rest, **named)
    config = get_current_vllm_config()
    name = chosen_name(config, MLA_PREFILL)
    if name is None or type(impl) is not backend.get_impl_cls():
        return
    integration.announce("vllm", name, backend.get_name())
    if backend.is_sparse():
        integration.report_refusal("no support for sparse MLA, whose calls are not counted")
    else:
        with integration.version_guard("vllm"):
            stock = impl.reserve_workspace
        impl.reserve_workspace = partial(_show_workspace, stock, impl, name, config)
    if kernel := getattr(impl, "_mla_fp8_prefill_attn", None):
        reason = "with an FP8 cache, vLLM runs its own FP8 kernel on prompts with no cached prefix"
        impl._mla_fp8_prefill_attn = partial(_count, reason, kernel)


def _show_workspace(reserve: Callable[[], None], impl: Any, name: str, config: Any) -> None:
    """vLLM calls this in its memory profile, while it holds room for a chunk's expanded keys."""
    reserve()
    with integration.version_guard("vllm"):
        queries = config.scheduler_config.max_num_batched_tokens
        keys = max(
            queries, MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(config)
        )
        shape = config.model_config.dtype, impl.num_heads, (impl.qk_head_dim, impl.v_head_dim)
    size = prefill.mla_workspace_bytes(*shape, queries, keys, integration.PRECISION_OF[name])
    torch.empty(size, dtype=torch.uint8, device=integration.device())


def _count(reason: str, kernel: Callable[..., Any], *rest: Any, **named: Any) -> Any:
    integration.leave_to_framework(reason)
    return kernel(*rest, **named)


def _construct_prefill(init: Callable[..., None], backend: Any, *rest: Any, **named: Any) -> None:
    init(backend, *rest, **named)
    if name := chosen_name(backend.vllm_config, MLA_PREFILL):
        ours = Prefill(name, backend)
        backend.run_prefill_new_tokens = ours.new_tokens
        backend.run_prefill_context_chunk = ours.context_chunk


class Prefill:
    """Keys and values come expanded, at head dims 192 and 128."""

    def __init__(self, name: str, backend: Any) -> None:
        self.precision = integration.PRECISION_OF[name]
        layers = backend.vllm_config.model_config.get_total_num_hidden_layers()
        precision_policy.report_unmatched_in_llm(self.precision, layers)
        self.backend = backend
        self.stock_new_tokens = backend.run_prefill_new_tokens
        self.stock_context_chunk = backend.run_prefill_context_chunk
        on_aiter = backend.get_name() == "ROCM_AITER_FA"
        self.baseline = integration.AITER_DEFAULT if on_aiter else integration.OWN_KERNEL
        self.refusal = prefill.why_untranslatable({"batch invariance": envs.VLLM_BATCH_INVARIANT})

    def new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        **extras: Any,
    ) -> Any:
        batch = self.backend._prefill_metadata
        options = {"cu_seqlens_k": batch.query_start_loc, "max_seqlen_k": batch.max_query_len}
        options |= {"causal": True, "return_lse": return_softmax_lse, "out": out}
        result = self._attend(batch, q, k, v, options, extras)
        if result is None:
            return self.stock_new_tokens(q, k, v, return_softmax_lse, out, **extras)
        return result

    def context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None, **extras: Any
    ) -> Any:
        options = {"cu_seqlens_k": chunk.cu_seq_lens, "max_seqlen_k": chunk.max_seq_len}
        result = self._attend(chunk, q, k, v, options | {"return_lse": True, "out": out}, extras)
        if result is None:
            return self.stock_context_chunk(chunk, q, k, v, out, **extras)
        if getattr(self.backend, "requires_v_padding", False):  # it may merge ours with its own
            return pad(result[0], (0, q.shape[-1] - v.shape[-1])), result[1]
        return result

    def _attend(
        self,
        batch: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: dict[str, Any],
        extras: dict[str, Any],
    ) -> Any:
        if refusal := self.refusal or prefill.why_untranslatable(extras):
            integration.leave_to_framework(refusal)
            return None
        options |= {"cu_seqlens_q": batch.query_start_loc, "max_seqlen_q": batch.max_query_len}
        index = precision_policy.layer_index(site.current().layer)
        options["precision"] = precision_policy.layer_precision(self.precision, index)
        options["softmax_scale"] = self.backend.scale
        return integration.attend(self.baseline, q, k, v, options)
