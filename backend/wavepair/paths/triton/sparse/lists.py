"""Turns each tile's row of errors into its list of exact blocks, in place, with a warp for each.

A sequence's threshold is found by radix selection, a byte in each launch. Ties at it go to the
lower head, tile and block.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from wavepair.core.call import Call
from wavepair.core.sparse_method import Selection
from wavepair.paths.triton.arguments import Problem
from wavepair.paths.triton.numerics import steps
from wavepair.paths.triton.sparse.ranking import ALWAYS
from wavepair.paths.triton.sparse.tokens import UNIT, follow

COUNTED = tl.constexpr(2048)  # errors that one program of `count_low_bytes` takes
QUEUED = tl.constexpr(16)  # tiles that one program of `enqueue` places

_CHUNK = tl.constexpr(256)
# The counters are the attention kernel's ticket, and then for each sequence these.
_HIGH_BYTES, _LOW_BYTES, _HEADS = map(tl.constexpr, (0, 256, 512))  # each head's ties and work


class Lists(NamedTuple):
    """Tiles are numbered by sequence, head and place."""

    order: Any  # the caller's index of each ordered token; see `tokens`
    table: Any  # int16 [tile, blocks]: its exact blocks, in rising order
    lengths: Any  # how many those are
    seen: Any  # [tile, block of means, 4]: the means that it needs, as words of `hopper.mask`
    queue: Any  # the tiles, in the order in which they should start
    counters: Any
    blocks: Any
    mean_blocks: Any

    def selection(self, call: Call, sequence: int) -> Selection:
        """As the PyTorch form has it, so that its result can be compared."""
        q_order, k_order = self.order.long().tensor_split([call.all_heads * call.seqlen_q])
        table = self.table.view(call.batch, call.heads, -1, self.blocks)[sequence].long()
        lengths = self.lengths.view(call.batch, call.heads, -1, 1)[sequence]
        listed = table.where(
            torch.arange(self.blocks, device=table.device) < lengths, table[..., :1]
        )
        return Selection(
            q_order.view(call.batch, call.heads, -1)[sequence],
            k_order.view(call.batch, call.kv_heads, -1)[sequence],
            torch.zeros_like(table, dtype=torch.bool).scatter_(2, listed, True),
        )


class Limits(NamedTuple):
    floor: Any
    budget_high: Any  # in units of 2^30
    budget_low: Any


def counters(batch: int, heads: int) -> int:
    return 1 + batch * (_HEADS.value + 2 * heads)


@triton.jit
def take_floor(
    ties: tl.tensor, problem: Problem, lists: Lists, limits: Limits, variant: tl.constexpr
) -> None:
    """Raises a tile's largest errors to infinity, and counts the high bytes."""
    follow()
    threshold = 0
    for bit in range(15):
        trial = threshold | 0x4000 >> bit
        threshold = tl.where(_count_from(lists, trial) >= limits.floor, trial, threshold)
    room, histogram = limits.floor - _count_from(lists, threshold + 1), tl.zeros([256], tl.int32)
    for start in steps(0, lists.blocks, _CHUNK):
        block = start + tl.arange(0, _CHUNK)
        error = _load(lists, block)
        taken, room = _take(error, threshold, room)
        tl.store(_row(lists) + block, ALWAYS, taken)
        histogram += tl.histogram(tl.where(taken, ALWAYS, error) >> 8 & 255, 256, error >= 0)
    _add(_counters_of(problem, lists, _locate(problem)[0]) + _HIGH_BYTES, histogram)


