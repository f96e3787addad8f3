"""Takes over the last step of a stock SGLang backend's `forward_extend`: the kernel call.

Everything before it stays the host's, including the many ways in which it writes its cache. Each
adapter below has the signature of the kernel it replaces, and falls back to that kernel.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

import wavepair
from wavepair.core import stats
from wavepair.plugins import integration, precision_policy, prefill

with integration.version_guard("sglang"):
    from sglang.srt.model_executor.forward_mode import ForwardMode
    from sglang.srt.runtime_context import get_exec

    # Speculation's verify and draft passes are decodes in all but name.
    _PREFILL_MODES = (ForwardMode.EXTEND, ForwardMode.MIXED)


class Extend(NamedTuple):
    """The `forward_extend` call in progress."""

    name: str
    layer: Any
    batch: Any
    metadata: Any  # the host's, made anew for each batch

    @property
    def precision(self) -> str:
        layer = self.layer
        asked = integration.PRECISION_OF[self.name]
        return precision_policy.layer_precision(asked, layer.layer_id, layer.is_cross_attention)

    @property
    def max_keys(self) -> int:
        return int(self.batch.seq_lens_cpu.max())


def take_over(backend: Any, host: str, name: str) -> None:
    """Changes this one instance, so that its class is still exactly the stock one."""
    with integration.version_guard("sglang"):
        stock = backend.forward_extend
        kernels = [
            (owner, attribute, getattr(owner, attribute), adapter)
            for owner, attribute, adapter in _kernels(backend, host)
        ]
        batch_invariant = get_exec().deterministic.enable_deterministic_inference
    integration.announce("sglang", name, extends=host)
    if batch_invariant:
        stats.warn_once(f"our kernels are not batch-invariant; deterministic mode runs on {host}")
        return

    @wraps(stock)
    def forward_extend(
        q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, *rest: Any, **named: Any
    ) -> Any:
        if forward_batch.forward_mode not in _PREFILL_MODES:
            return stock(q, k, v, layer, forward_batch, *rest, **named)
        extend = Extend(name, layer, forward_batch, backend.forward_metadata)
        reached = False

        def adapt(adapter: Callable[..., Any], kernel: Any, /, *rest: Any, **named: Any) -> Any:
            nonlocal reached
            reached = True
            return adapter(kernel, extend, *rest, **named)

        with ExitStack() as swaps:
            for owner, attribute, kernel, adapter in kernels:
                setattr(owner, attribute, partial(adapt, adapter, kernel))
                swaps.callback(setattr, owner, attribute, kernel)
            result = stock(q, k, v, layer, forward_batch, *rest, **named)
        if not reached:
            integration.leave_to_framework(
                f"SGLang's {host} backend chose a kernel that we leave alone"
            )
        return result

    backend.forward_extend = forward_extend


def _kernels(backend: Any, host: str) -> list[tuple[Any, str, Callable[..., Any]]]:
    """Where each of the host's prefill kernels is looked up, and what replaces it."""
    if host == "torch_native":
        return [(backend, "_run_sdpa_forward_extend", _torch_extend)]
    if host == "triton":
        return [(backend, "extend_attention_fwd", _triton_extend)]
    from sglang.srt.layers.attention import aiter_backend

    return [
        (aiter_backend, "mha_batch_prefill_func", _aiter_paged),
        (aiter_backend, "flash_attn_varlen_func", _aiter_varlen),
        (aiter_backend, "flash_attn_varlen_fp8_pertensor_func", _aiter_varlen_fp8),
        (backend, "_mla_fp8_prefill_attn_ps", _aiter_latent_fp8),
    ]


def _aiter_paged(kernel: Callable[..., Any], extend: Extend, *rest: Any, **options: Any) -> Any:
    """The pools are [slots, Hkv, D], and `slots` lists each sequence's, end to end."""
    q, pool_k, pool_v, starts_q, starts_k, slots, max_q, max_k = rest
    descales = "q_descale", "k_descale", "v_descale"
    shared, extras = prefill.split(options, "softmax_scale", "causal", "out", *descales)
    extras["window_size"] = extras.get("window_size", (-1, -1)) != (-1, -1)
    extras["a blocked cache"] = pool_k.dim() != 3
    if prefill.left_to_framework(extras):
        return kernel(*rest, **options)
    listed, table = vars(extend.metadata).get("wavepair_table", (None, None))
    if listed is not slots:  # a batch's layers share one table
        index = starts_k[:-1, None] + torch.arange(max_k, dtype=torch.int32, device=q.device)
        table = slots.index_select(0, index.clamp_(max=len(slots) - 1).flatten()).view_as(index)
        extend.metadata.wavepair_table = slots, table
    served = prefill.attend(
        q,
        pool_k[:, None],
        pool_v[:, None],
        cu_seqlens_q=starts_q,
        cu_seqlens_k=starts_k,
        max_seqlen_q=max_q,
        max_seqlen_k=max_k,
        block_table=table,
        precision=extend.precision,
        **shared,
    )
    return kernel(*rest, **options) if served is None else served


def _aiter_varlen(kernel: Callable[..., Any], extend: Extend, *rest: Any, **options: Any) -> Any:
    """Latent attention (MLA) with its keys and values expanded: head dims 192 and 128."""
    return prefill.in_place_of_aiter(kernel, extend.precision, *rest, **options)


