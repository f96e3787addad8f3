"""vLLM's own choice of backend on ROCm, with and without our flag."""

import os
import pickle
import subprocess
import sys
from importlib import metadata
from unittest import mock

import pytest
import torch
from vllm import _aiter_ops
from vllm.compilation.backends import set_model_tag
from vllm.config import AttentionConfig, VllmConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP
from vllm.plugins import load_general_plugins
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import wavepair
from tests.plugins.inside_vllm import engine
from wavepair.plugins import integration
from wavepair.plugins import vllm as plugin

# Each model's head dim, and what else its layers tell the selector.
MODELS = {
    "Llama 3, Qwen3": (128, {}),
    "Llama 3 with an FP8 cache": (128, {"cache_dtype": "fp8"}),
    "Llama 3 with an e5m2 cache": (128, {"cache_dtype": "fp8_e5m2"}),
    "Llama 3 with a cache scaled by token": (128, {"cache_dtype": "int8_per_token_head"}),
    "Llama 3.2 1B": (64, {}),
    "Mistral 7B": (128, {"window": 4096}),
    "Phi-2": (80, {}),
    "Phi-3": (96, {}),
    "Gemma 2": (256, {"window": 4096, "logits_soft_cap": 50.0}),
    "Gemma 3 27B with images": (128, {"selection": {"use_mm_prefix": True}}),
    "Gemma 4, global layers": (512, {}),
    "gpt-oss": (64, {"sinks": torch.zeros(2), "window": 128}),
    "BERT": (64, {"attn_type": "encoder_only"}),
    "gte-Qwen2": (128, {"attn_type": "encoder_only"}),
    "Whisper, cross-attention": (64, {"attn_type": "encoder_decoder"}),
}


@pytest.fixture(params=[False, True], ids=["AITER installed", "VLLM_ROCM_USE_AITER=1"])
def aiter(request, monkeypatch):
    monkeypatch.setattr(_aiter_ops, "is_aiter_found_and_supported", lambda: True)
    for switch in ("is_mha_enabled", "is_mla_enabled"):
        monkeypatch.setattr(_aiter_ops.rocm_aiter_ops, switch, lambda: request.param)
    return request.param


def is_taken_over(impl):
    return "forward" in vars(impl)


def test_this_is_the_release_that_was_asked_for():
    assert metadata.version("vllm") == os.environ["EXPECTED_RELEASE"]
    assert sys.modules["vllm"].__version__ == os.environ["EXPECTED_RELEASE"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("connector", [False, True], ids=["alone", "disaggregated"])
def test_every_layer_gets_the_backend_that_vllm_would_have_chosen(aiter, model, connector):
    dim, options = MODELS[model]
    built = []
    for flag in (None, "wavepair"):
        config = engine.configuration(dim=dim, backend=flag)
        config.kv_transfer_config = mock.Mock(is_kv_transfer_instance=connector)
        built.append(engine.layer(config, **options))
    (stock_backend, stock), (backend, ours) = built
    assert backend is stock_backend and type(ours) is type(stock)
    assert is_taken_over(ours) and not is_taken_over(stock)


def test_decode_stays_on_vllms_default(aiter):
    assert engine.layer(engine.configuration(backend="wavepair"))[0].get_name() == "ROCM_ATTN"


@pytest.mark.parametrize("sparse", [False, True], ids=["DeepSeek V3", "DeepSeek V3.2"])
def test_mla_gets_the_backend_that_vllm_would_have_chosen(aiter, sparse):
    chosen = []
    for flag in (None, "wavepair"):
        with engine.loading(engine.configuration(backend=flag)):
            kind = {"use_mla": True, "use_sparse": sparse, "num_heads": 16}
            chosen.append(selector.get_attn_backend(576, torch.bfloat16, "auto", **kind))
    assert chosen[0] is chosen[1]


@pytest.mark.parametrize("architecture", ["UnlimitedOCRForCausalLM"])
def test_a_model_that_picks_its_own_backend_still_does(architecture):
    """It refuses every name that it does not list."""
    picked = []
    for flag in (None, "wavepair"):
        config = engine.configuration(backend=flag)
        MODELS_CONFIG_MAP[architecture].verify_and_update_config(config)
        picked.append(config.attention_config)
    assert picked[0] == picked[1] and picked[0].backend is not None


@pytest.mark.parametrize(
    ("attention", "full", "windowed"),
    [
        (
            {"backend": "wavepair", "backend_per_kind": {"sliding_window": "triton_attn"}},
            True,
            False,
        ),
        (
            {"backend": "triton_attn", "backend_per_kind": {"sliding_window": "wavepair"}},
            False,
            True,
        ),
        ({"mla_prefill_backend": "wavepair"}, False, False),
    ],
)
def test_a_backend_named_for_one_kind_of_layer_is_honoured(attention, full, windowed):
    config = engine.configuration(**attention)
    assert is_taken_over(engine.layer(config)[1]) == full
    backend, impl = engine.layer(config, window=4)
    assert is_taken_over(impl) == windowed
    assert (backend.get_name() == "TRITON_ATTN") == ("backend" in attention)


def test_a_draft_model_stays_stock():
    with set_model_tag("eagle_head"):
        _, impl = engine.layer(engine.configuration(drafts=3, backend="wavepair"))
    assert not is_taken_over(impl)


def test_a_backend_that_we_cannot_extend_is_reported(monkeypatch, caplog):
    kinds = {"full_attention": "wavepair"}
    config = engine.configuration(backend="flex_attention", backend_per_kind=kinds)
    assert not is_taken_over(engine.layer(config)[1])
    assert "no support for vLLM's FLEX_ATTENTION backend" in caplog.text
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    with pytest.raises(wavepair.UnsupportedCallError, match="FLEX_ATTENTION"):
        engine.layer(config)


def test_a_setting_that_keeps_nothing_is_reported(monkeypatch, caplog):
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", "layer=39,layer=56,first_steps=1")
    engine.layer(engine.configuration(backend="wavepair_fp8"))
    assert "layer=56 goes past the last layer, which is 39" in caplog.text
    assert "no denoising steps" in caplog.text and "layer=39" not in caplog.text


def test_our_name_reaches_a_worker():
    load_general_plugins()
    config = VllmConfig(attention_config=AttentionConfig(backend="wavepair_fp8"))
    assert (
        plugin.chosen_name(pickle.loads(pickle.dumps(config)), "full_attention") == "wavepair_fp8"
    )


@pytest.mark.slow
def test_a_process_without_plugins_can_unpickle_our_name():
    load_general_plugins()
    plugin.register()
    chosen = AttentionConfig(backend="wavepair_fp8").backend
    assert chosen is AttentionBackendEnum.WAVEPAIR_FP8
    assert pickle.loads(pickle.dumps(chosen)) is chosen
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).name)"
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(chosen))
    assert printed.split()[-1] == b"WAVEPAIR_FP8"


@pytest.mark.parametrize(
    ("owner", "method"), [("get_impl_cls", "forward"), ("get_builder_cls", "build")]
)
def test_a_changed_signature_fails_at_start_up(monkeypatch, owner, method):
    from wavepair.plugins.vllm import layers

    backend = type("Moved", (AttentionBackendEnum.ROCM_ATTN.get_class(),), {})
    monkeypatch.setattr(getattr(backend, owner)(), method, lambda self, batch, *rest: None)
    with pytest.raises(integration.IncompatibleFrameworkError, match=r"batch.* 0\.34\.0, 0\.35"):
        layers.take_over(backend)
