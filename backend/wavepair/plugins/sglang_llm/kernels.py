"""Translates the calls that SGLang's backends make to their prefill kernels.

An adapter takes its kernel's arguments. It returns that kernel's result, or None to let it run.
"""

from collections.abc import Callable, Mapping
from operator import add
from typing import Any

import torch
from torch import Tensor

import wavepair
from wavepair.core.call import FP8_DTYPES
from wavepair.plugins import integration, precision_policy, prefill

HOSTS = ("aiter", "triton", "torch_native")  # the backends that `seams` knows
_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
_DESCALES = ("q_descale", "k_descale", "v_descale")
# Our name for each of AITER's options.
_AITER_OPTIONS = {
    "logits_soft_cap": "softcap",
    "sink_ptr": "sinks",
    **{name: name for name in ("softmax_scale", "causal", "window_size", "alibi_slopes")},
    **{name: name for name in ("dropout_p", "return_lse", "out", *_LENGTHS, *_DESCALES)},
}
_TRITON_ARGUMENTS = (
    *("q_extend", "k_extend", "v_extend", "o_extend", "k_buffer", "v_buffer", "qo_indptr"),
    *("kv_indptr", "kv_indices", "custom_mask", "is_causal", "mask_indptr", "max_len_extend"),
    *("k_scale", "v_scale", "sm_scale"),
)
# These change no result, unless there is a custom mask.
_TRITON_HINTS = ("page_size", "extend_seq_lens_cpu", "bf16_dot", "window_kv_offsets")
_UNIFIED_OPTIONS = (
    *("out", "cu_seqlens_q", "max_seqlen_q", "softmax_scale", "causal", "window_size"),
    *("block_table", "softcap", *_DESCALES),
)
_TORCH_ARGUMENTS = (
    *("query", "output", "k_cache", "v_cache", "req_to_token", "req_pool_indices", "seq_lens"),
    *("extend_prefix_lens", "extend_seq_lens", "encoder_lens"),
)


class Extend:
    """The `forward_extend` call in progress."""

    def __init__(self, asked: str) -> None:
        self.asked = asked  # the precision of the backend's name
        self._precisions: dict[tuple[int, bool], str] = {}

    def begin(self, layer: Any, batch: Any, metadata: Any) -> None:
        self.batch = batch
        self.metadata = metadata  # the host's, made anew for each batch
        self.reached = False  # whether the host has called a kernel that we adapt
        key = layer.layer_id, layer.is_cross_attention
        if key not in self._precisions:
            self._precisions[key] = precision_policy.layer_precision(self.asked, *key)
        self.precision = self._precisions[key]

    def end(self) -> None:
        self.batch = self.metadata = None

    @property
    def max_keys(self) -> int:
        return int(self.batch.seq_lens_cpu.max())


def seams(backend: Any, host: str) -> list[tuple[Any, str, Callable[..., Any]]]:
    """Where each of the host's prefill kernels is looked up, and its adapter."""
    if host == "torch_native":
        integration.require_signature(backend._run_sdpa_forward_extend, *_TORCH_ARGUMENTS)
        return [(backend, "_run_sdpa_forward_extend", _torch_extend)]
    if host == "triton":
        from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

        integration.require_signature(extend_attention_fwd, *_TRITON_ARGUMENTS)
        return [
            (backend, "extend_attention_fwd", _triton_extend),
            (backend, "dense_prefill_attention_fwd", _triton_dense),
        ]
    if host != "aiter":
        return []
    from sglang.srt.layers.attention import aiter_backend

    plan = aiter_backend.MlaPrefillPsMetadata
    integration.require(plan, "qo_indptr", "kv_indptr", "max_q_len", "is_causal", "need_lse")
    integration.require_signature(backend._mla_fp8_prefill_attn_ps, "q", "k", "v", "layer", "ps")
    return [
        (aiter_backend, "mha_batch_prefill_func", _aiter_paged),
        (aiter_backend, "unified_attention", _aiter_unified),
        (aiter_backend, "flash_attn_varlen_func", _aiter_varlen),
        (aiter_backend, "flash_attn_varlen_fp8_pertensor_func", _aiter_fp8),
        (backend, "_mla_fp8_prefill_attn_ps", _aiter_mla_fp8),
    ]