def _aiter_varlen_fp8(
    kernel: Callable[..., Any], extend: Extend, *rest: Any, **options: Any
) -> Any:
    """An FP8 cache on gfx950, which SGLang has already gathered."""
    names = ["q", "k", "v", "q_descale", "k_descale", "v_descale"]
    names += ["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]
    shared, extras = prefill.split(options, "softmax_scale", "causal")
    if prefill.left_to_framework(extras):
        return kernel(*rest, **options)
    served = prefill.attend(**dict(zip(names, rest, strict=True)), **shared)
    return kernel(*rest, **options) if served is None else served


def _aiter_latent_fp8(
    kernel: Callable[..., Any],
    extend: Extend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    plan: Any,
) -> Any:
    """The same on gfx950, where SGLang defaults to an FP8 kernel. Its LSE is [T, H]."""
    options = {
        "cu_seqlens_q": plan.qo_indptr,
        "cu_seqlens_k": plan.kv_indptr,
        "max_seqlen_q": plan.max_q_len,
        "max_seqlen_k": len(k),
        "softmax_scale": layer.scaling,
        "causal": plan.is_causal,
        "return_lse": plan.need_lse,
        "precision": extend.precision,
    }
    extras = {
        "SGLang's own FP8 latent attention, except as wavepair_fp8": extend.name == "wavepair",
        "keys that the model has already quantized": k.element_size() == 1,
    }
    if prefill.left_to_framework(extras):
        return kernel(q, k, v, layer, plan)
    # A layer that is kept in 16 bits must not fall back to an FP8 kernel.
    attend = prefill.attend if extend.precision == "fp8" else wavepair.flash_attn_varlen_func
    result = attend(q, k, v, **options)
    if result is None:
        return kernel(q, k, v, layer, plan)
    return (result[0], result[1].T.contiguous()) if plan.need_lse else (result, None)


def _triton_extend(kernel: Callable[..., Any], extend: Extend, *rest: Any, **options: Any) -> Any:
    """The pools hold the prefixes. The new keys come beside them, and may not be in the cache."""
    if len(rest) != 16 or extend.batch.mha_one_shot or options.get("lse_extend") is not None:
        integration.leave_to_framework("no support for one part of a sharded or latent pass")
        return kernel(*rest, **options)
    q, new_k, new_v, out, pool_k, pool_v, starts_q, starts_cached, slots = rest[:9]
    custom_mask, causal, _, max_q, k_scale, v_scale, softmax_scale = rest[9:]
    _, extras = prefill.split(options, "page_size", "extend_seq_lens_cpu", "bf16_dot")
    for name in ("sliding_window_size", "xai_temperature_len"):
        extras[name] = (options.get(name) or 0) > 0
    extras["a window on the prefix"] = starts_cached is not extend.metadata.kv_indptr
    extras["custom_mask"] = custom_mask
    extras["a quantized cache"] = pool_k.dtype != q.dtype or (k_scale, v_scale) != (1, 1)
    extras["a latent or blocked cache"] = pool_k.shape[1:] != new_k.shape[1:] or q.shape[-1] > 256
    if prefill.left_to_framework(extras):
        return kernel(*rest, **options)

    k, v, table, starts_k = new_k, new_v, None, starts_q
    if cached := sum(extend.batch.extend_prefix_lens_cpu):
        slots = slots[:cached]
        k, v = (torch.cat([pool[slots], new])[:, None] for pool, new in ((pool_k, k), (pool_v, v)))
        starts_k = starts_q + starts_cached
        positions = torch.arange(extend.max_keys, device=q.device)
        past_prefix = positions - starts_cached.diff()[:, None]
        old, new = starts_cached[:-1, None] + positions, cached + starts_q[:-1, None] + past_prefix
        table = torch.where(past_prefix < 0, old, new).clamp_(max=len(k) - 1).int()
    served = prefill.attend(
        q,
        k,
        v,
        cu_seqlens_q=starts_q.int(),
        cu_seqlens_k=starts_k.int(),
        max_seqlen_q=max_q,
        max_seqlen_k=extend.max_keys,
        block_table=table,
        softmax_scale=softmax_scale,
        causal=causal,
        precision=extend.precision,
        out=out,
    )
    return kernel(*rest, **options) if served is None else None


def _torch_extend(kernel: Callable[..., Any], extend: Extend, *rest: Any, **options: Any) -> Any:
    q, out, pool_k, pool_v, request_slots, requests, lens_k, _, lens_q, encoder_lens = rest
    _, extras = prefill.split(options, "scaling", "enable_gqa", "causal")
    extras["encoder_lens"] = encoder_lens
    extras["a quantized cache"] = pool_k.dtype != q.dtype
    if prefill.left_to_framework(extras):
        return kernel(*rest, **options)
    served = prefill.attend(
        q,
        pool_k[:, None],
        pool_v[:, None],
        cu_seqlens_q=prefill.starts_of(lens_q),
        cu_seqlens_k=prefill.starts_of(lens_k),
        max_seqlen_q=max(extend.batch.extend_seq_lens_cpu),
        max_seqlen_k=extend.max_keys,
        block_table=request_slots[requests, : extend.max_keys].int(),
        softmax_scale=options["scaling"],
        causal=options["causal"],
        precision=extend.precision,
        out=out,
    )
    return kernel(*rest, **options) if served is None else served
