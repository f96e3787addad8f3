"""vLLM's Triton backend with our prefill, for machines without AITER."""

from dataclasses import replace
from typing import Any

from wavepair.plugins import hosting
from wavepair.plugins.vllm.impl import Forward, PrefillImpl, Prefills

with hosting.seam("vllm"):
    from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
    from vllm.v1.attention.backends.triton_attn import (
        TritonAttentionBackend,
        TritonAttentionImpl,
        TritonAttentionMetadata,
        TritonAttentionMetadataBuilder,
    )
    from vllm.v1.attention.backends.utils import split_decodes_and_prefills

    hosting.require(TritonAttentionMetadata, *PrefillImpl.metadata_fields)
    hosting.require(TritonAttentionMetadata, "mm_prefix_range_tensor", "rswa_prefix_lens")
    hosting.require(TritonAttentionMetadataBuilder, "_init_reorder_batch_threshold")


class WavepairBuilder(TritonAttentionMetadataBuilder):
    """Has vLLM put the decodes first, and notes where they end."""

    # That boundary would be frozen into a graph of a mixed batch.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *rest: Any, **named: Any
    ) -> Any:
        batch = super().build(common_prefix_len, common_attn_metadata, *rest, **named)
        batch.split = split_decodes_and_prefills(common_attn_metadata, self.reorder_batch_threshold)
        return batch


class WavepairImpl(PrefillImpl, TritonAttentionImpl):
    extends = "TRITON_ATTN"

    def serve_prefills(self, call: Forward, batch: Any, extras: dict[str, Any]) -> Any:
        decodes, prefills, decode_tokens, _ = batch.split
        if prefills == 0:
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
            slice(decodes, decodes + prefills),
            slice(decode_tokens, batch.num_actual_tokens),
            batch.max_query_len,
            batch.max_seq_len,
        )
        if not self.attend(call, batch, rows, cache, extras):
            return batch
        if decodes == 0:
            return None
        return replace(
            batch,
            num_actual_tokens=decode_tokens,
            max_query_len=decode_tokens - decodes + 1,  # each has at least one token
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
