"""Device code that finds a sequence in batched, packed or paged memory."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from wavepair.paths.triton.arguments import Problem


class Span(NamedTuple):
    """One sequence's first rows and its lengths."""

    start_q: Any
    seqlen_q: Any
    start_k: Any
    seqlen_k: Any


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def span_of(problem: Problem, sequence: tl.tensor, paged: tl.constexpr) -> Span:
    """It lies within the tensors even if the lengths on the device are corrupt."""
    start_q, seqlen_q = _extent(problem.cu_seqlens_q, sequence, problem.seqlen_q)
    if problem.seqused_k is not None:
        start_k = (
            0 if paged else clamp(tl.load(problem.cu_seqlens_k + sequence), 0, problem.seqlen_k)
        )
        seqlen_k = clamp(tl.load(problem.seqused_k + sequence), 0, problem.seqlen_k - start_k)
    else:
        rows = 2**31 - 1 if paged else problem.seqlen_k
        start_k, seqlen_k = _extent(problem.cu_seqlens_k, sequence, rows)
        seqlen_k = tl.minimum(seqlen_k, problem.seqlen_k)
    return Span(start_q, seqlen_q, start_k, seqlen_k)


@triton.jit
def _extent(cu_seqlens: tl.tensor, sequence: tl.tensor, rows: tl.tensor) -> tl.tuple:
    start, length = 0, rows
    if cu_seqlens is not None:
        start = clamp(tl.load(cu_seqlens + sequence), 0, rows)
        length = clamp(tl.load(cu_seqlens + sequence + 1), start, rows) - start
    return start, length


@triton.jit
def first_seen(problem: Problem, span: Span) -> tl.tensor:
    """Keys before this one are left of every query's window, and may hold anything."""
    first = tl.maximum(span.seqlen_k - span.seqlen_q - problem.left, 0)
    return tl.where(problem.left < 0, 0, first)


@triton.jit
def unmasked(
    key_mask: tl.tuple, sequence: tl.tensor, key: tl.tensor, present: tl.tensor
) -> tl.tensor:
    """Of the keys that are `present`, those that `key_mask`, if there is one, lets be seen."""
    if key_mask is not None:
        flags = key_mask.base + sequence.to(tl.int64) * key_mask.batch
        present &= tl.load(flags + key.to(tl.int64) * key_mask.entry, present, 0) != 0
    return present


@triton.jit
def is_seen(
    problem: Problem, span: Span, key_mask: tl.tuple, sequence: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Whether any query may see a key. The others may hold anything, and must move no descale."""
    present = (key >= first_seen(problem, span)) & (key < span.seqlen_k)
    return unmasked(key_mask, sequence, key, present)


@triton.jit
def head_of(x: tl.tuple, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where one head of one sequence begins, in `Rows` or in a `Table`."""
    return x.base + sequence.to(tl.int64) * x.batch + head.to(tl.int64) * x.head


@triton.jit
def load_rows(
    starts: tl.tensor,
    present: tl.tensor,
    first: tl.constexpr,
    width: tl.constexpr,
    end: tl.constexpr,
) -> tl.tensor:
    """`width` channels of each row. Channels from `end` on, and rows not `present`, read as 0."""
    channel = first + tl.arange(0, width)[None, :]
    pointers = starts[:, None] + channel
    if present is None and first + width <= end:
        block = tl.load(pointers)
    else:
        mask = channel < end
        if present is not None:
            mask &= present[:, None]
        block = tl.load(pointers, mask, 0.0)
    return block
