"""Seeded operands for any described call. None is drawn from torch's own generator."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from wavepair.core.call import FP8_DTYPES, Call, Feature, Operands, output_dtype

ESTIMATED = 0.25  # at this density a hostile sample's sparse result is its dense one
_PEAKS = 4
_SCALE_BLOCK = 128  # tokens that share a scale, in the kernels that quantize
_GROUP = 32  # channels that one Hadamard matrix mixes, and that share an MX scale


def operands(call: Call, device: torch.device) -> Operands:
    """Normal values, contiguous, in sequences of equal length."""
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = _normal(call, generator)
    return _arranged(call, q, k, v, generator, ragged=False)


def hostile(call: Call) -> Operands:
    """On the CPU: values on which a wrong head, block or scale changes the result greatly.

    Smoothing, rotating and quantizing them under power-of-two scales rounds nothing, in any of
    our float formats, so their float64 result is also that of the quantized inputs.
    """
    # Under this seed no sample's noise is large enough to be taken for a mean key.
    generator = torch.Generator("cpu").manual_seed(1)
    q, k, v = _normal(call, generator)
    smooths = call.precision.removes_mean_key
    if call.precision.reduced:
        # Six channels of each group, which a Hadamard matrix turns into 0, 2, 4 and 6: even e2m1
        # has those. Two are out of balance, and the first is left for a bias in the keys.
        loud = 4 if smooths and call.precision.rotate else 1
        q = 4 * _in_cancelling_pairs(q.sign() * _channels(call, q, 1, 1 / loud, loud, 1, 1, 1), q)
        k = _in_cancelling_pairs(k.sign() * _channels(call, k, 0, loud, 1 / loud, 1, 1, 1, 1), k)
        v = v.to(torch.float8_e4m3fn).float()
    q *= _magnitudes(q, (1 / 2, 1 / 8, 1 / 4), tokens=1)
    k *= _magnitudes(k, (1, 1 / 2, 2), _SCALE_BLOCK)
    v *= _magnitudes(v, (1, 4, 1 / 2), _SCALE_BLOCK)
    if smooths:
        k += _channels(call, k, 1) * _magnitudes(k, (2, -2, 1), tokens=k.shape[1])
    if call.density <= ESTIMATED:
        # A block's mean then stands for it exactly, and a wrong weight shifts the mean value.
        k = k[:, :1].expand_as(k).clone()
        v += torch.linspace(-4, 8, call.seqlen_k)[:, None, None]
    return _with_hidden_nans(_arranged(call, q, k, v, generator, ragged=True))


def _with_hidden_nans(operands: Operands) -> Operands:
    """The last sequence also gets trailing padding, which kernels treat apart from holes."""
    if (seen := operands.key_mask) is None:
        return operands
    if len(seen) > 1:
        seen[-1, seen.shape[1] // 2 :] = False
    k, v = (x.float().masked_fill(~seen[..., None, None], math.nan) for x in operands[1:3])
    return operands._replace(k=k.to(operands.k.dtype), v=v.to(operands.v.dtype))


def scattered(call: Call, operands: Operands, device: torch.device) -> Operands:
    """Copies on `device`, and an `out`. No two have the same strides, and NaN fills every gap.

    `out` starts as NaN, since recycled memory could still hold an earlier check's right answer.
    """
    q, k, v = operands[:3]
    out = q.new_full((*q.shape[:-1], call.head_dim_v), math.nan, dtype=output_dtype(call.dtype))
    moved = Operands._make(None if x is None else x.to(device) for x in operands)
    return moved._replace(
        q=_padded(q.transpose(-3, -2), 0, device).transpose(-3, -2),
        k=_padded(k, 16, device),
        v=_padded(v, call.head_dim + 32, device),
        out=_padded(out, 48, device),
    )


def _padded(x: Tensor, gap: int, device: torch.device) -> Tensor:
    channels = x.shape[-1]
    whole = x.new_full((*x.shape[:-1], channels + gap), math.nan)
    whole[..., :channels] = x
    return whole.to(device)[..., :channels]


def _normal(call: Call, generator: torch.Generator) -> list[Tensor]:
    """Q, K and V as [B, S, H, D] in fp32."""
    source: dict[str, Any] = {"generator": generator, "device": generator.device}
    q, k, v = (
        torch.randn(call.batch, *shape, dtype=torch.float32, **source)
        for shape in (
            (call.seqlen_q, call.heads, call.head_dim),
            (call.seqlen_k, call.kv_heads, call.head_dim),
            (call.seqlen_k, call.kv_heads, call.head_dim_v),
        )
    )
    # A query that meets itself among the last keys makes an online softmax rescale late.
    peaks = min(_PEAKS, call.seqlen_q, call.seqlen_k)
    k[0, -peaks:] = q[0, -peaks:, :: call.group]
    return [q, k, v]


def _channels(call: Call, x: Tensor, *weights: float) -> Tensor:
    """[B, 1, H, D]: the weights on every fourth channel of each group, and zero elsewhere.

    Each sequence and KV head starts at another channel. All of its tokens use the same ones, so
    that a pass which estimates each channel's size from a few tokens finds it exactly enough.
    """
    batch, _, heads, dim = x.shape
    sequence, head, channel = (torch.arange(n, device=x.device) for n in (batch, heads, dim))
    first = (2 * sequence[:, None] + head * call.kv_heads // heads)[:, None, :, None] % 4
    pattern = x.new_tensor([*weights, *[0] * 8])[channel % _GROUP // 4]
    return pattern * (channel % 4 == first)


def _in_cancelling_pairs(x: Tensor, noise: Tensor) -> Tensor:
    """The HIP rotation subtracts a share of the groups' sum from each, which would be rounded.

    A token's pairs differ in size and are shuffled, so that a wrong group's scale shows.
    """
    groups = x.unflatten(-1, (-1, _GROUP))
    groups[..., 2::4, :] /= 2
    groups[..., 1::2, :] = -groups[..., :-1:2, :]
    return groups.take_along_dim(noise[..., _GROUP - 1 :: _GROUP, None].argsort(-2), -2).flatten(-2)


def _magnitudes(x: Tensor, cycle: tuple[float, ...], tokens: int) -> Tensor:
    """[B, S, H, 1]. The next sequence, head or run of `tokens` takes the next of the cycle."""
    sequence, token, head = (torch.arange(n, device=x.device) for n in x.shape[:3])
    place = sequence[:, None, None] + token[:, None] // tokens + head
    return x.new_tensor(cycle)[place % len(cycle), None]


def _arranged(
    call: Call, q: Tensor, k: Tensor, v: Tensor, generator: torch.Generator, ragged: bool
) -> Operands:
    """In the call's formats and packing, with every other tensor that it takes."""
    source: dict[str, Any] = {"generator": generator, "device": q.device}

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float32, **source)

    extras = {}
    if call.varlen:
        q, extras["cu_seqlens_q"] = _packed(q, call.seqlen_q, ragged)
        if call.page_size:
            extras["cu_seqlens_k"] = _packed(k[:, :, :0], call.seqlen_k, ragged)[1]
            slots = torch.arange(-(-call.seqlen_k // call.page_size) * call.page_size)
            k, v = (x[:, slots % call.seqlen_k] for x in (k, v))  # fills each last page
            places = torch.randperm(call.batch * k.shape[1] // call.page_size, **source)
            k, v = (x.view(-1, call.page_size, *x.shape[2:])[places.argsort()] for x in (k, v))
            extras["block_table"] = places.view(call.batch, -1).int()
        else:
            k, extras["cu_seqlens_k"] = _packed(k, call.seqlen_k, ragged)
            v = _packed(v, call.seqlen_k, ragged)[0]
    for name, dtype, heads in (
        ("q_descale", call.dtype, call.heads),
        ("k_descale", call.kv_dtype, call.kv_heads),
        ("v_descale", call.kv_dtype, call.kv_heads),
    ):
        if dtype in FP8_DTYPES:
            extras[name] = 0.5 + uniform(call.batch, heads)
            if call.precision.reduced:  # what is quantized again must stay exact
                extras[name] = extras[name].log2().round().exp2()
    if call.alibi:
        extras["alibi_slopes"] = 0.05 * uniform(call.heads)
    if Feature.SINKS in call.extras:  # as heavy as all the keys, and every second far heavier
        odd = torch.arange(call.heads, device=q.device) % 2
        extras["sinks"] = math.log(call.seqlen_k) + uniform(call.heads) + 3 * odd
    if Feature.KEY_MASK in call.extras:
        extras["key_mask"] = uniform(call.batch, call.seqlen_k) < 0.7
    if Feature.SEQUSED_K in call.extras:
        extras["seqused_k"] = extras["cu_seqlens_k"].diff() * 7 // 8
    return Operands(q.to(call.dtype), k.to(call.kv_dtype), v.to(call.kv_dtype), **extras)


def _packed(x: Tensor, length: int, ragged: bool) -> tuple[Tensor, Tensor]:
    """The batch's tokens end to end, and where each sequence starts.

    `ragged` makes every sequence but the first a third as long.
    """
    lengths = [length] + [length // 3 if ragged else length] * (len(x) - 1)
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=x.device)
    return torch.cat([each[:n] for each, n in zip(x, lengths, strict=True)]), starts
