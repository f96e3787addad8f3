"""The other libraries that `wavepair bench` runs, each called as its own users would call it."""

from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from wavepair.cli.timing import Contender
from wavepair.core.call import Call, Operands
from wavepair.paths import aiter

_FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Peer(NamedTuple):
    """Its call takes 16-bit [B, S, H, D] tensors and returns one. It raises if it cannot."""

    contender: Contender
    precision: str = "native"
    takes_rounding: bool = False


def installed(call: Call, operands: Operands) -> list[Peer]:
    def peer(name: str, function: Callable[..., Tensor], *extra: Any) -> Contender:
        return Contender(name, partial(function, call, *operands[:3], *extra))

    # The unfused backend would need the whole score matrix.
    backends = {"sdpa": _FUSED}
    if call.chip.is_nvidia_gpu:
        backends = {"sdpa cudnn": _FUSED[:1], "sdpa flash": _FUSED[1:2]}
    peers = [
        Peer(peer(name, _sdpa)._replace(context=partial(sdpa_kernel, allowed)))
        for name, allowed in backends.items()
    ]
    if call.chip.is_nvidia_gpu and has_flash_attention_4():
        peers.append(Peer(peer("flash-attn 4", _flash_attention_4)))
    if call.chip.is_amd_gpu and aiter.why_absent() is None:
        peers += [
            Peer(peer("aiter v3", _aiter_v3), takes_rounding=True),
            Peer(peer("aiter v4", _aiter_v4, "BF16", "BF16")),
            Peer(peer("aiter v3 fp8", _aiter_v3_fp8), "fp8"),
            Peer(peer("aiter v4 fp8", _aiter_v4, None, None), "fp8"),
            Peer(peer("aiter v4 int8/fp8", _aiter_v4, "INT8", None), "int8"),
            Peer(peer("aiter v4 mxfp6/fp8", _aiter_v4, "MXFP6", None), "mxfp6"),
            Peer(peer("aiter v4 mxfp4/fp8", _aiter_v4, "MXFP4", None), "mxfp4"),
        ]
    return peers


def has_flash_attention_4() -> bool:
    """It shares the package `flash_attn` with earlier versions, so its distribution tells."""
    return any(metadata.distributions(name="flash-attn-4"))


def _flash_attention_4(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    attend = import_module("flash_attn.cute").flash_attn_func
    return attend(q, k, v, softmax_scale=call.scale, causal=call.causal)[0]


def _sdpa(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if call.causal and call.seqlen_q != call.seqlen_k:
        raise NotImplementedError("its causal mask aligns top-left")
    return scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        is_causal=call.causal,
        scale=call.scale,
        enable_gqa=call.kv_heads != call.heads,
    ).transpose(1, 2)


def _aiter_v3(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    conversion = aiter.BF16_CONVERSION[call.rounding]
    return import_module("aiter.ops.mha").flash_attn_func(
        q, k, v, softmax_scale=call.scale, causal=call.causal, how_v3_bf16_cvt=conversion
    )


def _aiter_v3_fp8(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Quantization is timed too, as ours and v4's is."""
    quantize = import_module("aiter.ops.quant").per_tensor_quant_hip
    fp8 = import_module("aiter.utility.dtypes").fp8
    tensors, descales = zip(*(quantize(x, quant_dtype=fp8) for x in (q, k, v)), strict=True)
    return import_module("aiter.ops.mha").flash_attn_fp8_pertensor_func(
        *tensors, *descales, causal=call.causal, softmax_scale=call.scale
    )


def _aiter_v4(
    call: Call, q: Tensor, k: Tensor, v: Tensor, qk_format: str | None, v_format: str | None
) -> Tensor:
    """A format of None is the GPU's own FP8. AITER raises for one that its release lacks."""
    if call.causal:
        raise NotImplementedError("it has no causal mask")
    v4 = import_module("aiter.ops.mha_v4")
    keys, values = (
        v4.AttentionFormat[name] if name else v4.native_fp8_format()
        for name in (qk_format, v_format)
    )
    return v4.mha_v4(q, k, v, keys, keys, values, softmax_scale=call.scale)
