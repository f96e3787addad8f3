"""Reads one sequence of any call, and computes a few of its rows in fp32, with no host sync."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wavepair.core.call import Call, Operands


class Excerpt(NamedTuple):
    """One sequence. Its numbers are tensors of one element, on the device."""

    call: Call
    operands: Operands
    sequence: Tensor
    seqlen_q: Tensor
    seqlen_k: Tensor

    def rows_of(self, x: Tensor, rows: Tensor) -> Tensor:
        """[rows, H, D], of a tensor that is shaped as q."""
        starts = self.operands.cu_seqlens_q
        return x[self.sequence, rows] if starts is None else x[starts[self.sequence] + rows]

    def queries(self, rows: Tensor, heads: slice) -> Tensor:
        return self._widened(self.rows_of(_bits(self.operands.q)[..., heads, :], rows), "q", heads)

    def keys_and_values(self, keys: Tensor, heads: slice) -> list[Tensor]:
        """Each [keys, heads, D]. A key past the sequence's end reads its last."""
        table, starts = self.operands.block_table, self.operands.cu_seqlens_k
        keys = keys.minimum(self.seqlen_k - 1).clamp(min=0)
        index: Sequence[Tensor]
        if table is not None:
            size = self.call.page_size
            index = table[self.sequence, keys // size], keys % size
        else:
            index = (self.sequence, keys) if starts is None else (starts[self.sequence] + keys,)
        return [
            self._widened(_bits(x)[..., heads, :][tuple(index)], name, heads)
            for name, x in zip("kv", self.operands[1:3], strict=True)
        ]

    def _widened(self, x: Tensor, name: str, heads: slice) -> Tensor:
        wide = x.view(getattr(self.operands, name).dtype).float()
        descale = getattr(self.operands, f"{name}_descale")
        return wide if descale is None else wide * descale[self.sequence][:, heads, None]


def lengths(call: Call, operands: Operands) -> tuple[Tensor, Tensor]:
    """Each sequence's queries and keys."""
    if operands.cu_seqlens_q is None or operands.cu_seqlens_k is None:
        ones = torch.ones(call.batch, dtype=torch.int64, device=operands.q.device)
        return ones * call.seqlen_q, ones * call.seqlen_k
    keys = operands.cu_seqlens_k.diff() if operands.seqused_k is None else operands.seqused_k
    return operands.cu_seqlens_q.diff().long(), keys.long()


def largest(call: Call, operands: Operands) -> Excerpt:
    """The sequence with the most scores."""
    queries, keys = lengths(call, operands)
    seen = keys if operands.key_mask is None else operands.key_mask.sum(1)
    return of(call, operands, (queries * seen).argmax(0, keepdim=True))


def of(call: Call, operands: Operands, sequence: Tensor) -> Excerpt:
    queries, keys = lengths(call, operands)
    return Excerpt(call, operands, sequence, queries[sequence], keys[sequence])


def spread_rows(excerpt: Excerpt, count: int) -> Tensor:
    """Down from the last row in golden-ratio steps, which no grid of tokens or tiles shares."""
    shares = torch.arange(count, device=excerpt.sequence.device) * ((5**0.5 - 1) / 2) % 1
    return (excerpt.seqlen_q - 1 - (shares * excerpt.seqlen_q).long()).clamp(min=0)


def attention(excerpt: Excerpt, rows: Tensor) -> Tensor:
    """Dense, [rows, H, Dv]. One KV head at a time, which bounds the memory."""
    call, operands = excerpt.call, excerpt.operands
    keys = torch.arange(_most_keys(call, operands), device=rows.device)
    present = keys < excerpt.seqlen_k
    if operands.key_mask is not None:
        present = present & operands.key_mask[excerpt.sequence][0]
    ahead = keys - (rows + excerpt.seqlen_k - excerpt.seqlen_q)[:, None]
    left, right = call.window[0], 0 if call.causal else call.window[1]
    seen = present & ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    sinks = rows.new_full((call.heads,), -math.inf, dtype=torch.float32)
    sinks = sinks if operands.sinks is None else operands.sinks
    groups = excerpt.queries(rows, slice(None)).transpose(0, 1).split(call.group)
    results = []
    with torch.autocast(rows.device.type, enabled=False):
        for head, (q, sink) in enumerate(zip(groups, sinks.split(call.group), strict=True)):
            k, v = (x[:, 0] for x in excerpt.keys_and_values(keys, slice(head, head + 1)))
            scores = q @ k.T * call.scale
            if call.softcap:
                scores = call.softcap * torch.tanh(scores / call.softcap)
            scores = scores.where(seen, -math.inf)
            lse = scores.logsumexp(-1, keepdim=True).logaddexp(sink[:, None, None])
            results.append((scores - lse).exp().where(seen, 0) @ v.where(present[:, None], 0))
    return torch.cat(results).transpose(0, 1)


def _most_keys(call: Call, operands: Operands) -> int:
    """A server's `max_seqlen_k` may be its whole context."""
    if operands.block_table is not None:
        return min(call.seqlen_k, operands.block_table.shape[1] * call.page_size)
    return min(call.seqlen_k, operands.k.shape[-3])


def _bits(x: Tensor) -> Tensor:
    """Not every build of PyTorch indexes FP8."""
    return x.view(torch.uint8) if x.itemsize == 1 else x
