"""vLLM: registers `WAVEPAIR` and `WAVEPAIR_FP8` as attention and MLA prefill backends."""

from functools import partial
from typing import Any

from wavepair.plugins import integration


def register() -> None:
    """The entry point. vLLM lets an exception from here end any launch."""
    for kind in ("attention", "latent"):
        with integration.registration("vllm"):
            for name in integration.PRECISION_OF:
                member(kind, name)


def member(kind: str, name: str) -> Any:
    """vLLM's enum member for one of our backends, registered on first use."""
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
        module = (
            kind if kind == "latent" else "on_aiter" if integration.has_aiter() else "on_triton"
        )
        backend = "WavepairFp8Backend" if name == "wavepair_fp8" else "WavepairBackend"
        register_backend(key, f"{__name__}.{module}.{backend}")
        # A spawned engine unpickles its configuration before it loads any plugin.
        Names[key].__reduce_ex__ = partial(_reduce, kind, name)
    return Names[key]


def _reduce(kind: str, name: str, protocol: int) -> tuple[Any, ...]:
    return member, (kind, name)
