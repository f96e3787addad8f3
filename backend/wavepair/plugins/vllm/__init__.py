"""vLLM: our names leave the choice of backend to vLLM, and take over that backend's prefill.

vLLM fails a launch if a named backend does not suit every layer, and its models choose backends
and fusions only if none is named. So the configuration forgets our name before vLLM reads it, and
`additional_config` carries it to the workers.
"""

from collections.abc import Callable
from copy import copy
from functools import cache, partial
from typing import Any

from wavepair.plugins import integration

_KEY = "wavepair"  # in `additional_config`: {a kind of layer: our name, or None for stock}
_EVERY_KIND = "default"
MLA_PREFILL = "mla_prefill"


def register() -> None:
    """The entry point. vLLM lets an exception from here end any launch."""
    with integration.registration("vllm"):
        _install_hooks()
        for name in integration.PRECISION_OF:  # last: a name is accepted only if it will work
            member("attention", name)
            member("mla", name)


def member(kind: str, name: str) -> Any:
    """vLLM's enum member for one of our names, registered on first use."""
    if kind == "attention":
        from vllm.v1.attention.backends.registry import AttentionBackendEnum as Names
        from vllm.v1.attention.backends.registry import register_backend
    else:
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum as Names
        from vllm.v1.attention.backends.mla.prefill.registry import (
            register_mla_prefill_backend as register_backend,
        )

    key = name.upper()
    if key not in Names.__members__:
        register_backend(key, f"{__name__}.{key}")  # an alias, so vLLM never loads this path
        # A spawned process unpickles its arguments before it loads any plugin.
        Names[key].__reduce_ex__ = partial(_reduce, kind, name)
    return Names[key]


def chosen_name(config: Any, kind: str) -> str | None:
    """Which of our names a `VllmConfig` gave for this kind of layer, if any."""
    names = _names_in(config)
    return names.get(kind, names.get(_EVERY_KIND))


def our_name(backend: Any) -> str | None:
    name = backend and backend.name.lower()
    return name if name in integration.PRECISION_OF else None


def _names_in(config: Any) -> dict[str, str | None]:
    extra = getattr(config, "additional_config", None)
    return extra.get(_KEY, {}) if isinstance(extra, dict) else {}


def _reduce(kind: str, name: str, protocol: int) -> tuple[Any, ...]:
    return member, (kind, name)


@cache
def _install_hooks() -> None:
    from vllm.config import AttentionConfig, VllmConfig
    from vllm.v1.attention import selector

    integration.require(AttentionConfig, "backend", "backend_per_kind", "mla_prefill_backend")
    integration.require(VllmConfig, "additional_config")
    integration.require_signature(selector._cached_get_attn_backend, "backend")
    integration.wrap(VllmConfig, "__post_init__", _resolve_alias)
    integration.wrap(selector, "_cached_get_attn_backend", _select)


def _resolve_alias(post_init: Callable[[Any], None], config: Any) -> None:
    attention = config.attention_config
    named = attention.backend_per_kind | {
        _EVERY_KIND: attention.backend,
        MLA_PREFILL: attention.mla_prefill_backend,
    }
    names = {kind: our_name(backend) for kind, backend in named.items() if backend is not None}
    if any(names.values()):
        stock = {kind: named[kind] for kind, name in names.items() if name is None}
        config.attention_config = attention = copy(attention)
        attention.backend = stock.pop(_EVERY_KIND, None)
        attention.mla_prefill_backend = stock.pop(MLA_PREFILL, None)
        attention.backend_per_kind = stock
        config.additional_config = config.additional_config | {_KEY: names}
    post_init(config)


def _select(select: Callable[..., Any], backend: Any, *rest: Any, **named: Any) -> Any:
    from vllm.config import get_current_vllm_config_or_none

    chosen = select(None if our_name(backend) else backend, *rest, **named)
    config = get_current_vllm_config_or_none()
    if names := _names_in(config):
        from wavepair.plugins.vllm import layers

        layers.take_over(chosen)
        if names.get(_EVERY_KIND) and getattr(config.model_config, "multimodal_config", None):
            from wavepair.plugins.vllm import encoders

            encoders.take_over(config.model_config.multimodal_config)
    return chosen