@triton.jit
def count_low_bytes(
    ties: tl.tensor, problem: Problem, lists: Lists, limits: Limits, variant: tl.constexpr
) -> None:
    """A program takes many tiles' errors, because the programs queue to add to the counters."""
    follow()
    pairs = tl.cast(problem.heads * tl.cdiv(problem.seqlen_q, UNIT), tl.int64) * lists.blocks
    parts = tl.cdiv(pairs, COUNTED)
    sequence, first = tl.program_id(0) // parts, tl.program_id(0) % parts * COUNTED
    own, pair = _counters_of(problem, lists, sequence), first + tl.arange(0, COUNTED)
    high, _ = _find_byte(own + _HIGH_BYTES, _budget(limits))
    error = tl.load(lists.table + sequence * pairs + pair, pair < pairs, -1).to(tl.int32)
    _add(own + _LOW_BYTES, tl.histogram(error & 255, 256, error >> 8 == high))


@triton.jit
def count_ties(
    ties: tl.tensor, problem: Problem, lists: Lists, limits: Limits, variant: tl.constexpr
) -> None:
    follow()
    threshold, _ = _find_threshold(problem, lists, limits)
    count = _count_from(lists, threshold) - _count_from(lists, threshold + 1)
    tl.store(ties + tl.program_id(0), count)
    sequence, head, _ = _locate(problem)
    own = _counters_of(problem, lists, sequence) + _HEADS + 2 * head
    tl.atomic_add(own, count.to(tl.int64), count > 0, sem="relaxed")


