"""vLLM's AITER prefill for latent attention (MLA), with our kernels first in line."""

from collections.abc import Callable
from functools import partial
from typing import Any

from wavepair.plugins import integration, precision_policy, prefill

with integration.version_guard("vllm"):
    from vllm.v1.attention.backends.mla.prefill.aiter_flash_attn import AiterFlashAttnPrefillBackend


class WavepairBackend(AiterFlashAttnPrefillBackend):
    name = "wavepair"
    flash_attn_varlen_func: Callable[..., Any]

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        precision = integration.PRECISION_OF[self.name]
        if precision == "fp8" and precision_policy.keep_16bit().layers:
            raise ValueError(
                f"{precision_policy.VARIABLE}: vLLM does not tell MLA prefill its layer"
            )
        with integration.version_guard("vllm"):
            kernel = self.flash_attn_varlen_func
        self.flash_attn_varlen_func = partial(prefill.in_place_of_aiter, kernel, precision)
        integration.announce("vllm", self.name, "ROCM_AITER_FA for MLA prefill")


class WavepairFp8Backend(WavepairBackend):
    name = "wavepair_fp8"
