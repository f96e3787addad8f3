"""A vLLM configuration and attention layer, made by vLLM's own code as an engine makes them."""

from contextlib import contextmanager
from unittest import mock

import torch
import vllm.compilation.backends  # noqa: F401  (it cannot load once a test has set `is_rocm`)
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import AttentionConfig, VllmConfig, set_current_vllm_config
from vllm.plugins import load_general_plugins
from vllm.v1.attention import selector

SCALE = 0.11
LAYERS = 40


def configuration(kv_heads=1, dim=128, drafts=0, sequences=8, length=512, heads=2, **attention):
    """`attention` is as on the command line. Only the model is a mock."""
    load_general_plugins()
    config = VllmConfig(attention_config=AttentionConfig(**attention))
    sizes = {"get_num_attention_heads": heads, "get_num_kv_heads": kv_heads, "get_head_size": dim}
    sizes["get_total_num_hidden_layers"] = LAYERS
    config.model_config = mock.Mock(
        dtype=torch.bfloat16,
        rswa_window=None,
        quantization=None,
        multimodal_config=None,
        max_model_len=length,
        **{f"{name}.return_value": n for name, n in sizes.items()},
    )
    config.scheduler_config.max_num_seqs = sequences
    if drafts:
        config.speculative_config = mock.Mock(
            num_speculative_tokens=drafts,
            max_num_new_slots_for_drafting=0,
            parallel_drafting=False,
            enable_adaptive_verification=False,
            attention_backend=None,
            **{"speculator_config.parallel_drafting": False},
        )
    return config


@contextmanager
def loading(config):
    """As while a worker builds its model. vLLM's memory of its choices ends with it."""
    select = selector._cached_get_attn_backend
    (select if hasattr(select, "cache_clear") else select.__wrapped__).cache_clear()
    with set_current_vllm_config(config):
        yield


def layer(config, cache_dtype="auto", window=None, selection=(), **options):
    """The backend that vLLM chooses for a layer, and the implementation that it then builds."""
    model, options = config.model_config, {"alibi_slopes": None} | options
    with loading(config):
        backend = selector.get_attn_backend(
            model.get_head_size(),
            model.dtype,
            cache_dtype,
            has_sink=options.get("sinks") is not None,
            attn_type=options.get("attn_type"),
            has_sliding_window=window is not None,
            **dict(selection),
        )
        sizes = model.get_num_attention_heads(), model.get_head_size(), SCALE
        impl = backend.get_impl_cls()(
            *sizes,
            model.get_num_kv_heads(),
            sliding_window=window,
            kv_cache_dtype=cache_dtype,
            **options,
        )
    return backend, impl


class Allocations(TorchDispatchMode):
    """Notes the largest tensor that is made."""

    most_bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if torch.is_tensor(result):
            self.most_bytes = max(self.most_bytes, result.untyped_storage().nbytes())
        return result
