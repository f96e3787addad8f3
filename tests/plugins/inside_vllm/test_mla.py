"""vLLM's prefill for latent attention, on the backends that its ROCm platform chooses."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from aiter.ops import mha
from vllm._aiter_ops import rocm_aiter_ops
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.backends.mla.prefill import selector as prefill_selector
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm_on_cpu.device import rocm

import wavepair
from tests.plugins.batches import starts
from tests.plugins.inside_vllm import engine
from tests.plugins.inside_vllm.engine import SCALE
from tests.support import reference
from tests.support.reference import relative_error
from wavepair.plugins.vllm import mla

BF16_ROUNDING = 4e-3
FP8_ERROR = 0.08


@pytest.fixture(params=["ROCM_AITER_FA", "FLASH_ATTN"])
def host(request, monkeypatch):
    """The second is what ROCm gets without VLLM_ROCM_USE_AITER=1."""
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setattr(rocm_aiter_ops, "is_enabled", lambda: request.param == "ROCM_AITER_FA")
    on_rocm = {
        "is_flash_attn_varlen_func_available": lambda: True,
        "compile_flash_attn_varlen_func_from_specs": None,
        "flash_attn_varlen_func": mha.flash_attn_varlen_func,
    }
    for name, value in on_rocm.items():
        monkeypatch.setattr(fa_utils, name, value, raising=False)
    for name in ("is_rocm", "is_cpu", "get_mla_prefill_backend_cls", "get_device_capability"):
        monkeypatch.setattr(current_platform, name, getattr(rocm().RocmPlatform(), name))
    prefill_selector._auto_select_mla_prefill_backend.cache_clear()
    mha.calls.clear()
    return request.param


def prefill_backend(**attention):
    config = engine.configuration(**attention)
    config.model_config.hf_text_config = SimpleNamespace(
        qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128
    )
    with engine.loading(config):
        selector.get_attn_backend(576, torch.bfloat16, "auto", use_mla=True, num_heads=16)
        chosen = prefill_selector.get_mla_prefill_backend(config)
        backend = chosen(2, SCALE, 512, 128, 64, 128, config).clone()
    backend.prepare_metadata(SimpleNamespace(query_start_loc=starts([70]), max_query_len=70))
    return backend


def inputs(keys):
    q, k, v = reference.normal_inputs(70, keys, heads=2, dim=192)
    return q, k, v[..., 64:]


@pytest.mark.parametrize("flag", ["backend", "mla_prefill_backend"])
def test_new_and_cached_tokens_reach_the_fp8_kernel(monkeypatch, served_by, precisions, host, flag):
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    backend = prefill_backend(**{flag: "wavepair_fp8"})
    assert backend.get_name() == host
    chunk = SimpleNamespace(cu_seq_lens=starts([40]), max_seq_len=40)
    vars(chunk).update(vars(backend._prefill_metadata))
    with served_by(hip=2):
        new = backend.run_prefill_new_tokens(*(x[0] for x in inputs(70)), return_softmax_lse=True)
        cached = backend.run_prefill_context_chunk(chunk, *(x[0] for x in inputs(40)))
    assert precisions() == "88"
    for (out, lse), keys, causal in ((new, 70, True), (cached, 40, False)):
        exact, exact_lse = reference.attention(*inputs(keys), SCALE, causal)
        assert relative_error(out[..., :128], exact[0]) < FP8_ERROR
        assert relative_error(lse, exact_lse[0]) < FP8_ERROR


@pytest.mark.parametrize(("setting", "path"), [("hip", "hip"), ("aiter", "framework")])
def test_16_bits_are_ours_unless_switched_off(monkeypatch, served_by, host, setting, path):
    monkeypatch.setenv("WAVEPAIR_PATH", setting)
    backend = prefill_backend(backend="wavepair")
    with served_by(**{path: 1}):
        out = backend.run_prefill_new_tokens(*(x[0] for x in inputs(70)), return_softmax_lse=False)
    exact = reference.attention(*inputs(70), SCALE, causal=True)[0]
    assert relative_error(out[..., :128], exact[0]) < BF16_ROUNDING


def test_only_a_chosen_layer_stays_in_16_bits(monkeypatch, host, precisions, sites):
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", "layer=3")
    backend, names = prefill_backend(backend="wavepair_fp8"), ["layers.2.attn", "layers.3.attn"]
    assert MLAAttention.forward_impl.__wrapped__
    for name in names:
        mla._name_layer(
            lambda layer: backend.run_prefill_new_tokens(*(x[0] for x in inputs(70)), False),
            SimpleNamespace(layer_name=name),
        )
    assert precisions() == "8-" and [site.layer for site in sites] == names


def bare_layer(monkeypatch, config, **members):
    """AITER's MLA implementation as vLLM chooses it, without its constructor."""
    stock = AttentionBackendEnum.ROCM_AITER_MLA.get_class()
    impl = type("Bare", (stock.get_impl_cls(),), members | {"__init__": lambda self: None})
    backend = type("Bare", (stock,), {"get_impl_cls": staticmethod(lambda: impl)})
    monkeypatch.setattr(selector, "resolve_obj_by_qualname", lambda path: backend)
    with engine.loading(config):
        return selector.get_attn_backend(576, torch.bfloat16, "fp8", use_mla=True).get_impl_cls()()


@pytest.mark.parametrize(("name", "mebibytes"), [("wavepair_fp8", 320), ("wavepair", 0)])
def test_the_memory_profile_sees_our_workspace(monkeypatch, name, mebibytes):
    """vLLM expands up to 64K keys at once. Up to 100 MiB more are for partial results."""
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    config = engine.configuration(length=1 << 17, mla_prefill_backend=name)
    config.scheduler_config.max_num_batched_tokens, config.cache_config.block_size = 8192, 16
    layer = bare_layer(monkeypatch, config, num_heads=16, qk_head_dim=192, v_head_dim=128)
    with engine.Allocations() as seen:
        layer.reserve_workspace()
    assert mebibytes <= seen.most_bytes >> 20 <= mebibytes + 100


def test_the_kernel_that_vllm_runs_on_an_fp8_cache_is_counted(monkeypatch, served_by, caplog):
    assert AttentionBackendEnum.ROCM_AITER_MLA.get_class().get_impl_cls()._mla_fp8_prefill_attn
    config, kernel = engine.configuration(mla_prefill_backend="wavepair_fp8"), mock.Mock()
    layer = bare_layer(monkeypatch, config, _mla_fp8_prefill_attn=kernel)
    with served_by(framework=1):
        layer._mla_fp8_prefill_attn("q")
    kernel.assert_called_once_with("q")
    assert "with an FP8 cache, vLLM runs its own" in caplog.text
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    with pytest.raises(wavepair.UnsupportedCallError, match="FP8 cache"):
        layer._mla_fp8_prefill_attn("q")
