"""vLLM's Triton backend with our prefill, for machines without AITER."""

from dataclasses import dataclass
from typing import Any

from wavepair.plugins import integration
from wavepair.plugins.vllm.impl import Forward, PrefillImpl, Prefills, changed

with integration.version_guard("vllm"):
    from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, max_decode_query_len
    from vllm.v1.attention.backends.triton_attn import (
        TritonAttentionBackend,
        TritonAttentionImpl,
        TritonAttentionMetadata,
        TritonAttentionMetadataBuilder,
    )
    from vllm.v1.attention.backends.utils import split_decodes_and_prefills

    integration.require(TritonAttentionMetadata, *PrefillImpl.metadata_fields)
    integration.require(TritonAttentionMetadata, "mm_prefix_range_tensor", "rswa_prefix_lens")
    integration.require(TritonAttentionMetadataBuilder, "_init_reorder_batch_threshold")


@dataclass(kw_only=True)
class WavepairMetadata(TritonAttentionMetadata):
    """vLLM's wrappers copy a batch field by field, so a plain attribute would be lost."""

    num_decodes: int
    num_prefills: int
    num_decode_tokens: int
    max_decode_len: int


class WavepairBuilder(TritonAttentionMetadataBuilder):
    """Has vLLM put the decodes first, and notes where they end."""

    # That boundary would be frozen into a graph of a mixed batch.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        """A batch of decodes is all the host's, whatever their lengths."""
        return max_decode_query_len(vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *rest: Any, **named: Any
    ) -> WavepairMetadata:
        batch = super().build(common_prefix_len, common_attn_metadata, *rest, **named)
        longest = self.reorder_batch_threshold
        decodes, prefills, tokens, _ = split_decodes_and_prefills(common_attn_metadata, longest)
        return WavepairMetadata(
            **vars(batch),
            num_decodes=decodes,
            num_prefills=prefills,
            num_decode_tokens=tokens,
            max_decode_len=longest,
        )


class WavepairImpl(PrefillImpl, TritonAttentionImpl):
    extends = "TRITON_ATTN"

    def serve_prefills(self, call: Forward, batch: Any, extras: dict[str, Any]) -> Any:
        decodes, decode_tokens = batch.num_decodes, batch.num_decode_tokens
        if batch.num_prefills == 0:
            return batch
        extras |= {
            "encoder or cross-attention": self.attn_type != AttentionType.DECODER,
            "bidirectional image tokens": batch.mm_prefix_range_tensor,
            "a window with a kept prefix": batch.rswa_prefix_lens,
            "chunked local attention": self.chunk_lookback >= 0,
        }
        if self.attn_type != AttentionType.DECODER:
            cache = None  # an encoder has none
        else:
            pages = call.kv_cache.transpose(1, 2)  # keys, then values, along the last axis
            if pages.element_size() == 1:
                pages = pages.view(self.fp8_dtype)
            cache = pages[..., : self.head_size], pages[..., self.head_size :]
        rows = Prefills(
            slice(decodes, decodes + batch.num_prefills),
            slice(decode_tokens, batch.num_actual_tokens),
            batch.max_query_len,
            batch.max_seq_len,
        )
        if not self.attend(call, batch, rows, cache, extras):
            return batch
        if decodes == 0:
            return None
        return changed(
            batch,
            num_actual_tokens=decode_tokens,
            max_query_len=batch.max_decode_len,
            query_start_loc=batch.query_start_loc[: decodes + 1],
            seq_lens=batch.seq_lens[:decodes],
            block_table=batch.block_table[:decodes],
        )


class WavepairFp8Impl(WavepairImpl):
    name = "wavepair_fp8"


class WavepairBackend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[WavepairImpl]:
        return WavepairImpl

    @staticmethod
    def get_builder_cls() -> type[WavepairBuilder]:
        return WavepairBuilder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False


class WavepairFp8Backend(WavepairBackend):
    @staticmethod
    def get_impl_cls() -> type[WavepairImpl]:
        return WavepairFp8Impl
