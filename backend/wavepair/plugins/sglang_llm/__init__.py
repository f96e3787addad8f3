"""SGLang's LLM runtime: our names leave the choice of backend to SGLang, and take over its prefill.

SGLang picks a backend for each model, and sets memory defaults and much else by that backend's
name. So the arguments resolve as if no name were given, and only the raw ones remember ours.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from wavepair.plugins import integration

# The earliest step of resolving the arguments that every tested release lets a plugin wrap.
_FIRST_STEP = "handle_mega_moe"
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
        integration.require_signature(overrides.declare_resolution, "server_args", "source")
        first_step = resolution_hooks.register_resolution_hook(_FIRST_STEP)
        first_step(partial(_resolve_alias, overrides.declare_resolution))
        for host, factory in ATTENTION_BACKENDS.items():
            ATTENTION_BACKENDS[host] = partial(_build, host, factory)
        # A scheduler's process has imported this by now, and no other should be made to.
        if scheduler := sys.modules.get("sglang.srt.managers.scheduler"):
            integration.require_signature(scheduler.Scheduler.__init__, "self", "server_args")
            integration.wrap(scheduler.Scheduler, "__init__", _start_scheduler)
        # Last: a name is accepted only if it will work.
        choices.add_attention_backend_choices(integration.PRECISION_OF)


def _resolve_alias(declare: Callable[..., None], arguments: Any, previous: Any) -> None:
    ours = [
        field for field in _FIELDS if getattr(arguments, field, None) in integration.PRECISION_OF
    ]
    if ours:
        with integration.version_guard("sglang"):
            declare(arguments, "wavepair", **dict.fromkeys(ours))
    previous(arguments)


def _name_in(raw_arguments: Any, fields: tuple[str, ...]) -> str | None:
    name = next(filter(None, (getattr(raw_arguments, field, None) for field in fields)), None)
    return name if name in integration.PRECISION_OF else None


def _start_scheduler(
    init: Callable[..., None], scheduler: Any, server_args: Any, *rest: Any, **named: Any
) -> None:
    if name := _name_in(server_args, _TARGET_FIELDS):
        from wavepair.plugins.sglang_llm import memory, vision

        memory.count_workspace(integration.PRECISION_OF[name])
        if getattr(server_args, "mm_attention_backend", None) is None:
            vision.take_over()
    init(scheduler, server_args, *rest, **named)


def _build(host: str, stock_factory: Callable[[Any], Any], runner: Any) -> Any:
    backend = stock_factory(runner)
    fields = _DRAFT_FIELDS if getattr(runner, "is_draft_worker", False) else _TARGET_FIELDS
    if (name := _name_in(getattr(runner, "server_args", None), fields)) is None:
        return backend
    with integration.version_guard("sglang"):
        serves_prefill = host == runner.prefill_attention_backend_str
    if serves_prefill:
        from wavepair.plugins.sglang_llm import extend

        extend.take_over(backend, host, name, runner.model_config)
    return backend
