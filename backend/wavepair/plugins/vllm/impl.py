"""Splits a vLLM attention call: its prefill rows come here, and its decode rows stay with vLLM."""

from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wavepair.plugins import integration, precision_policy, prefill

with integration.version_guard("vllm"):
    from vllm.config import get_current_vllm_config

_16_BIT_CACHES = ("auto", "float16", "bfloat16")
_PLAIN_CACHES = (*_16_BIT_CACHES, "fp8", "fp8_e4m3")


class Forward(NamedTuple):
    layer: Any
    query: Tensor
    key: Tensor  # None, like `value`, if the model has written them to the cache itself
    value: Tensor
    kv_cache: Tensor
    output: Tensor


class Prefills(NamedTuple):
    requests: slice
    tokens: slice
    max_queries: int
    max_keys: int


def changed(batch: Any, **fields: Any) -> Any:
    """`dataclasses.replace` fails on vLLM's metadata subclasses, whose constructors differ."""
    result = copy(batch)
    for name, value in fields.items():
        setattr(result, name, value)
    return result


class PrefillImpl:
    """Mixed into one of vLLM's attention implementations, ahead of it."""

    name = "wavepair"
    metadata_fields = ("num_actual_tokens", "query_start_loc", "seq_lens", "block_table", "causal")
    extends: str
    # Set by the host's constructor.
    scale: float
    num_kv_heads: int
    sliding_window: tuple[int, int]
    logits_soft_cap: float
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    kv_cache_dtype: str

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        with integration.version_guard("vllm"):
            integration.require(self, "scale", "sliding_window", "logits_soft_cap", "sinks")
            config = get_current_vllm_config()
            self._most_sequences = config.scheduler_config.max_num_seqs
            self._most_keys = config.model_config.max_model_len
        integration.announce("vllm", self.name, self.extends)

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
        extras |= {"output_scale": output_scale, "output_block_scale": output_block_scale}
        call = Forward(layer, query, key, value, kv_cache, output)
        if attn_metadata is None:
            self._show_workspace(call)
        else:
            attn_metadata = self.serve_prefills(call, attn_metadata, dict(extras))
            if attn_metadata is None:
                return output
        stock = super().forward  # type: ignore[misc]
        return stock(layer, query, key, value, kv_cache, attn_metadata, output, **extras)

    def serve_prefills(self, call: Forward, batch: Any, extras: dict[str, Any]) -> Any:
        """Returns the metadata of what is left for the host to do, or None if nothing is."""
        raise NotImplementedError

    def attend(
        self,
        call: Forward,
        batch: Any,
        rows: Prefills,
        cache: tuple[Tensor, Tensor] | None,
        extras: dict[str, Any],
    ) -> bool:
        """Whether the rows were served. Without `cache`, their only keys are their own."""
        extras |= self._layer_extras() | {
            "attention that is not causal": batch.causal is not True,
            "this kv_cache_dtype": cache is not None and self.kv_cache_dtype not in _PLAIN_CACHES,
        }
        if prefill.left_to_framework(extras):
            return False
        q = call.query[rows.tokens]
        starts = batch.query_start_loc[rows.requests.start : rows.requests.stop + 1]
        options = {"cu_seqlens_q": starts - rows.tokens.start}
        if cache is None:
            k, v = call.key[rows.tokens], call.value[rows.tokens]
            options["cu_seqlens_k"] = options["cu_seqlens_q"]
        else:
            k, v = cache
            options["cu_seqlens_k"] = prefill.starts_of(batch.seq_lens[rows.requests])
            options["block_table"] = batch.block_table[rows.requests]
        for name, x in (("q", q), ("k", k), ("v", v)):
            if x.element_size() == 1:
                options[f"{name}_descale"] = getattr(call.layer, f"_{name}_scale")
        served = prefill.attend(
            q,
            k,
            v,
            max_seqlen_q=rows.max_queries,
            max_seqlen_k=rows.max_keys,
            softmax_scale=self.scale,
            causal=True,
            precision=self._precision(call.layer),
            out=call.output[rows.tokens],
            **options,
        )
        return served is not None

    def _layer_extras(self) -> dict[str, Any]:
        return {
            "a sliding window": self.sliding_window != (-1, -1),
            "a soft cap": self.logits_soft_cap,
            "ALiBi": self.alibi_slopes,
            "sinks": self.sinks,
        }

    def _precision(self, layer: Any) -> str:
        index = precision_policy.layer_index(layer.layer_name)
        return precision_policy.layer_precision(integration.PRECISION_OF[self.name], index)

    def _show_workspace(self, call: Forward) -> None:
        """vLLM sizes its cache by the peak memory of a pass that has no metadata."""
        quantizes = self._precision(call.layer) == "fp8" and self.kv_cache_dtype in _16_BIT_CACHES
        if quantizes and not prefill.asked_for(self._layer_extras()):
            size = prefill.gathered_bytes(
                call.query, self.num_kv_heads, self._most_sequences, self._most_keys
            )
            call.query.new_empty(size, dtype=torch.uint8)
