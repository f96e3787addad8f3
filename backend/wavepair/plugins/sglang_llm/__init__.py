"""SGLang's LLM runtime: our names are aliases of a stock backend, whose prefill we take over.

Much of SGLang tests for the name "aiter": memory defaults, model allow-lists, speculation. So the
arguments resolve to the host's name, and only the raw ones remember ours.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from wavepair.plugins import hosting

_HOSTS = ("aiter", "triton", "torch_native")
_FIELDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


def register() -> None:
    """The entry point."""
    with hosting.registration("sglang"):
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
        choices.add_attention_backend_choices(hosting.PRECISION_OF)


def _resolve_alias(declare: Callable[..., None], arguments: Any, previous: Any) -> None:
    ours = [field for field in _FIELDS if getattr(arguments, field, None) in hosting.PRECISION_OF]
    if ours:
        with hosting.seam("sglang"):
            declare(arguments, "wavepair", **dict.fromkeys(ours, _host(arguments.device)))
    previous(arguments)


def _host(device: str | None) -> str:
    if hosting.has_aiter():
        return "aiter"
    has_gpu_build = torch.version.hip or torch.version.cuda
    return "triton" if has_gpu_build and device in (None, "cuda") else "torch_native"


def _build(host: str, stock_factory: Callable[[Any], Any], runner: Any) -> Any:
    backend = stock_factory(runner)
    raw = getattr(runner, "server_args", None)
    name = getattr(raw, "prefill_attention_backend", None) or getattr(
        raw, "attention_backend", None
    )
    if name in hosting.PRECISION_OF:
        from wavepair.plugins.sglang_llm import extend

        extend.take_over(backend, host, name)
    return backend
