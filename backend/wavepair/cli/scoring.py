"""What a contender is scored by, beside its time: its error, and the work that it did."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wavepair.api import excerpt
from wavepair.cli.timing import Contender
from wavepair.core.call import Call, Operands
from wavepair.dispatch import accuracy

Judge = Callable[[Contender], float | None]

_JUDGED_HEADS = 4
_JUDGED_ROWS = 64  # at the start, the middle and the end


def judge(call: Call, operands: Operands) -> Judge:
    """Runs a contender and gives its error against float64, or for a packed call fp32."""
    if call.varlen:
        part = excerpt.largest(call, operands)
        rows = excerpt.spread_rows(part, 3 * _JUDGED_ROWS)
        assert operands.cu_seqlens_q is not None
        index = operands.cu_seqlens_q[part.sequence] + rows
        return partial(_error, [(index, excerpt.attention(part, rows))])
    return partial(_error, _exact_patches(call, operands))


def operations(call: Call) -> float:
    """Of the two products. Under a causal mask they count by area, so a square counts half."""
    scores: float = call.seqlen_q * call.seqlen_k
    if call.causal:
        rows = min(call.seqlen_q, call.seqlen_k)
        scores = rows * call.seqlen_k - rows * rows / 2
    return 2 * call.batch * call.heads * scores * (call.head_dim + call.head_dim_v)


def _exact_patches(call: Call, operands: Operands) -> list[tuple[Any, Tensor]]:
    """Indices into the output, with the float64 answer there. All of it would take minutes."""
    heads = sorted({at * (call.heads - 1) // (_JUDGED_HEADS - 1) for at in range(_JUDGED_HEADS)})
    kv_heads = [head // call.group for head in heads]
    rows = min(_JUDGED_ROWS, call.seqlen_q)
    patches = []
    for first in sorted({0, (call.seqlen_q - rows) // 2, call.seqlen_q - rows}):
        below = call.seqlen_q - first - rows
        keys = max(call.seqlen_k - below, 0) if call.causal else call.seqlen_k
        index = slice(-1, None), slice(first, first + rows), heads
        k, v = (x[-1:, :keys, kv_heads] for x in operands[1:3])
        sizes = {"seqlen_q": rows, "seqlen_k": keys, "heads": len(heads), "kv_heads": len(heads)}
        part = call._replace(batch=1, density=1.0, **sizes)  # type: ignore[arg-type]
        patches.append((index, accuracy.exact(part, Operands(operands.q[index], k, v)).out))
    return patches


def _error(patches: list[tuple[Any, Tensor]], contender: Contender) -> float | None:
    """None if it is not finite, which JSON could not hold."""
    with contender.context():
        out = contender.call()
    result = torch.cat([out[index] for index, _ in patches], dim=1)
    error = accuracy.relative_error(result, torch.cat([exact for _, exact in patches], dim=1))
    return error if math.isfinite(error) else None
