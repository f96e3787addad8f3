"""vLLM's AITER backend with our prefill. Its metadata, cache, decode and graphs are inherited."""

from typing import Any

from wavepair.plugins import integration
from wavepair.plugins.vllm.impl import Forward, PrefillImpl, Prefills, changed

with integration.version_guard("vllm"):
    from vllm.v1.attention.backends.rocm_aiter_fa import (
        AiterFlashAttentionBackend,
        AiterFlashAttentionImpl,
        AiterFlashAttentionMetadata,
        rocm_aiter_ops,
    )

    integration.require(AiterFlashAttentionImpl, "_split_kv_cache")
    integration.require(rocm_aiter_ops, "is_shuffle_kv_cache_enabled")
    integration.require(AiterFlashAttentionMetadata, *PrefillImpl.metadata_fields)
    integration.require(AiterFlashAttentionMetadata, "num_decodes", "num_extends", "num_prefills")
    integration.require(AiterFlashAttentionMetadata, "extend_metadata", "prefill_metadata")


class WavepairImpl(PrefillImpl, AiterFlashAttentionImpl):
    extends = "ROCM_AITER_FA"

    def serve_prefills(self, call: Forward, batch: Any, extras: dict[str, Any]) -> Any:
        """The batch's order is decodes, extends (prefills over cached tokens), then prefills."""
        parts = [part for part in (batch.extend_metadata, batch.prefill_metadata) if part]
        if not parts:
            return batch
        has_own_keys = call.key is not None and self.kv_sharing_target_layer_name is None
        rows = Prefills(
            slice(batch.num_decodes, batch.num_decodes + batch.num_extends + batch.num_prefills),
            slice(batch.num_decode_tokens, batch.num_actual_tokens),
            max(part.max_query_len for part in parts),
            max(part.max_seq_len for part in parts),
        )
        cache = None
        if batch.num_extends > 0 or not has_own_keys:
            cache = self._split_kv_cache(call.kv_cache, use_typed=True)
            extras["a shuffled cache"] = rocm_aiter_ops.is_shuffle_kv_cache_enabled()
        if not self.attend(call, batch, rows, cache, extras):
            return batch
        return changed(batch, num_extends=0, num_prefills=0) if batch.num_decodes else None


class WavepairFp8Impl(WavepairImpl):
    name = "wavepair_fp8"


class WavepairBackend(AiterFlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[WavepairImpl]:
        return WavepairImpl


class WavepairFp8Backend(AiterFlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[WavepairImpl]:
        return WavepairFp8Impl
