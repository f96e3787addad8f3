"""Takes over the prefill rows of a vLLM attention layer. Everything else stays as vLLM built it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from wavepair.core import site
from wavepair.plugins import integration, precision_policy, prefill
from wavepair.plugins.vllm import batches, chosen_name, hosts, our_name

with integration.version_guard("vllm"):
    from vllm import envs
    from vllm.compilation import backends as compilation
    from vllm.config import get_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.backend import AttentionType
    from vllm.v1.attention.selector import get_attn_spec_kind

_16_BIT_CACHES = ("auto", "float16", "bfloat16")
_PLAIN_CACHES = (*_16_BIT_CACHES, "fp8", "fp8_e4m3")
_FORWARD = ("layer", "query", "key", "value", "kv_cache", "attn_metadata", "output")


@cache
def take_over(backend: Any) -> None:
    """Extends the layers that vLLM builds from now on. Some fusions test for the exact classes."""
    with integration.version_guard("vllm"):
        impl = backend.get_impl_cls()
        if backend.is_mla():
            from wavepair.plugins.vllm import mla

            mla.take_over(backend)
            return
        if host := hosts.HOSTS.get(impl.__name__):
            integration.require_signature(impl.forward, "self", *_FORWARD)
            batches.watch(backend.get_builder_cls())
        integration.wrap(impl, "__init__", partial(_construct, backend, host))


def _construct(
    backend: Any,
    host: type[hosts.Host] | None,
    init: Callable[..., None],
    impl: Any,
    *rest: Any,
    **named: Any,
) -> None:
    init(impl, *rest, **named)
    if type(impl) is not backend.get_impl_cls():  # a subclass, on its way through this constructor
        return
    with integration.version_guard("vllm"):
        config = get_current_vllm_config()
        name = _name_for(impl, config)
        layer = Layer(name, host(impl), config) if name and host else None
    if name:
        integration.announce("vllm", name, host.name if host else backend.get_name())
        layers = config.model_config.get_total_num_hidden_layers()
        precision_policy.report_unmatched_in_llm(integration.PRECISION_OF[name], layers)
        if layer:
            impl.forward = layer.forward
        else:
            integration.report_refusal(f"no support for vLLM's {backend.get_name()} backend")


def _name_for(impl: Any, config: Any) -> str | None:
    if compilation.model_tag.endswith(("_head", "draft_model")):
        return our_name(config.speculative_config and config.speculative_config.attention_backend)
    windowed = getattr(impl, "sliding_window", None) not in (None, (-1, -1))
    kind = get_attn_spec_kind(False, windowed, getattr(impl, "attn_type", AttentionType.DECODER))
    return chosen_name(config, kind.value)


class Batch(NamedTuple):
    """A batch's prefills as our arguments. Layers with the same window share it."""

    refusal: str | None
    new_keys: dict[str, Any] | None  # None if some request has cached keys
    cached_keys: dict[str, Any]
    seqlens_k: list[int]  # upper bounds of `cached_keys`
    decodes: Any  # metadata, or None if there are none
    gathered: list[Tensor]  # the blocks to gather and their table, once a layer has needed them


