"""SGLang's LLM runtime: our names are aliases of a stock backend, whose prefill we take over.

Much of SGLang tests for the name "aiter": memory defaults, model allow-lists, speculation. So the
arguments resolve to the host's name, and only the raw ones remember ours.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from wavepair.plugins import integration

_HOSTS = ("aiter", "triton", "torch_native")
# The fields that choose a prefill backend, each overriding those after it.
_TARGET_FIELDS = ("prefill_attention_backend", "attention_backend")
_DRAFT_FIELDS = ("speculative_draft_attention_backend", *_TARGET_FIELDS)
_FIELDS = (*_DRAFT_FIELDS, "decode_attention_backend")


def register() -> None:
    """The entry point."""
    with integration.registration("sglang"):
        from sglang.srt.arg_groups import choices, overrides, resolution_hooks
        from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

        if "wavepair" in choices.ATTENTION_BACKEND_CHOICES:
            return
        ATTENTION_BACKENDS.update(
            {host: partial(_build, host, ATTENTION_BACKENDS[host]) for host in _HOSTS}
        )
        first_step = resolution_hooks.register_resolution_hook("validate_removed_options")
        first_step(partial(_resolve_alias, overrides.declare_resolution))
        # Last, so that a name is accepted only if it will work.
        choices.add_attention_backend_choices(integration.PRECISION_OF)


def _resolve_alias(declare: Callable[..., None], arguments: Any, previous: Any) -> None:
    ours = [
        field for field in _FIELDS if getattr(arguments, field, None) in integration.PRECISION_OF
    ]
    if ours:
        with integration.version_guard("sglang"):
            declare(arguments, "wavepair", **dict.fromkeys(ours, _host(arguments.device)))
    previous(arguments)


def _host(device: str | None) -> str:
    if integration.has_aiter():
        return "aiter"
    has_gpu_build = torch.version.hip or torch.version.cuda
    return "triton" if has_gpu_build and device in (None, "cuda") else "torch_native"


def _build(host: str, stock_factory: Callable[[Any], Any], runner: Any) -> Any:
    backend = stock_factory(runner)
    raw = getattr(runner, "server_args", None)
    fields = _DRAFT_FIELDS if getattr(runner, "is_draft_worker", False) else _TARGET_FIELDS
    name = next(filter(None, (getattr(raw, field, None) for field in fields)), None)
    if name not in integration.PRECISION_OF:
        return backend
    with integration.version_guard("sglang"):
        serves_prefill = host == runner.prefill_attention_backend_str
    if serves_prefill:
        from wavepair.plugins.sglang_llm import extend

        extend.take_over(backend, host, name)
    return backend
