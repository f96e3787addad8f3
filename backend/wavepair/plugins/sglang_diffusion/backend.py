"""The backend that SGLang diffusion builds its attention layers from.

Each layer also gets the implementation that SGLang would have built, and hands calls back to it.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import wavepair
from wavepair.api.offer import Baseline
from wavepair.core import settings
from wavepair.plugins import dense, integration, precision_policy, prefill

with integration.version_guard("sglang"):
    from sglang.multimodal_gen.runtime.layers.attention.backends.attention_backend import (
        AttentionBackend,
        AttentionImpl,
    )
    from sglang.multimodal_gen.runtime.managers.forward_context import get_forward_context_or_none
    from sglang.multimodal_gen.runtime.platforms import AttentionBackendEnum, current_platform

    integration.require_signature(AttentionImpl.forward, "self", "query", "key", "value")

_ROUNDINGS = ("rtne", "rtna", "rtz")  # by AITER's `how_v3_bf16_cvt`
_V4_SPEEDUP = 1.09  # of AITER's v4 in bf16 over its v3, quoted from SGLang's source
_unreported_layers: list[tuple[str, bool]] = []


def choose(
    name: str,
    select: Callable[..., Any],
    head_size: int,
    dtype: torch.dtype,
    supported: Any,
    _: Any,
) -> Any:
    """Without a flag, SGLang asks for AITER on ROCm, and for its platform's choice failing that."""
    aiter = AttentionBackendEnum.AITER
    on_aiter = current_platform.is_rocm() and not current_platform.is_gfx1151()
    default = aiter if on_aiter and (aiter in supported or not supported) else None
    try:
        stock = select(head_size, dtype, supported, default)
    except (ImportError, ValueError):  # a launch that would fail without the flag
        stock = select(head_size, dtype, (), AttentionBackendEnum.TORCH_SDPA)
    return _backend(name, stock)


@cache
def _backend(name: str, stock: Any) -> Any:
    _count_masked_calls()
    impl = type("WavepairImpl", (WavepairImpl,), {"name": name, "stock_backend": stock})
    return type("WavepairBackend", (WavepairBackend,), {"impl": impl})


@cache
def _count_masked_calls() -> None:
    """SGLang's layers give these to PyTorch without asking their backend."""
    from sglang.multimodal_gen.runtime.layers.attention import layer

    for kind in (layer.LocalAttention, layer.USPAttention):
        integration.require_signature(kind.forward, "self", "q")
        integration.wrap(kind, "forward", _forward_of_layer)


def _forward_of_layer(
    forward: Callable[..., Any], layer: Any, q: Tensor, *rest: Any, **named: Any
) -> Any:
    impl = layer.attn_impl
    if not isinstance(impl, WavepairImpl):
        return forward(layer, q, *rest, **named)
    impl.reached = False
    result = forward(layer, q, *rest, **named)
    if not impl.reached:
        dense.leave_to_framework("SGLang gives a masked call to PyTorch", q)
    return result


