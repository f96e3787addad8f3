"""What the conformance suite runs on. A new variant joins by one row of `VARIANTS`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FP8 = "fp8"  # the chip's own e4m3
AMD = ("gfx942", "gfx950")
ANY = ("cpu", "any GPU")
WITH_FP8 = ("cpu", *AMD, "sm_89", "sm_90", "sm_100", "sm_103", "sm_120")

# Every row has causal masks, grouped KV heads and varlen. A row that lacks one of these options
# must refuse it by name, so the table cannot fall behind the code.
PAGED, LSE, WINDOW, SOFTCAP = "block_table", "return_lse", "window_size", "softcap"
ALIBI, ANY_SCALE = "alibi_slopes", "softmax_scale"
SINKS, KEY_MASK, SEQUSED_K = "sinks", "key_mask", "seqused_k"
# What AITER does not promise.
EMPTY_ROWS = "a dense causal call may have more queries than keys"
GUARDED = "corrupt lengths cause no access outside the tensors"
# Follow from a row's path and formats.
KV_SPLITS, EIGHT_BIT, QUANTIZES, FP8_Q, FP8_KV = "splits", "8-bit", "quantizes", "FP8 Q", "FP8 KV"

HIP_8BIT = {PAGED, LSE, EMPTY_ROWS, GUARDED, WINDOW, SINKS, KEY_MASK, SEQUSED_K}
HIP = TRITON = HIP_8BIT | {SOFTCAP}
UNPAGED = TRITON - {PAGED, SEQUSED_K}
TORCH = TRITON | {ALIBI, ANY_SCALE}
AITER = {PAGED, LSE, WINDOW, SOFTCAP, ALIBI, SINKS}


@dataclass(frozen=True)
class Variant:
    """One path in one set of formats.

    It runs on the GPU that is present, if that is among `chips`, and on the CPU: `hip` in the
    simulator, `aiter` on a stand-in, and `triton` in its interpreter.
    """

    path: str
    chips: tuple[str, ...]
    features: set[str]
    dtype: torch.dtype | str  # of Q
    kv_dtype: torch.dtype | str | None = None  # if it differs
    precision: str = "native"
    head_dims: tuple[int, int] = (128, 128)
    settings: Mapping[str, str] = field(default_factory=dict)  # WAVEPAIR_<name>
    # Only the tests marked `core`, for a row that shares its code with another. With EVERY_ROW=1 in
    # the environment it runs them all.
    brief: bool = False

    def has(self, feature):
        derived = {
            KV_SPLITS: self.path == "hip",
            EIGHT_BIT: self.path != "torch" and (self.precision != "native" or self.dtype == FP8),
            QUANTIZES: self.precision != "native" and FP8 not in (self.dtype, self.kv_dtype),
            FP8_Q: self.dtype == FP8,
            FP8_KV: FP8 in (self.dtype, self.kv_dtype),
        }
        return derived.get(feature, feature in self.features)

    def __str__(self):
        names = {BF16: "bf16", FP16: "fp16", FP32: "fp32", FP8: "e4m3"}
        words = ["+".join(names[x] for x in (self.dtype, self.kv_dtype) if x)]
        words += [f"in_{self.precision}"] * (self.precision != "native")
        words += ["d{}x{}".format(*self.head_dims)] * (self.head_dims != (128, 128))
        return "-".join([*words, *(f"{k.lower()}_{v}" for k, v in self.settings.items())])


EXACT_P, MEAN_KEY = {"FP8_P": "exact"}, {"FP8_MEAN_KEY": "remove"}

VARIANTS = [
    Variant("hip", ("gfx942",), HIP, BF16),
    Variant("hip", ("gfx942",), HIP_8BIT, BF16, precision="int8"),
    Variant("hip", ("gfx942",), HIP_8BIT, FP8),
    Variant("hip", ("gfx942",), HIP_8BIT, FP16, precision="fp8", brief=True),
    Variant("hip", ("gfx942",), HIP_8BIT, BF16, FP8, "fp8", settings=EXACT_P, brief=True),
    Variant("hip", ("gfx950",), HIP, BF16),
    Variant("hip", ("gfx950",), HIP, FP16, brief=True),
    Variant("hip", ("gfx950",), HIP_8BIT, BF16, precision="fp8"),
    Variant("hip", ("gfx950",), HIP_8BIT, BF16, precision="int8"),
    Variant("hip", ("gfx950",), HIP_8BIT, BF16, precision="mxfp6"),
    Variant("hip", ("gfx950",), HIP_8BIT, FP16, precision="mxfp4", brief=True),
    Variant("hip", ("gfx950",), HIP_8BIT, BF16, None, "mxfp4", settings=EXACT_P, brief=True),
    Variant("hip", AMD, HIP, BF16, FP8, brief=True),
    Variant("hip", AMD, HIP_8BIT, FP16, FP8, "int8", brief=True),
    Variant("hip", ("gfx950",), HIP_8BIT, FP8),
    Variant("hip", ("gfx950",), HIP_8BIT, BF16, FP8, "fp8", settings=EXACT_P, brief=True),
    Variant("hip", ("gfx950",), HIP_8BIT, FP16, None, "fp8", (192, 128), MEAN_KEY, brief=True),
    Variant("hip", ("gfx950",), HIP_8BIT, FP8, head_dims=(192, 128), settings=EXACT_P, brief=True),
    Variant("hip", ("gfx942",), HIP, FP16, brief=True),
    Variant("hip", AMD, HIP, BF16, head_dims=(64, 64), brief=True),
    Variant("hip", AMD, HIP, FP16, head_dims=(72, 40), brief=True),
    Variant("hip", AMD, HIP, BF16, head_dims=(192, 128), brief=True),
    Variant("hip", AMD, HIP, BF16, head_dims=(256, 256), brief=True),
    Variant("hip", AMD, HIP_8BIT, BF16, None, "int8", (64, 64), brief=True),
    Variant("hip", AMD, HIP_8BIT, FP16, None, "fp8", (256, 256), brief=True),
    Variant("aiter", AMD, AITER, BF16),
    Variant("aiter", AMD, AITER, FP16, head_dims=(64, 64), brief=True),
    Variant("triton", ANY, TRITON, BF16),
    Variant("triton", ANY, TRITON, FP16, brief=True),
    Variant("triton", WITH_FP8, UNPAGED, BF16, precision="fp8"),
    Variant("triton", ("sm_90",), UNPAGED, BF16, None, "fp8", settings=EXACT_P, brief=True),
    Variant("triton", ("cpu", *AMD), UNPAGED, BF16, precision="int8", brief=True),
    Variant("triton", ("sm_90",), UNPAGED, BF16, precision="int8"),
    Variant("triton", ("sm_90",), UNPAGED, FP16, None, "int8", settings=EXACT_P, brief=True),
    Variant("triton", WITH_FP8, TRITON, FP8, brief=True),
    Variant("triton", WITH_FP8, TRITON, BF16, FP8, brief=True),
    Variant("triton", ("sm_90",), TRITON, BF16, FP8, "fp8"),
    Variant("torch", ANY, TORCH, BF16),
    Variant("torch", ANY, TORCH, FP32, head_dims=(72, 40), brief=True),
    Variant("torch", ANY, TORCH, FP8, brief=True),
]
