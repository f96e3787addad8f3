"""SGLang's own budget for its KV cache, with and without our workspace."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.runtime_context import get_context

from wavepair.plugins import integration, sglang_llm
from wavepair.plugins.sglang_llm import memory

STOCK = KVCacheConfigurator._profile_available_bytes


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setattr(KVCacheConfigurator, "_profile_available_bytes", STOCK)
    memory.count_workspace.cache_clear()
    for module in (kv_cache_configurator, memory):
        monkeypatch.setattr(
            module, "get_parallel", lambda: mock.Mock(attn_tp_size=1, launch_world_size=1)
        )
    monkeypatch.setattr(kv_cache_configurator, "get_available_gpu_memory", lambda *x, **y: 64)


def mebibytes_taken(name, host, dim=128, mla=False, **flags):
    """From the cache of a model with 16 heads on 2, and a context of 32K."""
    model = mock.Mock(context_len=1 << 15, head_dim=dim, is_multimodal=False)
    model.configure_mock(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    model.get_num_attention_heads.return_value, model.get_num_kv_heads.return_value = 16, 2
    cache = mock.Mock(model_config=model, mambaish_config=None, is_draft_worker=False)
    cache.configure_mock(model_dtype=torch.bfloat16, kv_cache_dtype=torch.bfloat16)
    cache.use_mla_backend, cache._dflash_draft_kv_ring_bytes.return_value = mla, 0
    flags = {"chunked_prefill_size": 8192, "max_running_requests": 8} | flags
    graphs = {"mem_fraction_static": 0.9, "cuda_graph_config": mock.Mock()}
    with get_context().override_server_args(attention_backend=host, **flags, **graphs):
        sglang_llm._start_scheduler(mock.Mock(), None, SimpleNamespace(attention_backend=name))
        return STOCK(cache, 64) - KVCacheConfigurator._profile_available_bytes(cache, 64) >> 20


@pytest.mark.parametrize(
    ("host", "options", "mebibytes"),
    [
        ("aiter", {}, 128),
        ("aiter", {"max_running_requests": None}, 512),
        ("aiter", {"chunked_prefill_size": -1}, 128),
        ("aiter", {"mla": True}, 160),
        ("triton", {}, 128 + 384),
    ],
)
def test_the_cache_leaves_room_for_our_workspace(host, options, mebibytes):
    """Up to 100 MiB more are for the partial results of tiles whose keys are split."""
    assert mebibytes <= mebibytes_taken("wavepair_fp8", host, **options) <= mebibytes + 100


def test_the_cache_is_whole_where_no_call_would_be_ours(monkeypatch):
    assert mebibytes_taken("aiter", "aiter") == 0
    assert mebibytes_taken("wavepair_fp8", "dsa") == 0
    assert mebibytes_taken("wavepair_fp8", "triton", dim=320) == 0
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")
    assert mebibytes_taken("wavepair_fp8", "triton") == 0


def test_a_moved_budget_fails_at_start_up(monkeypatch):
    monkeypatch.delattr(KVCacheConfigurator, "_profile_available_bytes")
    with pytest.raises(integration.IncompatibleFrameworkError, match="_profile_available_bytes"):
        mebibytes_taken("wavepair", "aiter")
