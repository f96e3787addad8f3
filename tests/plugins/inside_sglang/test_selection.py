"""SGLang's own resolution of its arguments on ROCm, with and without our flag."""

import json
import os
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import pytest
import sglang
from sglang.srt.arg_groups import choices, memory_hook
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import ServerArgs

from wavepair.plugins import sglang_llm
from wavepair.plugins.sglang_llm import extend

MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
# Each model's architecture, its type, what else its config.json says, and SGLang's choice for it.
MODELS = {
    "Llama 3": ("LlamaForCausalLM", "llama", {}, "aiter"),
    "Qwen3": ("Qwen3ForCausalLM", "qwen3", {}, "aiter"),
    "Phi-3": ("Phi3ForCausalLM", "phi3", {"hidden_size": 3072}, "aiter"),
    "Gemma 3": ("Gemma3ForCausalLM", "gemma3_text", {}, "aiter"),
    "Gemma 4": ("Gemma4ForCausalLM", "gemma4_text", {"global_head_dim": 256}, "triton"),
    "gpt-oss": ("GptOssForCausalLM", "gpt_oss", {}, "aiter"),
    "DeepSeek V3": ("DeepseekV3ForCausalLM", "deepseek_v3", MLA | {"heads": 128}, "aiter"),
    "Kimi K2": ("DeepseekV3ForCausalLM", "deepseek_v3", MLA | {"heads": 64}, "triton"),
}


def resolved(folder, **flags):
    """Every field, as the scheduler would read it."""
    load_plugins()
    arguments = ServerArgs(model_path=str(folder), device="cuda", random_seed=0, **flags)
    mi300x = mock.patch.object(memory_hook, "get_device_memory_capacity", return_value=196592)
    with override_platform(is_hip=True), mi300x:
        arguments.resolve_once()
    view = resolved_view(arguments)
    return {name: getattr(view, name) for name in arguments.__struct_fields__ if name[0] != "_"}


def saved(folder, model):
    architecture, kind, fields, _ = MODELS[model]
    heads = dict.fromkeys(["num_attention_heads", "num_key_value_heads"], fields.get("heads", 32))
    common = {"architectures": [architecture], "model_type": kind, "dtype": "bfloat16"}
    config = common | {"hidden_size": 4096, "max_position_embeddings": 32768} | heads | fields
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_this_is_the_release_that_was_asked_for():
    assert metadata.version("sglang") == sglang.__version__ == os.environ["EXPECTED_RELEASE"]


@pytest.mark.parametrize("model", MODELS)
def test_every_model_resolves_as_it_does_without_our_flag(tmp_path, model):
    stock = resolved(saved(tmp_path, model))
    assert stock["attention_backend"] == MODELS[model][-1]
    assert resolved(tmp_path, attention_backend="wavepair") == stock


@pytest.mark.parametrize("stock", [{}, {"attention_backend": "triton"}])
def test_our_name_for_prefill_extends_the_backend_of_the_rest(tmp_path, stock):
    ours = resolved(saved(tmp_path, "Llama 3"), prefill_attention_backend="wavepair_fp8", **stock)
    assert ours == resolved(tmp_path, **stock)


def test_registering_twice_adds_each_name_once():
    load_plugins()
    sglang_llm.register()
    assert choices.ATTENTION_BACKEND_CHOICES.count("wavepair") == 1


@pytest.mark.parametrize(
    ("chosen", "draft", "host", "prefill_host", "taken"),
    [
        ({}, False, "aiter", "aiter", True),
        ({"decode_attention_backend": "triton"}, False, "triton", "aiter", False),
        ({"prefill_attention_backend": "triton"}, False, "triton", "triton", False),
        ({"speculative_draft_attention_backend": "triton"}, True, "triton", "triton", False),
        ({"speculative_draft_attention_backend": "triton"}, False, "aiter", "aiter", True),
    ],
)
def test_a_backend_chosen_for_another_job_stays_stock(chosen, draft, host, prefill_host, taken):
    load_plugins()
    runner = SimpleNamespace(
        server_args=ServerArgs(model_path="dummy", attention_backend="wavepair", **chosen),
        is_draft_worker=draft,
        prefill_attention_backend_str=prefill_host,
        model_config=None,
    )
    with mock.patch.object(extend, "take_over") as take_over:
        sglang_llm._build(host, lambda runner: "stock", runner)
    assert take_over.called == taken
