"""What differs between the vLLM backends whose prefill we take over: mostly the KV cache's layout.

Each class is named as the implementation that it adapts, and holds one layer's.
"""

from typing import Any

import torch
from torch import Tensor

from wavepair.plugins import integration
from wavepair.plugins.vllm.batches import Prefills, changed

with integration.version_guard("vllm"):
    from vllm._aiter_ops import rocm_aiter_ops


class Host:
    """The defaults suit a backend that reads every key from a cache, [blocks, Hkv, tokens, 2D]."""

    name: str
    baseline = integration.OWN_KERNEL
    attributes: tuple[str, ...] = ()  # of the implementation, checked at start-up
    # With a fused RoPE and cache write, only a backend that reads the new keys is given them.
    gets_new_keys = False
    must_gather = False

    def __init__(self, impl: Any) -> None:
        integration.require(impl, *self.attributes)
        self.impl = impl

    def layer_extras(self) -> dict[str, Any]:
        """Options that our functions have no argument for."""
        return {}

    def batch_extras(self, metadata: Any) -> dict[str, Any]:
        return {}

    def why_unreadable(self) -> str | None:
        return None

    def pages(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """Keys and values, each [blocks, tokens, Hkv, D]."""
        return kv_cache.transpose(1, 2).split_with_sizes([self.impl.head_size] * 2, -1)

    def gather(self, kv_cache: Tensor, blocks: Tensor) -> tuple[Tensor, ...]:
        """In place of `pages`, if `must_gather`: a copy of the listed blocks."""
        raise NotImplementedError

    def decodes(self, metadata: Any, prefills: Prefills) -> Any:
        """The metadata of the batch without its prefills."""
        count = prefills.requests.start
        return changed(
            metadata,
            num_actual_tokens=prefills.tokens.start,
            max_query_len=prefills.max_decode_len,
            query_start_loc=metadata.query_start_loc[: count + 1],
            seq_lens=metadata.seq_lens[:count],
            block_table=metadata.block_table[:count],
        )


class TritonAttentionImpl(Host):
    name = "TRITON_ATTN"
    attributes = ("chunk_lookback", "use_alibi_sqrt")

    def layer_extras(self) -> dict[str, Any]:
        return {
            "chunked local attention": self.impl.chunk_lookback >= 0,
            "ALiBi by the distance's square root": self.impl.use_alibi_sqrt,
        }

    def batch_extras(self, metadata: Any) -> dict[str, Any]:
        return {
            "bidirectional image tokens": metadata.mm_prefix_range_tensor,
            "a window with a kept prefix": metadata.rswa_prefix_lens,
        }


class RocmAiterUnifiedAttentionImpl(Host):
    name = "ROCM_AITER_UNIFIED_ATTN"
    attributes = ("_shuffle_kv_layout",)

    def why_unreadable(self) -> str | None:
        return "a shuffled cache" if self.impl._shuffle_kv_layout else None


class AiterFlashAttentionImpl(Host):
    name = "ROCM_AITER_FA"
    baseline = integration.AITER_DEFAULT
    gets_new_keys = True

    def __init__(self, impl: Any) -> None:
        from vllm.v1.attention.backends.rocm_aiter_fa import AiterFlashAttentionMetadata

        super().__init__(impl)
        integration.require(AiterFlashAttentionMetadata, "num_extends", "num_prefills")
        self.shuffled = rocm_aiter_ops.is_shuffle_kv_cache_enabled()

    def why_unreadable(self) -> str | None:
        return "a shuffled cache" if self.shuffled else None

    def decodes(self, metadata: Any, prefills: Prefills) -> Any:
        return changed(metadata, num_extends=0, num_prefills=0)


class RocmAttentionImpl(Host):
    """vLLM's default. Its decode kernel wants a cache in which no key or value is contiguous.

    With x elements to 16 bytes, a block's keys are [Hkv, D/x, tokens, x]. Its values are
    [Hkv, D, tokens], or [Hkv, tokens/x, D, x] once a fusion has interleaved them.
    """

    name = "ROCM_ATTN"
    attributes = ("_use_interleaved_v_cache",)
    gets_new_keys = True
    must_gather = True

    def gather(self, kv_cache: Tensor, blocks: Tensor) -> tuple[Tensor, ...]:
        heads, dim = self.impl.num_kv_heads, self.impl.head_size
        total, _, tokens, _ = kv_cache.shape  # [blocks, 2, tokens, Hkv * D], in name only
        x = 16 // kv_cache.itemsize
        run = x if self.impl._use_interleaved_v_cache else tokens
        sides = (
            kv_cache[:, 0].view(total, heads, dim // x, tokens, x).permute(0, 3, 1, 2, 4),
            kv_cache[:, 1].view(total, heads, tokens // run, dim, run).permute(0, 2, 4, 1, 3),
        )
        copies = kv_cache.new_empty((2, len(blocks), tokens, heads, dim)).unbind()
        for side, into in zip(sides, copies, strict=True):
            torch.index_select(side, 0, blocks, out=into.view(-1, *side.shape[1:]))
        return copies


HOSTS = {host.__name__: host for host in Host.__subclasses__()}