@triton.jit
def write(
    ties: tl.tensor, problem: Problem, lists: Lists, limits: Limits, variant: tl.constexpr
) -> None:
    follow()
    threshold, room = _find_threshold(problem, lists, limits)
    sequence, head, place = _locate(problem)
    heads = _counters_of(problem, lists, sequence) + _HEADS
    room -= _sum(heads, head, 2) + _sum(ties + tl.program_id(0) - place, place, 1)
    room, length = tl.minimum(room, lists.blocks), 0
    room = tl.maximum(room, 0).to(tl.int32)
    for nth in steps(0, lists.mean_blocks):
        block = nth * UNIT + tl.arange(0, UNIT)
        error = _load(lists, block)
        exact, room = _take(error, threshold, room)
        exact |= error == ALWAYS
        tl.debug_barrier()  # the list overwrites errors, but only those that have been read
        at = length + tl.cumsum(exact.to(tl.int32), 0) - 1
        tl.store(_row(lists) + at, block.to(tl.int16), exact)
        length += tl.sum(exact.to(tl.int32))
        bits = (~exact & (error >= 0)).to(tl.int32) << (block % UNIT // 8 * 2 + block % 2)
        words = tl.sum(tl.sum(bits.reshape([UNIT // 8, 4, 2]), 2), 0)
        target = lists.seen + (tl.program_id(0).to(tl.int64) * lists.mean_blocks + nth) * 4
        tl.store(target + tl.arange(0, 4), words)
    tl.store(lists.lengths + tl.program_id(0), length)
    tl.atomic_add(heads + 2 * head + 1, tl.cast(length, tl.int64), sem="relaxed")


@triton.jit
def enqueue(
    table: tl.tensor, problem: Problem, lists: Lists, units: int, variant: tl.constexpr
) -> None:
    """Head by head, for L2's sake, and longest first.

    A tile that would outlast all the later heads' work moves forward, among tiles that do not.
    """
    follow()
    tiles = tl.cdiv(problem.seqlen_q, UNIT)
    nth, part = (
        tl.program_id(0) // tl.cdiv(tiles, QUEUED),
        tl.program_id(0) % tl.cdiv(tiles, QUEUED),
    )
    sequence, head = nth // problem.heads, nth % problem.heads
    work = _counters_of(problem, lists, sequence) + _HEADS + 1
    place, first = part * QUEUED + tl.arange(0, QUEUED), sequence * problem.heads * tiles
    later = _sum(work + 2 * (head + 1), problem.heads - 1 - head, 2)
    own = _urgency(lists, nth * tiles, place, tiles, later // units)[:, None]
    ahead, later = tl.zeros([QUEUED, _CHUNK], tl.int32), _sum(work, problem.heads, 2)
    for other in steps(0, problem.heads):
        later -= tl.load(work + 2 * other)
        for start in steps(0, tiles, _CHUNK):
            theirs = start + tl.arange(0, _CHUNK)
            urgency = _urgency(lists, first + other * tiles, theirs, tiles, later // units)
            earlier = (other * tiles + theirs)[None, :] < (head * tiles + place)[:, None]
            ahead += (urgency[None, :] + earlier > own).to(tl.int32)
    tl.store(lists.queue + first + tl.sum(ahead, 1), nth * tiles + place, place < tiles)


@triton.jit
def _urgency(
    lists: Lists, first: tl.tensor, place: tl.tensor, tiles: tl.tensor, later: tl.tensor
) -> tl.tensor:
    """The blocks that each multiprocessor should have left when a tile starts, and its length."""
    length = tl.load(lists.lengths + first + place, place < tiles, 0).to(tl.int64)
    return tl.where(place < tiles, tl.maximum(later, length) << 16 | length, -2)


@triton.jit
def _locate(problem: Problem) -> tl.tuple:
    tiles = tl.cdiv(problem.seqlen_q, UNIT)
    nth = tl.program_id(0) // tiles
    return nth // problem.heads, nth % problem.heads, tl.program_id(0) % tiles


@triton.jit
def _counters_of(problem: Problem, lists: Lists, sequence: tl.tensor) -> tl.tensor:
    return lists.counters + 1 + sequence.to(tl.int64) * (_HEADS + 2 * problem.heads)


@triton.jit
def _row(lists: Lists) -> tl.tensor:
    return lists.table + tl.program_id(0).to(tl.int64) * lists.blocks


@triton.jit
def _load(lists: Lists, block: tl.tensor) -> tl.tensor:
    return tl.load(_row(lists) + block, block < lists.blocks, -1).to(tl.int32)


@triton.jit
def _count_from(lists: Lists, lowest: tl.tensor) -> tl.tensor:
    count = tl.zeros([_CHUNK], tl.int32)
    for start in steps(0, lists.blocks, _CHUNK):
        count += (_load(lists, start + tl.arange(0, _CHUNK)) >= lowest).to(tl.int32)
    return tl.sum(count)


@triton.jit
def _take(error: tl.tensor, threshold: tl.tensor, room: tl.tensor) -> tl.tuple:
    """Those above the threshold, the first `room` of those at it, and the room that is left."""
    tied = (error == threshold).to(tl.int32)
    taken = (error > threshold) | (tied == 1) & (tl.cumsum(tied, 0) <= room)
    return taken, room - tl.sum(tied)


@triton.jit
def _add(bins: tl.tensor, histogram: tl.tensor) -> None:
    tl.atomic_add(bins + tl.arange(0, 256), histogram.to(tl.int64), histogram > 0, sem="relaxed")


@triton.jit
def _budget(limits: Limits) -> tl.tensor:
    return (tl.cast(limits.budget_high, tl.int64) << 30) + limits.budget_low


@triton.jit
def _find_byte(bins: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """That of the `wanted`th largest, and how many with that byte are wanted."""
    counts = tl.load(bins + 255 - tl.arange(0, 256))
    above = tl.cumsum(counts, 0) < wanted
    return 255 - tl.sum(above.to(tl.int32)), wanted - tl.sum(tl.where(above, counts, 0))


@triton.jit
def _find_threshold(problem: Problem, lists: Lists, limits: Limits) -> tl.tuple:
    own = _counters_of(problem, lists, _locate(problem)[0])
    high, wanted = _find_byte(own + _HIGH_BYTES, _budget(limits))
    low, wanted = _find_byte(own + _LOW_BYTES, wanted)
    return high << 8 | low, wanted


@triton.jit
def _sum(values: tl.tensor, count: tl.tensor, stride: tl.constexpr) -> tl.tensor:
    total = tl.zeros([_CHUNK], tl.int64)
    for start in steps(0, count, _CHUNK):
        at = start + tl.arange(0, _CHUNK)
        total += tl.load(values + at * stride, at < count, 0)
    return tl.sum(total)
