"""Takes our workspace out of the memory that SGLang gives to its KV cache.

SGLang runs no profiling pass: the cache gets whatever is free, less a share that it keeps for
activations of its own.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from wavepair.core import stats
from wavepair.plugins import integration, prefill
from wavepair.plugins.sglang_llm import kernels

with integration.version_guard("sglang"):
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
    from sglang.srt.runtime_context import attention_backends, get_parallel, get_schedule


@cache
def count_workspace(precision: str) -> None:
    with integration.version_guard("sglang"):
        integration.wrap(KVCacheConfigurator, "_profile_available_bytes", partial(_less, precision))


def _less(precision: str, profile: Callable[..., int], cache: Any, *rest: Any, **named: Any) -> int:
    available = profile(cache, *rest, **named)
    with integration.version_guard("sglang"):
        size = workspace_bytes(cache, precision)
    if size >= available:
        stats.warn_once(f"the KV cache is too small to give up {size >> 20} MiB for our workspace")
        return available
    if size:
        stats.logger.info("wavepair: the KV cache leaves %d MiB for our workspace", size >> 20)
    return available - size


def workspace_bytes(cache: Any, precision: str) -> int:
    """Of the largest prefill that this launch allows. `cache` is a `KVCacheConfigurator`."""
    (host, _), schedule, model = attention_backends(), get_schedule(), cache.model_config
    ranks, keys = get_parallel().attn_tp_size, model.context_len
    if cache.is_draft_worker or host not in kernels.HOSTS:
        return 0
    heads, queries = model.get_num_attention_heads(ranks), schedule.chunked_prefill_size or 0
    if queries <= 0:  # prompts are not chunked
        queries = max(keys, schedule.max_prefill_tokens)
    if cache.use_mla_backend:
        dims = model.qk_nope_head_dim + model.qk_rope_head_dim, model.v_head_dim
        return prefill.mla_workspace_bytes(cache.model_dtype, heads, dims, queries, keys, precision)

    # The aiter host gives a cache and queries of one type, and the triton host a 16-bit copy.
    q_dtype = cache.kv_cache_dtype if host == "aiter" else cache.model_dtype
    kv_dtype = cache.model_dtype if host == "triton" else cache.kv_cache_dtype
    q = prefill.placeholder(q_dtype, queries, heads, model.head_dim)
    page = prefill.placeholder(kv_dtype, 1, 1, model.get_num_kv_heads(ranks), model.head_dim)
    sequences = min(schedule.max_running_requests or queries, queries)
    options = {"causal": True, "precision": precision}
    size = prefill.workspace_bytes(integration.OWN_KERNEL, q, page, sequences, keys, options)
    if size is not None and host == "triton":
        size += min(kernels.joined_bytes(page[0], sequences * keys), prefill.MOST_GATHERED_BYTES)
    return size or 0
