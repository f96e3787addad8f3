"""Finds the prefills in a vLLM batch. Its decodes come first, and stay with vLLM."""

from collections.abc import Callable
from copy import copy
from dataclasses import make_dataclass
from functools import cache
from typing import Any, NamedTuple

from wavepair.plugins import integration

with integration.version_guard("vllm"):
    from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len
    from vllm.v1.attention.backends.utils import split_decodes_and_prefills

    integration.require(CommonAttentionMetadata, "query_start_loc_cpu", "seq_lens_cpu_upper_bound")
    integration.require_signature(
        split_decodes_and_prefills, "common_attn_metadata", "decode_threshold"
    )


class Prefills(NamedTuple):
    """What the host knows of them, without waiting for the GPU."""

    requests: slice
    tokens: slice
    seqlens_q: list[int]
    seqlens_k: list[int]  # upper bounds
    max_decode_len: int
    for_graph: bool = False


def watch(builder: type) -> None:
    """Makes a metadata builder note a batch's prefills, as `prefills_of` returns them."""
    integration.require_signature(
        builder.build,  # type: ignore[attr-defined]
        *("self", "common_prefix_len", "common_attn_metadata"),
    )
    integration.wrap(builder, "__init__", _put_decodes_first)
    integration.wrap(builder, "build", _build)
    integration.wrap(builder, "build_for_cudagraph_capture", _build_for_graph)


def prefills_of(metadata: Any) -> Prefills | None:
    return getattr(metadata, "wavepair_prefills", None)


def changed(metadata: Any, **fields: Any) -> Any:
    """`dataclasses.replace` fails on vLLM's metadata subclasses, whose constructors differ."""
    result = copy(metadata)
    vars(result).update(fields)
    return result


def _put_decodes_first(init: Callable[..., None], builder: Any, *rest: Any, **named: Any) -> None:
    """vLLM's newer model runner always does. The older one does if a builder asks."""
    init(builder, *rest, **named)
    if builder.reorder_batch_threshold is None and not integration.is_switched_off():
        builder.reorder_batch_threshold = max_decode_query_len(builder.vllm_config)


def _build(
    build: Callable[..., Any],
    builder: Any,
    common_prefix_len: int,
    common_attn_metadata: Any,
    *rest: Any,
    **named: Any,
) -> Any:
    common = common_attn_metadata
    metadata = build(builder, common_prefix_len, common, *rest, **named)
    longest = builder.reorder_batch_threshold or max_decode_query_len(builder.vllm_config)
    decodes, prefills, decode_tokens, _ = split_decodes_and_prefills(common, longest)
    if prefills and prefills_of(metadata) is None:
        requests = slice(decodes, decodes + prefills)
        bounds = common.seq_lens_cpu_upper_bound
        metadata.__class__ = _with_prefills(metadata.__class__)
        metadata.wavepair_prefills = Prefills(
            requests,
            slice(decode_tokens, common.num_actual_tokens),
            common.query_start_loc_cpu.diff()[requests].tolist(),
            [common.max_seq_len] * prefills if bounds is None else bounds[requests].tolist(),
            longest,
        )
    return metadata


def _build_for_graph(build: Callable[..., Any], *rest: Any, **named: Any) -> Any:
    metadata = build(*rest, **named)
    if prefills := prefills_of(metadata):
        metadata.wavepair_prefills = prefills._replace(for_graph=True)
    return metadata


@cache
def _with_prefills(metadata: type) -> type:
    """vLLM's wrappers copy metadata field by field, so a plain attribute would be lost."""
    return make_dataclass(metadata.__name__, [("wavepair_prefills", Any, None)], bases=(metadata,))