def _from_aiter(extend: Extend, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Our options for AITER's. None, with the call handed back, if one has no translation."""
    options: dict[str, Any] = {"precision": extend.precision}
    extras = {}
    for name, value in given.items():
        if name in _AITER_OPTIONS:
            options[_AITER_OPTIONS[name]] = value
        elif value is not None:
            extras[name] = value
    if len(window := options.get("window_size", ())) == 3:
        options["window_size"], extras["sink tokens"] = window[:2], window[2]
    options["sinks"] = prefill.sinks_of(options.get("sinks"))
    return None if _hands_back(extras) else options


def _hands_back(extras: Mapping[str, Any]) -> bool:
    if refusal := prefill.why_untranslatable(extras):
        integration.leave_to_framework(refusal)
    return bool(refusal)


def _aiter_paged(extend: Extend, *rest: Any, **named: Any) -> Any:
    """The pools are [slots, Hkv, D], and `slots` lists each sequence's, end to end."""
    named["a blocked cache"] = rest[1].dim() != 3
    named["more arguments by position"] = len(rest) != 8
    if (options := _from_aiter(extend, named)) is None:
        return None
    q, pool_k, pool_v, starts_q, starts_k, slots, max_q, max_k = rest
    options |= zip(_LENGTHS, (starts_q, starts_k, max_q, max_k), strict=True)
    k, v = pool_k.unsqueeze(1), pool_v.unsqueeze(1)
    left = options.get("window_size", (-1,))[0]
    tables = vars(extend.metadata).setdefault("wavepair_tables", {})
    listed, paging = tables.get(left, (None, None))
    if listed is not slots:  # a batch's layers of one window share a table
        options["block_table"] = slots.new_empty((len(starts_k) - 1, max_k))
        if not integration.accepts(integration.OWN_KERNEL, q, k, v, options):
            return None
        index = starts_k[:-1, None] + torch.arange(max_k, dtype=torch.int32, device=q.device)
        table = slots.index_select(0, index.clamp_(max=len(slots) - 1).flatten()).view_as(index)
        paging = _in_window(options | {"block_table": table}, k)
        tables[left] = slots, paging
    options |= paging
    # This function of AITER's runs Composable Kernel, not the assembly that routing models.
    return integration.attend(integration.OWN_KERNEL, q, k, v, options)


def _in_window(options: dict[str, Any], pool: Tensor) -> dict[str, Any]:
    if (left := options.get("window_size", (-1,))[0]) < 0:
        return {"block_table": options["block_table"]}
    return prefill.within_window(options, left, pool.shape[1])


def _aiter_unified(extend: Extend, *rest: Any, **named: Any) -> Any:
    """AITER's Triton kernel, which SGLang chooses for a hybrid sliding-window cache."""
    if _hands_back({"arguments by position": rest}):
        return None
    q, k, v, lengths, _ = map(named.pop, ("q", "k", "v", "seqused_k", "max_seqlen_k"))
    options = {name: named.pop(name) for name in _UNIFIED_OPTIONS if name in named}
    options["sinks"] = prefill.sinks_of(named.pop("sinks", None))
    if _hands_back(named):
        return None
    options |= {"cu_seqlens_k": prefill.starts_of(lengths), "max_seqlen_k": extend.max_keys}
    options |= _in_window(options, k) | {"precision": extend.precision}
    return integration.attend(integration.OWN_KERNEL, q, k, v, options)


def _aiter_varlen(extend: Extend, *rest: Any, **named: Any) -> Any:
    """Mostly MLA with its keys and values expanded, at head dims 192 and 128."""
    return _attend_as_aiter(extend, _LENGTHS, rest, named)


def _aiter_fp8(extend: Extend, *rest: Any, **named: Any) -> Any:
    """An FP8 cache on gfx950, which SGLang has already gathered."""
    return _attend_as_aiter(extend, _DESCALES + _LENGTHS, rest, named)


def _attend_as_aiter(
    extend: Extend, leading: tuple[str, ...], rest: tuple[Any, ...], named: dict[str, Any]
) -> Any:
    named |= zip(("q", "k", "v", *leading), rest, strict=False)
    named["more arguments by position"] = len(rest) > 3 + len(leading)
    q, k, v = named.pop("q"), named.pop("k"), named.pop("v")
    options = _from_aiter(extend, named)
    return options and integration.attend(integration.AITER_DEFAULT, q, k, v, options)


def _aiter_mla_fp8(extend: Extend, q: Tensor, k: Tensor, v: Tensor, layer: Any, ps: Any) -> Any:
    """MLA on gfx950, where SGLang defaults to an FP8 kernel. Its LSE is [T, H]."""
    options = {
        "cu_seqlens_q": ps.qo_indptr,
        "cu_seqlens_k": ps.kv_indptr,
        "max_seqlen_q": ps.max_q_len,
        "max_seqlen_k": len(k),
        "softmax_scale": layer.scaling,
        "causal": ps.is_causal,
        "return_lse": ps.need_lse,
        "precision": extend.precision,
    }
    extras = {
        "SGLang's own FP8 MLA in 16 bits": extend.asked == "native",
        "keys that the model has already quantized": k.itemsize == 1,
    }
    if _hands_back(extras):
        return None
    if extend.precision == "native" and not integration.is_switched_off():
        # A layer that is kept in 16 bits must not fall back to an FP8 kernel.
        result = wavepair.flash_attn_varlen_func(q, k, v, **options)
    elif (result := integration.attend(integration.OWN_KERNEL, q, k, v, options)) is None:
        return None
    return (result[0], result[1].T.contiguous()) if ps.need_lse else (result, None)


def _triton_extend(extend: Extend, *rest: Any, **named: Any) -> Any:
    """The pools hold the prefixes. The new keys come beside them, and may not be in the cache.

    For a layer with a window, only as much of each prefix is listed as the widest window takes.
    """
    prefixes = extend.batch.extend_prefix_lens_cpu
    is_part = len(rest) != 16 or named.get("lse_extend") is not None
    is_part = is_part or (extend.batch.mha_one_shot and any(prefixes))
    if _hands_back({"one part of a sharded or MLA pass": is_part}):
        return None
    q, new_k, new_v, out, pool_k, pool_v, starts_q, starts_cached, slots = rest[:9]
    custom_mask, causal, _, max_q, k_scale, v_scale, softmax_scale = rest[9:]
    options = {"softcap": named.pop("logit_cap", 0.0)}
    options["sinks"] = prefill.sinks_of(named.pop("sinks", None))
    cached, longest = sum(prefixes), extend.max_keys
    extras = {name: value for name, value in named.items() if name not in _TRITON_HINTS}
    extras["xai_temperature_len"] = (named.get("xai_temperature_len") or 0) > 0
    if (window := extras.pop("sliding_window_size", None) or 0) > 0:
        options["window_size"] = window, window
        cached, prefixes = cached and len(slots), [min(each, window) for each in prefixes]
        longest = min(longest, cached + max_q)
    else:
        extras["a window on the prefix"] = starts_cached is not extend.metadata.kv_indptr
    extras["custom_mask"] = custom_mask
    if cached:
        extras["a quantized cache other than e4m3"] = pool_k.dtype not in (q.dtype, *FP8_DTYPES)
        extras["a latent or blocked cache"] = pool_k.shape[1:] != new_k.shape[1:]
    if _hands_back(extras):
        return None

    k, v, starts_q = new_k, new_v, starts_q.int()
    options |= zip(_LENGTHS, (starts_q, starts_q, max_q, longest), strict=True)
    options |= {"softmax_scale": softmax_scale, "causal": causal, "out": out}
    options["precision"] = extend.precision
    if cached:
        options["block_table"] = starts_q.new_empty((len(starts_q) - 1, longest))
        tensors = q, new_k[:, None], new_v[:, None]
        if not integration.accepts(integration.OWN_KERNEL, *tensors, options):
            return None
        size, group = joined_bytes(k, cached + len(k)), q.shape[1] // k.shape[1]
        seqlens_q = extend.batch.extend_seq_lens_cpu
        lengths = seqlens_q, list(map(add, prefixes, seqlens_q))
        if refusal := prefill.why_not_gather("the triton backend's cache", size, group, *lengths):
            integration.leave_to_framework(refusal)
            return None
        k = _joined(pool_k, slots[:cached], k_scale, k)
        v = _joined(pool_v, slots[:cached], v_scale, v)
        positions = torch.arange(longest, device=q.device)
        past_prefix = positions - starts_cached.diff()[:, None]
        old, new = starts_cached[:-1, None] + positions, cached + starts_q[:-1, None] + past_prefix
        options["block_table"] = torch.where(past_prefix < 0, old, new).clamp_(max=len(k) - 1).int()
        options["cu_seqlens_k"] = (starts_q + starts_cached).int()
    return integration.attend(integration.OWN_KERNEL, q, k, v, options)


def _triton_dense(extend: Extend, *rest: Any, **named: Any) -> Any:
    """MLA over a prefix whose keys and values SGLang has expanded beside the new ones."""
    if _hands_back({"other arguments": len(rest) != 7, "SGLang's own FP8": rest[0].itemsize == 1}):
        return None
    q, k, v, out, starts_q, starts_k, max_q = rest
    options = {"softmax_scale": named.pop("sm_scale"), "causal": named.pop("is_causal")}
    options |= {"softcap": named.pop("logit_cap", 0.0), "out": out, "precision": extend.precision}
    options |= zip(_LENGTHS, (starts_q.int(), starts_k, max_q, extend.max_keys), strict=True)
    if _hands_back(named):
        return None
    return integration.attend(integration.OWN_KERNEL, q, k, v, options)


def joined_bytes(keys: Tensor, tokens: int) -> int:
    """At the peak of joining so many keys and values: both results, and one side on its way."""
    return 3 * tokens * keys.shape[1:].numel() * keys.itemsize


def _joined(pool: Tensor, slots: Tensor, descale: float, new: Tensor) -> Tensor:
    """The cached tokens and then the new ones, in the new ones' type, as pages of one token."""
    joined = new.new_empty((len(slots) + len(new), *new.shape[1:]))
    cached = joined[: len(slots)]
    cached.copy_(pool.view(torch.uint8)[slots].view(pool.dtype))  # FP8 tensors cannot be indexed
    if descale != 1:
        cached *= descale
    joined[len(slots) :] = new
    return joined[:, None]


def _torch_extend(extend: Extend, *rest: Any, **named: Any) -> Any:
    q, out, pool_k, pool_v, request_slots, requests, lens_k, _, lens_q, encoder_lens = rest
    options = {"softmax_scale": named.pop("scaling"), "causal": named.pop("causal"), "out": out}
    if (window := named.pop("sliding_window_size", None)) is not None and window >= 0:
        options["window_size"] = window, 0
    named |= {"enable_gqa": None, "encoder_lens": encoder_lens}
    if _hands_back(named):
        return None
    if pool_k.dtype in FP8_DTYPES:  # this backend stores and reads it unscaled
        options |= dict.fromkeys(_DESCALES[1:], q.new_ones((), dtype=torch.float32))
    options |= {
        "cu_seqlens_q": prefill.starts_of(lens_q),
        "cu_seqlens_k": prefill.starts_of(lens_k),
        "max_seqlen_q": max(extend.batch.extend_seq_lens_cpu),
        "max_seqlen_k": extend.max_keys,
        "block_table": request_slots[requests, : extend.max_keys].int(),
        "precision": extend.precision,
    }
    k, v = pool_k[:, None], pool_v[:, None]
    return integration.attend(integration.OWN_KERNEL, q, k, v, options | _in_window(options, k))
