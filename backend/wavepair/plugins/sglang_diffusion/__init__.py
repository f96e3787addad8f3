"""SGLang diffusion: adds our names to its closed list of backends."""

from collections.abc import Callable
from typing import Any

from wavepair.plugins import integration

_SELECTOR = "sglang.multimodal_gen.runtime.layers.attention.selector._cached_get_attn_backend"


def register() -> None:
    """The entry point."""
    with integration.registration("sglang"):
        from sglang.multimodal_gen.runtime.platforms import AttentionBackendEnum
        from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry, HookType
        from sglang.multimodal_gen.runtime.server_args import server_args

        if "WAVEPAIR" in AttentionBackendEnum.__members__:
            return
        server_args.RING_CAPABLE_ATTENTION_BACKENDS += tuple(integration.PRECISION_OF)
        HookRegistry.register(_SELECTOR, _select, HookType.AROUND)
        for name in integration.PRECISION_OF:  # last: a name is accepted only if it will work
            integration.add_member(AttentionBackendEnum, name)


def _select(original: Callable[..., Any], *rest: Any, **named: Any) -> Any:
    ours = [x for x in map(str, (*rest, *named.values())) if x in integration.PRECISION_OF]
    if not ours:
        return original(*rest, **named)
    from wavepair.plugins.sglang_diffusion import backend

    with integration.version_guard("sglang"):
        return backend.choose(ours[0], original, *rest, **named)
