"""vLLM's AITER prefill for latent attention (MLA), with our kernels first in line."""

from collections.abc import Callable
from functools import partial
from typing import Any

from wavepair.plugins import control, hosting, prefill

with hosting.seam("vllm"):
    from vllm.v1.attention.backends.mla.prefill.aiter_flash_attn import AiterFlashAttnPrefillBackend


class WavepairBackend(AiterFlashAttnPrefillBackend):
    name = "wavepair"
    flash_attn_varlen_func: Callable[..., Any]

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        precision = hosting.PRECISION_OF[self.name]
        if precision == "fp8" and control.keep_16bit().layers:
            raise ValueError(f"{control.VARIABLE}: vLLM does not tell MLA prefill its layer")
        with hosting.seam("vllm"):
            kernel = self.flash_attn_varlen_func
        self.flash_attn_varlen_func = partial(prefill.in_place_of_aiter, kernel, precision)
        hosting.announce("vllm", self.name, "ROCM_AITER_FA for MLA prefill")


class WavepairFp8Backend(WavepairBackend):
    name = "wavepair_fp8"
