"""The other libraries that `wavepair bench` runs, each called as its own users would call it."""

from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from wavepair.api import excerpt
from wavepair.cli import ours
from wavepair.cli.timing import Contender
from wavepair.core.call import ROUNDINGS, Call, Feature, Operands, output_dtype
from wavepair.dispatch import dispatcher
from wavepair.paths import aiter

STAND_IN = "(a stand-in)"
_SDPA_FEATURES = (Feature.CAUSAL, Feature.GQA, Feature.KEY_MASK, Feature.VARLEN, Feature.PAGED)
_FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Peer(NamedTuple):
    """Its call takes 16-bit [B, S, H, D] tensors and returns one. It raises if it cannot."""

    contender: Contender
    precision: str = "native"
    takes_rounding: bool = False


def installed(call: Call, operands: Operands) -> list[Peer]:
    def peer(name: str, function: Callable[..., Tensor], *extra: Any) -> Contender:
        return Contender(name, partial(function, call, *operands[:3], *extra))

    if call.varlen:
        return _packed(call, operands)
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


def stock(call: Call, operands: Operands, with_aiter: bool) -> Contender:
    """What a framework runs for a recorded call, or failing that the nearest that runs here."""
    if with_aiter and (theirs := _as_aiter_takes(call)):
        return ours.contender(f"aiter, {call.rounding}", theirs, operands, "aiter")
    if call.lacks(*_SDPA_FEATURES, *[Feature.FP8_INPUTS] * call.varlen):
        return ours.contender(f"fp32 PyTorch {STAND_IN}", call, operands, "torch")
    if call.varlen:
        return Contender(f"sdpa by sequence {STAND_IN}", _by_sequence(call, operands))
    name = f"sdpa {STAND_IN}" if with_aiter else "sdpa"
    return Contender(name, partial(_masked_sdpa, call, *operands[:3], operands.key_mask))


def _packed(call: Call, operands: Operands) -> list[Peer]:
    fused = partial(sdpa_kernel, _FUSED)
    peers = [Peer(Contender("sdpa by sequence", _by_sequence(call, operands), fused))]
    if theirs := _as_aiter_takes(call):  # its varlen or its paged function
        contender = ours.contender("aiter v3", theirs, operands, "aiter")
        peers.append(Peer(contender, takes_rounding=not call.page_size))
    return peers


def _as_aiter_takes(call: Call) -> Call | None:
    """Our adapter refuses a rounding that AITER's CK kernels ignore, but a framework runs them."""
    options = (call._replace(rounding=each) for each in (call.rounding, *ROUNDINGS))
    return next((each for each in options if dispatcher.explain(each, "aiter").path), None)


def _by_sequence(call: Call, operands: Operands) -> Callable[[], Tensor]:
    """Pages are gathered, and an FP8 cache widened, once and outside the timing."""
    assert operands.cu_seqlens_q is not None
    q, dtype, sequences = operands.q, output_dtype(call.dtype), []
    for index, (start, end) in enumerate(pairwise(operands.cu_seqlens_q.tolist())):
        part = excerpt.of(call, operands, torch.tensor([index], device=q.device))
        keys = torch.arange(int(part.seqlen_k), device=q.device)
        if start < end:
            tensors = q[start:end], *part.keys_and_values(keys, slice(None))
            sequences.append([x[None].to(dtype) for x in tensors])
    return lambda: torch.cat([_masked_sdpa(call, q, k, v)[0] for q, k, v in sequences])


def _masked_sdpa(call: Call, q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None = None) -> Tensor:
    queries, keys = q.shape[1], k.shape[1]
    if seen is None and (queries == keys or not call.causal):
        return _sdpa(call._replace(seqlen_q=queries, seqlen_k=keys), q, k, v)
    from torch.nn.attention.bias import causal_lower_right  # it takes seconds to import

    mask: Tensor = causal_lower_right(queries, keys) if seen is None else seen[:, None, None]
    if call.causal and seen is not None:
        mask = mask & seen.new_ones(queries, keys).tril(keys - queries)
    # With a mask, grouped heads would take SDPA's unfused backend.
    k, v = (x.repeat_interleave(call.group, 2) if call.group > 1 else x for x in (k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, mask, scale=call.scale).transpose(1, 2)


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
