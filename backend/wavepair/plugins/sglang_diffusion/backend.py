"""The backend classes that SGLang diffusion builds its attention layers from."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import wavepair
from wavepair.plugins import integration, precision_policy

with integration.version_guard("sglang"):
    from sglang.multimodal_gen.runtime.layers.attention.backends.attention_backend import (
        AttentionBackend,
        AttentionImpl,
    )
    from sglang.multimodal_gen.runtime.managers.forward_context import get_forward_context_or_none
    from sglang.multimodal_gen.runtime.platforms import AttentionBackendEnum


class WavepairImpl(AttentionImpl):
    name = "wavepair"

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        softmax_scale: float,
        causal: bool = False,
        num_kv_heads: int | None = None,
        prefix: str = "",
        dropout_p: float = 0.0,
        is_cross_attention: bool = False,
        **for_other_backends: Any,
    ) -> None:
        integration.announce("sglang", self.name)
        for name, unset in (("sinks", [None]), ("window_size", [None, (-1, -1)])):
            value = for_other_backends.get(name)
            if isinstance(value, Tensor) or value not in unset:
                raise wavepair.UnsupportedCallError(f"the diffusion plugin does not pass on {name}")
        self.softmax_scale, self.causal, self.dropout_p = softmax_scale, causal, dropout_p
        self.keep = precision_policy.keep_16bit()
        self.precision = precision_policy.layer_precision(
            integration.PRECISION_OF[self.name],
            precision_policy.layer_index(prefix),
            is_cross_attention,
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_metadata: Any = None,
        return_softmax_lse: bool = False,
    ) -> Any:
        options = self._options(self.causal)
        return wavepair.flash_attn_func(query, key, value, return_lse=return_softmax_lse, **options)

    def forward_into(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor | None,
        attn_metadata: Any = None,
    ) -> bool:
        """Without `out`, SGLang only asks whether this would work."""
        if out is None:
            return True
        if out.dtype != query.dtype:
            return False
        wavepair.flash_attn_func(query, key, value, out=out, **self._options(self.causal))
        return True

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
        options = self._options(self.causal)
        if cu_seqlens_host is not None and tuple(cu_seqlens_host) == (0, len(query)):
            return wavepair.flash_attn_func(query[None], key[None], value[None], **options)[0]
        starts = cu_seqlens.to(query.device, torch.int32)
        if cu_seqlens_host is not None:  # some models leave their padding out of `max_seqlen`
            max_seqlen = max(end - start for start, end in pairwise(cu_seqlens_host))
        return wavepair.flash_attn_varlen_func(
            query, key, value, starts, starts, max_seqlen, max_seqlen, **options
        )

    def forward_ring_kv_chunk(
        self, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[T, H, D] in; the output and the [H, T] LSE out."""
        out, lse = wavepair.flash_attn_func(
            query[None], key[None], value[None], return_lse=True, **self._options(causal=False)
        )
        return out[0], lse[0]

    def _options(self, causal: bool) -> dict[str, Any]:
        kept = self.precision == "fp8" and self.keep.has_steps and _step_is_kept(self.keep)
        return {
            "softmax_scale": self.softmax_scale,
            "causal": causal,
            "dropout_p": self.dropout_p,
            "precision": "native" if kept else self.precision,
        }


@torch.compiler.disable
def _step_is_kept(keep: precision_policy.Keep16Bit) -> bool:
    context = get_forward_context_or_none()
    timesteps = getattr(getattr(context, "forward_batch", None), "timesteps", None)
    # A captured graph is replayed at every step.
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if timesteps is None or capturing or not isinstance(context.current_timestep, int):
        return keep.covers_step(None)
    return keep.covers_step(precision_policy.Step(context.current_timestep, len(timesteps)))


class WavepairFp8Impl(WavepairImpl):
    name = "wavepair_fp8"


class WavepairBackend(AttentionBackend):
    impl = WavepairImpl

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


class WavepairFp8Backend(WavepairBackend):
    impl = WavepairFp8Impl