class Layer:
    def __init__(self, name: str, host: hosts.Host, config: Any) -> None:
        impl = host.impl
        self.name, self.host, self.stock = name, host, impl.forward
        self.most_sequences = config.scheduler_config.max_num_seqs
        self.most_keys = config.model_config.max_model_len
        self.heads_of_a_key = impl.num_kv_heads, impl.head_size
        self.group = impl.num_heads // impl.num_kv_heads
        self.cache_dtype = impl.kv_cache_dtype
        self.fp8 = current_platform.fp8_dtype()
        attn_type = getattr(impl, "attn_type", AttentionType.DECODER)
        integration.require(impl, "sinks")
        self.is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.gets_new_keys = host.gets_new_keys and impl.kv_sharing_target_layer_name is None
        self.options = {
            "softmax_scale": impl.scale,
            "causal": not self.is_encoder,
            "window_size": impl.sliding_window,
            "softcap": impl.logits_soft_cap,
            "alibi_slopes": impl.alibi_slopes,
        }
        self.left = (impl.sliding_window or (-1, -1))[0]
        self.refusal = prefill.why_untranslatable(
            host.layer_extras()
            | {
                "cross-attention": attn_type == AttentionType.ENCODER_DECODER,
                "context parallelism": impl.dcp_world_size * impl.pcp_world_size > 1,
                "batch invariance": envs.VLLM_BATCH_INVARIANT,
            }
        )
        unreadable = host.why_unreadable() or (
            self.cache_dtype not in _PLAIN_CACHES and f"a cache in {self.cache_dtype}"
        )
        self.cache_refusal = unreadable and f"no support for {unreadable}"

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
        **extras: Any,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            extras |= {"output_scale": output_scale, "output_block_scale": output_block_scale}
        if "precision" not in self.options:  # only now is the layer's name known
            index = precision_policy.layer_index(layer.layer_name)
            asked = integration.PRECISION_OF[self.name]
            self.options["precision"] = precision_policy.layer_precision(asked, index)

        if attn_metadata is None:
            self._show_workspace(query)
        elif prefills := batches.prefills_of(attn_metadata):
            read = vars(attn_metadata).setdefault("wavepair_batches", {})
            if (batch := read.get(self.left)) is None:
                batch = read[self.left] = self._read(attn_metadata, prefills, kv_cache)
            refusal = self.refusal or batch.refusal or prefill.why_untranslatable(extras)
            if refusal:
                integration.leave_to_framework(refusal)
            else:
                with site.at(layer.layer_name):
                    done = self._attend(layer, query, key, value, kv_cache, output, batch, prefills)
                if done and batch.decodes is None:
                    return output
                attn_metadata = batch.decodes if done else attn_metadata
        return self.stock(layer, query, key, value, kv_cache, attn_metadata, output, **extras)

    def _read(self, metadata: Any, prefills: batches.Prefills, kv_cache: Tensor) -> Batch:
        requests, tokens = prefills.requests, prefills.tokens
        starts = metadata.query_start_loc[requests.start : requests.stop + 1]
        starts = starts - tokens.start if tokens.start else starts
        longest = max(prefills.seqlens_q)
        queries = {"cu_seqlens_q": starts, "max_seqlen_q": longest}
        new_keys = queries | {"cu_seqlens_k": starts, "max_seqlen_k": longest}
        seqlens_k = prefills.seqlens_k
        cached_keys = queries | {"max_seqlen_k": max(seqlens_k)}
        if not self.is_encoder:
            cached_keys["cu_seqlens_k"] = prefill.starts_of(metadata.seq_lens[requests])
            cached_keys["block_table"] = metadata.block_table[requests]
            if self.left >= 0 and not self.cache_refusal:
                window = self.left, kv_cache.shape[2]
                cached_keys |= prefill.within_window(cached_keys, *window)
                most = (prefill.most_in_window(new, *window) for new in prefills.seqlens_q)
                seqlens_k = list(map(min, seqlens_k, most))
        extras = {
            # A graph would replay this batch's lengths for every later one.
            "a prefill inside a full graph": prefills.for_graph or integration.is_capturing(),
            "a decoder that is not causal": not self.is_encoder and metadata.causal is not True,
        }
        return Batch(
            prefill.why_untranslatable(extras | self.host.batch_extras(metadata)),
            new_keys if self.is_encoder or prefills.seqlens_k == prefills.seqlens_q else None,
            cached_keys,
            seqlens_k,
            self.host.decodes(metadata, prefills) if requests.start else None,
            [],
        )

    def _attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,  # None, like `value`, if the model has written them to the cache
        value: Tensor,
        kv_cache: Tensor,
        output: Tensor,
        batch: Batch,
        prefills: batches.Prefills,
    ) -> bool:
        """Whether the prefill rows of `output` have been written."""
        rows = prefills.tokens
        q, baseline = query[rows], self.host.baseline
        options = self.options | {"out": output[rows], "sinks": self._sinks()}
        if q.itemsize == 1:
            options["q_descale"] = layer._q_scale
        if batch.new_keys and key is not None and (self.gets_new_keys or self.is_encoder):
            options |= batch.new_keys
            return integration.attend(baseline, q, key[rows], value[rows], options) is not None

        if self.cache_refusal:
            integration.leave_to_framework(self.cache_refusal)
            return False
        options |= batch.cached_keys
        dtype = kv_cache.dtype
        if kv_cache.itemsize == 1:
            dtype = self.fp8
            options |= {"k_descale": layer._k_scale, "v_descale": layer._v_scale}
        if self.host.must_gather:
            page = kv_cache.new_empty((1, kv_cache.shape[2], *self.heads_of_a_key), dtype=dtype)
            if not integration.accepts(baseline, q, page, page, options):
                return False
            size = 2 * page.nbytes * sum(_block_counts(batch, page))
            lengths = prefills.seqlens_q, batch.seqlens_k
            source = f"{self.host.name}'s cache"
            if refusal := prefill.why_not_gather(source, size, self.group, *lengths):
                integration.leave_to_framework(refusal)
                return False
            blocks, options["block_table"] = batch.gathered or _list_blocks(batch, page)
            k, v = self.host.gather(kv_cache, blocks)
        else:
            k, v = self.host.pages(kv_cache)
        if k.dtype != dtype:
            k, v = k.view(dtype), v.view(dtype)
        return integration.attend(baseline, q, k, v, options) is not None

    def _sinks(self) -> Tensor | None:
        return prefill.sinks_of(self.host.impl.sinks)

    def _show_workspace(self, query: Tensor) -> None:
        """vLLM sizes its cache by the peak memory of a pass that has no metadata."""
        if self.refusal or self.cache_refusal or self.is_encoder:
            return
        dtype = query.dtype if self.cache_dtype in _16_BIT_CACHES else self.fp8
        page = query.new_empty((1, 16, *self.heads_of_a_key), dtype=dtype)
        sequences, keys = min(self.most_sequences, len(query)), self.most_keys
        if self.left >= 0:
            keys = min(keys, prefill.most_in_window(len(query), self.left, 16))
        options = self.options | {"sinks": self._sinks()}
        size = prefill.workspace_bytes(self.host.baseline, query, page, sequences, keys, options)
        if size is not None:
            if self.host.must_gather:
                gathered = 2 * page.nbytes * sequences * -(-keys // 16)
                size += min(gathered, prefill.MOST_GATHERED_BYTES)
            query.new_empty(size, dtype=torch.uint8)


def _block_counts(batch: Batch, page: Tensor) -> list[int]:
    return [-(-keys // page.shape[1]) for keys in batch.seqlens_k]


def _list_blocks(batch: Batch, page: Tensor) -> list[Tensor]:
    """The prefills' blocks end to end, and the block table that finds them in that list."""
    counts, table = _block_counts(batch, page), batch.cached_keys["block_table"]
    blocks = torch.cat([row[:count] for row, count in zip(table, counts, strict=True)])
    places = torch.arange(len(blocks), dtype=torch.int32, device=table.device)
    batch.gathered.extend([blocks, pad_sequence(list(places.split(counts)), batch_first=True)])
    return batch.gathered
