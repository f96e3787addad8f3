"""Seeded random operands for any described call."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from wavepair.core.call import FP8_DTYPES, Call, Operands

_PEAKS = 4


def operands(call: Call, device: torch.device, ragged: bool = False) -> Operands:
    """Normal values, drawn without touching torch's own generator.

    `ragged` makes the last sequence of a varlen call a third as long as the others.
    """
    generator = torch.Generator(device).manual_seed(0)
    source: dict[str, Any] = {"generator": generator, "device": device}
    slots = (
        -(-call.seqlen_k // call.page_size) * call.page_size if call.page_size else call.seqlen_k
    )
    q, k, v = (
        torch.randn(call.batch, *shape, dtype=torch.float32, **source)
        for shape in (
            (call.seqlen_q, call.heads, call.head_dim),
            (slots, call.kv_heads, call.head_dim),
            (slots, call.kv_heads, call.head_dim_v),
        )
    )
    # A query that meets itself among the last keys makes an online softmax rescale late.
    peaks = min(_PEAKS, call.seqlen_q, call.seqlen_k)
    k[0, call.seqlen_k - peaks : call.seqlen_k] = q[0, -peaks:, :: call.group]

    extras = {}
    if call.varlen:
        q, extras["cu_seqlens_q"] = _packed(q, call.seqlen_q, ragged)
        if call.page_size:
            extras["cu_seqlens_k"] = _packed(k[:, :, :0], call.seqlen_k, ragged)[1]
            places = torch.randperm(call.batch * slots // call.page_size, **source)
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
            extras[name] = 0.5 + torch.rand(call.batch, heads, dtype=torch.float32, **source)
    if call.alibi:
        extras["alibi_slopes"] = 0.05 * torch.rand(call.heads, dtype=torch.float32, **source)
    return Operands(q.to(call.dtype), k.to(call.kv_dtype), v.to(call.kv_dtype), **extras)


def _packed(x: Tensor, length: int, ragged: bool) -> tuple[Tensor, Tensor]:
    """The batch's tokens end to end, and where each sequence starts."""
    lengths = [length] * (len(x) - 1) + [length // 3 if ragged else length]
    starts = list(accumulate(lengths, initial=0))
    return x.flatten(0, 1)[: starts[-1]], torch.tensor(starts, dtype=torch.int32, device=x.device)