class WavepairImpl(AttentionImpl):
    name: str
    stock_backend: Any

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        softmax_scale: float,
        causal: bool = False,
        **others: Any,
    ) -> None:
        self.stock = self.stock_backend.get_impl_cls()(
            num_heads=num_heads,
            head_size=head_size,
            softmax_scale=softmax_scale,
            causal=causal,
            **others,
        )
        integration.announce("sglang", self.name, str(self.stock_backend.get_enum()))
        self.softmax_scale, self.causal = softmax_scale, causal
        self.dropout_p = others.get("dropout_p", 0.0)
        # These change the result, and only some of SGLang's backends give them a meaning.
        window = tuple(others.get("window_size") or (-1, -1))
        extras = {"sinks": others.get("sinks"), "window_size": window != (-1, -1)}
        self.refusal = prefill.why_untranslatable(extras)
        self.reached = False  # by the layer's call in progress

        self.baseline = self.packed_baseline = integration.OWN_KERNEL
        self.drops_scale = self.stock_is_fp8 = False
        if self.stock_backend.get_enum() is AttentionBackendEnum.AITER:
            with integration.version_guard("sglang"):
                self._read_aiter_settings(num_heads == (others.get("num_kv_heads") or num_heads))
            self.drops_scale = not math.isclose(softmax_scale or head_size**-0.5, head_size**-0.5)

        prefix, cross = others.get("prefix", ""), others.get("is_cross_attention", False)
        asked = integration.PRECISION_OF[self.name]
        self.keep = precision_policy.keep_16bit()
        self.precision = precision_policy.layer_precision(
            asked, precision_policy.layer_index(prefix), cross
        )
        if asked != "native":
            _unreported_layers.append((prefix, cross))
        # Equal layers share a handler, so that they can share compiled code.
        traits = self.drops_scale, self.stock_is_fp8, self.baseline
        self.handler = f"{type(self.stock).__name__} {vars(self.stock)} {traits}"
        dense.HANDLERS.setdefault(self.handler, self._ours_or_stock)

    def _read_aiter_settings(self, ungrouped: bool) -> None:
        """On gfx950 SGLang may run kernels that are faster than the one that routing models."""
        module = import_module(type(self.stock).__module__)
        self.conversion = module.AITER_BF16_CVT_MODE
        self.baseline = self.packed_baseline = Baseline(_ROUNDINGS[self.conversion])
        self.stock_is_fp8 = module._use_fp8_attn and module.USE_AITER_GFX95 and ungrouped
        if getattr(module, "_MHA_V4", None) and not self.causal:
            self.packed_baseline = self.baseline._replace(speedup=_V4_SPEEDUP)
            if module._ROCM_MHA_V4_ENABLED and ungrouped:
                self.baseline = self.packed_baseline

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_metadata: Any = None,
        return_softmax_lse: bool = False,
    ) -> Any:
        self.reached = True
        if refusal := self.refusal or self._why_behind_fp8(return_softmax_lse):
            dense.leave_to_framework(refusal, query)
            return self._stock_forward(query, key, value, return_softmax_lse)
        scalars = self.dropout_p, self.causal, self.softmax_scale, return_softmax_lse
        return dense.attend(self.handler, query, key, value, None, *scalars, self._precision())

    @torch.compiler.disable  # as on SGLang's AITER backend, here and below
    def forward_into(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor | None,
        attn_metadata: Any = None,
    ) -> bool:
        """Without `out`, SGLang only asks whether this would work. On False it calls `forward`."""
        if self.refusal or self._why_behind_fp8(False) or integration.is_switched_off():
            return False
        if out is None or out.dtype != query.dtype:
            return out is None
        if self._attend(query, key, value, {"out": out}) is None:
            out.copy_(self._stock_forward(query, key, value, False))
        return True

    @torch.compiler.disable
    def forward_varlen(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        cu_seqlens: Tensor,
        max_seqlen: int,
        cu_seqlens_host: tuple[int, ...] | None = None,
    ) -> Tensor:
        stock = self._stock_method("forward_varlen")
        if cu_seqlens_host is not None and tuple(cu_seqlens_host) == (0, len(query)):
            tensors = query[None], key[None], value[None]
            out = self._attend(*tensors, {}, must=not stock, baseline=self.packed_baseline)
            out = None if out is None else out[0]
        else:
            starts, longest = cu_seqlens.to(query.device, torch.int32), max_seqlen
            if cu_seqlens_host is not None:  # some models leave their padding out of `max_seqlen`
                longest = max(end - start for start, end in pairwise(cu_seqlens_host))
            options: dict[str, Any] = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
            options |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
            out = self._attend(query, key, value, options, must=not stock)
        if out is None:
            bounds = {"max_seqlen": max_seqlen, "cu_seqlens_host": cu_seqlens_host}
            return stock(query, key, value, cu_seqlens=cu_seqlens, **bounds)
        return out

    @torch.compiler.disable
    def forward_ring_kv_chunk(
        self, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[T, H, D] in; the output and the [H, T] LSE out."""
        stock = self._stock_method("forward_ring_kv_chunk")
        options = {"causal": False, "return_lse": True}
        result = self._attend(query[None], key[None], value[None], options, must=not stock)
        return stock(query, key, value) if result is None else (result[0][0], result[1][0])

    def _ours_or_stock(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
        *_, return_lse, precision = rest
        must = return_lse and not self.stock_backend.supports_ring_rotation()
        result = self._attend(q, k, v, {"return_lse": return_lse}, must, precision)
        return self._stock_forward(q, k, v, return_lse) if result is None else result

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: dict[str, Any],
        must: bool = False,
        precision: str | None = None,
        baseline: Baseline | None = None,
    ) -> Any:
        """None hands the call back. `must` means that the stock backend has no such call."""
        self.reached = True
        if _unreported_layers:  # the model is whole by its first call
            precision_policy.report_unmatched(_unreported_layers)
            _unreported_layers.clear()
        options = {
            "softmax_scale": self.softmax_scale,
            "causal": self.causal,
            "dropout_p": self.dropout_p,
            "precision": precision or self._precision(),
            **options,
        }
        if self.refusal:
            if must:
                raise wavepair.UnsupportedCallError(self.refusal)
            integration.leave_to_framework(self.refusal)
            return None
        if not must:
            return integration.attend(baseline or self.baseline, q, k, v, options)
        if "cu_seqlens_q" in options:
            return wavepair.flash_attn_varlen_func(q, k, v, **options)
        return wavepair.flash_attn_func(q, k, v, **options)

    def _why_behind_fp8(self, return_lse: bool) -> str | None:
        behind = self.stock_is_fp8 and not return_lse and self.name == "wavepair"
        if behind and not settings.forced_path():
            return "SGLANG_DIFFUSION_AITER_FP8_ATTN=1 is faster than 16 bits"
        return None

    def _stock_forward(self, q: Tensor, k: Tensor, v: Tensor, return_lse: bool) -> Any:
        keeps_scale = self.stock_is_fp8 and not return_lse and q.shape[-1] == 128
        if self.drops_scale and not (keeps_scale or integration.is_switched_off()):
            # SGLang's own call leaves the scale out, so a result would depend on who served it.
            return import_module("aiter").flash_attn_func(
                *(q, k, v, self.dropout_p, self.softmax_scale, self.causal),
                return_lse=return_lse,
                how_v3_bf16_cvt=self.conversion,
            )
        metadata = getattr(get_forward_context_or_none(), "attn_metadata", None)
        lse = {"return_softmax_lse": True} if return_lse else {}
        return self.stock.forward(q, k, v, metadata, **lse)

    def _stock_method(self, name: str) -> Any:
        is_abstract = getattr(type(self.stock), name) is getattr(AttentionImpl, name)
        return None if is_abstract else getattr(self.stock, name)

    def _precision(self) -> str:
        kept = self.precision != "native" and self.keep.has_steps and _step_is_kept(self.keep)
        return "native" if kept else self.precision


@torch.compiler.disable
def _step_is_kept(keep: precision_policy.Keep16Bit) -> bool:
    context = get_forward_context_or_none()
    timesteps = getattr(getattr(context, "forward_batch", None), "timesteps", None)
    # A captured graph is replayed at every step.
    capturing = integration.is_capturing()
    if timesteps is None or capturing or not isinstance(context.current_timestep, int):
        return keep.covers_step(None)
    return keep.covers_step(precision_policy.Step(context.current_timestep, len(timesteps)))


class WavepairBackend(AttentionBackend):
    impl: type[WavepairImpl]

    @classmethod
    def get_enum(cls) -> Any:
        return AttentionBackendEnum[cls.impl.name.upper()]

    @classmethod
    def get_impl_cls(cls) -> type[WavepairImpl]:
        return cls.impl

    @staticmethod
    def get_builder_cls() -> None:
        """Dense attention needs no metadata."""

    @classmethod
    def supports_ring_rotation(cls) -> bool:
        return True
