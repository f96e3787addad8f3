"""SGLang diffusion: adds `wavepair` and `wavepair_fp8` to its closed list of backends."""

from collections.abc import Callable
from typing import Any

from wavepair.plugins import integration

_SELECTOR = "get_attn_backend_cls_str"
_CLASS_OF = {"wavepair": "WavepairBackend", "wavepair_fp8": "WavepairFp8Backend"}


def register() -> None:
    """The entry point."""
    with integration.registration("sglang"):
        from sglang.multimodal_gen.runtime.platforms import AttentionBackendEnum, current_platform
        from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry, HookType
        from sglang.multimodal_gen.runtime.server_args import server_args

        if "WAVEPAIR" in AttentionBackendEnum.__members__:
            return
        # A hook keeps a classmethod's binding only on the class that defines it.
        platform = getattr(current_platform, _SELECTOR).__self__
        owner = next(base for base in platform.__mro__ if _SELECTOR in vars(base))
        server_args.RING_CAPABLE_ATTENTION_BACKENDS += tuple(_CLASS_OF)
        target = f"{owner.__module__}.{owner.__qualname__}.{_SELECTOR}"
        HookRegistry.register(target, _select, HookType.AROUND)
        for name in _CLASS_OF:  # last, so that a name is accepted only if it will work
            integration.add_member(AttentionBackendEnum, name)


def _select(
    original: Callable[..., str], platform: type, selected_backend: Any, *rest: Any, **named: Any
) -> str:
    if ours := _CLASS_OF.get(str(selected_backend)):
        return f"{__name__}.backend:{ours}"
    return original(platform, selected_backend, *rest, **named)
