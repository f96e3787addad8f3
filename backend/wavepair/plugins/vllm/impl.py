"""Splits a vLLM attention call: its prefill rows come here, and its decode rows stay with vLLM."""

from typing import Any, NamedTuple

from torch import Tensor

from wavepair.plugins import control, hosting, prefill

_PLAIN_CACHES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")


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


class PrefillImpl:
    """Mixed into one of vLLM's attention implementations, ahead of it."""

    name = "wavepair"
    metadata_fields = ("num_actual_tokens", "query_start_loc", "seq_lens", "block_table", "causal")
    extends: str
    # Set by the host's constructor.
    scale: float
    sliding_window: tuple[int, int]
    logits_soft_cap: float
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    kv_cache_dtype: str

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        with hosting.seam("vllm"):
            hosting.require(self, "scale", "sliding_window", "logits_soft_cap", "sinks")
        hosting.announce("vllm", self.name, self.extends)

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
        if attn_metadata is not None:  # it is None while vLLM measures memory
            call = Forward(layer, query, key, value, kv_cache, output)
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
        extras |= {
            "a sliding window": self.sliding_window != (-1, -1),
            "a soft cap": self.logits_soft_cap,
            "ALiBi": self.alibi_slopes,
            "sinks": self.sinks,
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
        index = control.layer_index(call.layer.layer_name)
        served = prefill.attend(
            q,
            k,
            v,
            max_seqlen_q=rows.max_queries,
            max_seqlen_k=rows.max_keys,
            softmax_scale=self.scale,
            causal=True,
            precision=control.layer_precision(hosting.PRECISION_OF[self.name], index),
            out=call.output[rows.tokens],
            **options,
        )
        return served is not None
