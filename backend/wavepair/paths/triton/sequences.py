"""Device code that finds a sequence in batched, packed or paged memory."""

import triton
import triton.language as tl


@triton.jit
def extent(starts: tl.tensor, sequence: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """A sequence's first token and its length, within `tokens` even if `starts` is corrupt."""
    first, length = 0, tokens
    if starts is not None:
        first = tl.minimum(tl.maximum(tl.load(starts + sequence), 0), tokens)
        length = tl.minimum(tl.maximum(tl.load(starts + sequence + 1), first), tokens) - first
    return first, length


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
