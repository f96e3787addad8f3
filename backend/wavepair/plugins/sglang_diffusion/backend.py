"""The backend that SGLang diffusion builds its attention layers from.

Each layer also gets the implementation that SGLang would have built, and hands calls back to it.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import wavepair
from wavepair.api.offer import Baseline
from wavepair.core import settings, site, stats
from wavepair.plugins import dense, integration, precision_policy, prefill, sparsity
from wavepair.plugins.sglang_diffusion import layers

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
_built: Counter[tuple[bool, int, int]] = Counter()  # layers, by cross-attention, heads and head dim
_named: Counter[str] = Counter()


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
    layers.take_over()
    impl = type("WavepairImpl", (WavepairImpl,), {"name": name, "stock_backend": stock})
    return type("WavepairBackend", (WavepairBackend,), {"impl": impl})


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
        # Of the layer's call in progress, which `layers` sets.
        self.reached, self.layout = False, layers.Layout()

        self.baseline = self.packed_baseline = integration.OWN_KERNEL
        self.drops_scale = self.stock_is_fp8 = False
        if self.stock_backend.get_enum() is AttentionBackendEnum.AITER:
            with integration.version_guard("sglang"):
                self._read_aiter_settings(num_heads == (others.get("num_kv_heads") or num_heads))
            self.drops_scale = not math.isclose(softmax_scale or head_size**-0.5, head_size**-0.5)

        prefix, cross = others.get("prefix", ""), others.get("is_cross_attention", False)
        asked, density = integration.PRECISION_OF[self.name], settings.density()
        self.sizes, name = (num_heads, head_size), prefix.removesuffix(".impl")
        if (index := precision_policy.layer_index(prefix)) is None:  # as in FLUX and Qwen-Image
            place = _built[cross, num_heads, head_size]
            name = f"{'cross_' * cross}attention_{num_heads}x{head_size}.{place}"
        _built[cross, num_heads, head_size] += 1
        _named[name] += 1
        if _named[name] > 1:  # as in Wan2.2's second transformer, which the guard must judge too
            name = f"#{_named[name]}.{name}"
        self.policy = precision_policy.LayerPolicy(
            name, cross, asked, density, precision_policy.keep_dense()
        )
        self.policy.precision = precision_policy.layer_precision(asked, index, cross)
        _unreported_layers.append((prefix, cross))
        # Equal layers share a handler, so that they can share compiled code.
        traits = self.name, self.drops_scale, self.stock_is_fp8, self.baseline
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
        return self.batched(query, key, value, None, None, scalars)

    def batched(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        given_mask: Tensor | None,
        scalars: tuple[float, bool, float | None, bool],
    ) -> Any:
        """`scalars` are dropout_p, causal, the scale and return_lse."""
        policy = self.policy
        if scalars[-1] and policy.density < 1:
            raise ValueError(sparsity.RING_REFUSAL)
        precision, density = self._now() if policy.varies else (policy.precision, policy.density)
        text = self._text(k) if density < 1 else sparsity.Text()
        if density < 1 and key_mask is not None:
            start, end = self.layout.padding
            if end == k.shape[1]:  # the mask hides only that, so it is kept apart as text is
                text = text._replace(trailing=max(text.trailing, end - start))
            else:
                density = sparsity.density_under(key_mask, given_mask, text, density)
        if not torch.compiler.is_compiling():
            site.enter(policy.name, policy.cross, _step())
        try:
            return dense.attend(self.handler, q, k, v, key_mask, *scalars, precision, density, text)
        finally:
            site.leave()

    def _text(self, k: Tensor) -> sparsity.Text:
        replicated, local_tokens, _ = self.layout
        if any(replicated):
            return sparsity.Text(*replicated)
        if not sparsity.is_joint(*(_built[(cross, *self.sizes)] for cross in (True, False))):
            return sparsity.Text()
        # A text that is not replicated is shared out among the ranks.
        shards = max(1, k.shape[1] // (local_tokens or k.shape[1]))
        ends = -(-_most_text_tokens() // shards)
        return sparsity.Text(ends, ends, local_tokens if shards > 1 else 0)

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
        if self.policy.density < 1:
            raise ValueError(sparsity.RING_REFUSAL)
        stock = self._stock_method("forward_ring_kv_chunk")
        options = {"causal": False, "return_lse": True}
        result = self._attend(query[None], key[None], value[None], options, must=not stock)
        return stock(query, key, value) if result is None else (result[0][0], result[1][0])

    def _ours_or_stock(
        self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], text: Sequence[int]
    ) -> Any:
        """Runs for every layer that equals this one, so it reads nothing of `policy`."""
        self._report()
        if (key_mask := options["key_mask"]) is not None:  # SGLang would have called PyTorch
            out = dense.offer(integration.OWN_KERNEL, q, k, v, options, text)
            return layers.masked_sdpa(q, k, v, key_mask, options) if out is None else out
        return_lse = options["return_lse"]
        if return_lse and not self.stock_backend.supports_ring_rotation():
            return wavepair.flash_attn_func(q, k, v, **options)
        result = dense.offer(self.baseline, q, k, v, options, text)
        return self._stock_forward(q, k, v, return_lse) if result is None else result

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: dict[str, Any],
        must: bool = False,
        baseline: Baseline | None = None,
    ) -> Any:
        """None hands the call back. `must` means that the stock backend has no such call."""
        self.reached = True
        self._report()
        if self.refusal:
            if must:
                raise wavepair.UnsupportedCallError(self.refusal)
            integration.leave_to_framework(self.refusal)
            return None
        precision, density = self._now()
        is_packed = "cu_seqlens_q" in options
        if density < 1 and (must or is_packed):
            stats.warn_once("packed or padded sequences stay dense, as their text is not marked")
            density = 1.0
        options = {
            "softmax_scale": self.softmax_scale,
            "causal": self.causal,
            "dropout_p": self.dropout_p,
            "precision": precision,
            "density": density,
            **options,
        }
        with site.at(self.policy.name, self.policy.cross, _step()):
            if not must:
                text = self._text(k) if density < 1 else sparsity.Text()
                return dense.offer(baseline or self.baseline, q, k, v, options, text)
            if is_packed:
                return wavepair.flash_attn_varlen_func(q, k, v, **options)
            return wavepair.flash_attn_func(q, k, v, **options)

    def _report(self) -> None:
        if _unreported_layers:  # the model is whole by its first call
            asked = integration.PRECISION_OF[self.name]
            precision_policy.report_unmatched(_unreported_layers, asked, settings.density())
            _unreported_layers.clear()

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

    @torch.compiler.disable
    def _now(self) -> tuple[str, float]:
        return self.policy.at(_step())


@torch.compiler.disable
def _most_text_tokens() -> int:
    """Some models add tokens to their prompt, so never fewer than is usual."""
    request = getattr(get_forward_context_or_none(), "forward_batch", None)
    lengths = [sparsity.USUAL_TEXT_TOKENS]
    for name in ("prompt_embeds", "negative_prompt_embeds"):
        given = getattr(request, name, None)
        prompts = given if isinstance(given, list | tuple) else [given]
        lengths += [x.shape[-2] for x in prompts if isinstance(x, Tensor) and x.dim() in (2, 3)]
    return max(lengths)


def _step() -> precision_policy.Step | None:
    context = get_forward_context_or_none()
    timesteps = getattr(getattr(context, "forward_batch", None), "timesteps", None)
    # A captured graph is replayed at every step.
    capturing = integration.is_capturing()
    if timesteps is None or capturing or not isinstance(context.current_timestep, int):
        return None
    return precision_policy.Step(context.current_timestep, len(timesteps))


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
