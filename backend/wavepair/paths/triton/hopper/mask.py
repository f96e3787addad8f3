"""Masks a block of scores.

A thread has 32 keys of each of two rows, so a row's mask fits one word:
bit 2j + e of thread t's word stands for key 8j + 2t + e of the block.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from wavepair.paths.triton.arguments import Table
from wavepair.paths.triton.hopper import ptx
from wavepair.paths.triton.hopper.consumer import Consumer
from wavepair.paths.triton.hopper.layouts import (
    KEYS,
    ROWS,
    SHARES,
    relabel,
    relabel_as,
    token_and_head,
)
from wavepair.paths.triton.hopper.scheduler import Tile
from wavepair.paths.triton.numerics import INF
from wavepair.paths.triton.sequences import unmasked


@triton.jit
def pack_key_mask(key_mask: Table, bits: tl.tensor, seqlen_k: int, variant: tl.constexpr) -> None:
    """One program turns one block of `key_mask` into its four words."""
    blocks = tl.cdiv(seqlen_k, KEYS)
    sequence, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    thread, bit = tl.arange(0, 4), tl.arange(0, 32)[None, :]
    key = block * KEYS + bit // 2 * 8 + thread[:, None] * 2 + bit % 2
    seen = unmasked(key_mask, sequence, key, key < seqlen_k)
    words = tl.sum(seen.to(tl.int32) << bit, 1)
    tl.store(bits + tl.program_id(0).to(tl.int64) * 4 + thread, words)


@gluon.jit
def load_key_mask(consumer: Consumer, tile: Tile, block: gl.tensor) -> gl.tensor:
    """The block's words of `key_mask`. Call it before the MMAs, which hide the load."""
    words = gl.full([ROWS, 4], -1, gl.int32, SHARES)
    if consumer.mask_bits is not None:
        block += tile.first_key // KEYS
        block += tile.sequence.to(gl.int64) * gl.cdiv(consumer.problem.seqlen_k, KEYS)
        thread = gl.arange(0, 4, gl.SliceLayout(0, SHARES))
        words &= gl.load(consumer.mask_bits + block * 4 + thread)[None, :]
    return words


@gluon.jit
def apply_window(
    consumer: Consumer, tile: Tile, block: gl.tensor, scores: gl.tensor, seen: gl.tensor
) -> gl.tensor:
    """Hides what is beyond the sequence or outside a row's window, and what `seen` hides."""
    if scores.dtype == gl.float32:  # one compare for each score
        layout: gl.constexpr = scores.type.layout
        start, end = _window(consumer, tile, block, layout)
        key = gl.arange(0, KEYS, gl.SliceLayout(0, layout))[None, :]
        # Bits 1 and 2 of a key come from the lane. Moving them right leaves a constant on the left.
        inside = key & ~6 < end - (key & 6)
        if consumer.variant.tiling.left:
            inside &= key & ~6 >= start - (key & 6)
        scores = gl.where(inside, scores, -INF)
        if consumer.variant.key_mask:
            scores = apply_mask(scores, seen)
    else:
        start, end = _window(consumer, tile, block, SHARES)
        first = 2 * gl.arange(0, 4, gl.SliceLayout(0, SHARES))[None, :]
        seen &= _keys_before(end - first)
        if consumer.variant.tiling.left:
            seen &= ~_keys_before(start - first)
        scores = apply_mask(scores, seen)
    return scores


@gluon.jit
def _window(consumer: Consumer, tile: Tile, block: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    """Each row sees the block's keys [start, end)."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    token, _ = token_and_head(row, consumer.half, consumer.variant.tiling.pack)
    first_key, end = tile.first_key + block * KEYS, tile.seqlen_k
    if consumer.variant.tiling.right:
        end = gl.minimum(tile.window_end + token, end)
    return tile.window_start + token - first_key, end - first_key


@gluon.jit
def apply_mask(scores: gl.tensor, seen: gl.tensor) -> gl.tensor:
    """The scores are fp32, or words of two fp16."""
    per_key: gl.constexpr = scores.shape[1] == KEYS
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    bit = (column >> 3 << 1) | (column & 1) if per_key else column >> 2 << 1
    split = scores.reshape([ROWS, KEYS // 8, 4, 2 if per_key else 1])
    bit = gl.broadcast(1 << bit, scores)[0].reshape(split.shape)
    seen = relabel(seen, gl.SliceLayout(1, gl.SliceLayout(3, split.type.layout)))
    seen = seen.expand_dims(1).expand_dims(3)
    if per_key:
        split = gl.where(seen & bit != 0, split, -INF)
    else:
        split = ptx.mask_halves(split, seen & bit, seen & (bit << 1))
    return relabel_as(split.reshape(scores.shape), scores)


@gluon.jit
def _keys_before(end: gl.tensor) -> gl.tensor:
    """The word of a thread's keys that lie less than `end` after its first."""
    end = gl.maximum(end, 0)
    return ptx.low_bits((end >> 3 << 1) + gl.minimum(end & 7, 2))
