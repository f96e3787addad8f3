"""One level of the tree that orders the tokens, in two launches with a program for each part.

`measure` gives each token a byte for where it lies along its group's direction, and counts the
bytes. `partition` finds the cut in those counts, and moves the tokens. A byte is enough, because
a token that ties at the cut suits either side.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from wavepair.core import sparse_method
from wavepair.paths.triton.arguments import Problem
from wavepair.paths.triton.numerics import convert, steps
from wavepair.paths.triton.sparse.features import rows_at
from wavepair.paths.triton.sparse.tokens import PART, UNIT, nth_head, sample

_SAMPLES = tl.constexpr(sparse_method.SPLIT_SAMPLES)
_ROUNDS = tl.constexpr(sparse_method.SPLIT_ROUNDS)
_CHUNK = tl.constexpr(256)


class Group(NamedTuple):
    head: Any
    start: Any  # in its head's order
    size: Any
    cut: Any  # how many go to the first side; all, if there is nothing to decide
    part: Any  # this program's


@triton.jit
def measure(
    points: tl.tensor, order: tl.tensor, codes: tl.tensor, counts: tl.tensor, problem: Problem,
    depth: int, parts: int, variant: tl.constexpr,
) -> None:  # fmt: skip
    group = _group(problem, depth, parts, variant)
    first = group.part * PART
    if (first < group.size) & (group.cut < group.size):
        sampled = sample(tl.arange(0, _SAMPLES), _SAMPLES, group.size)
        x = _load(points, order, group, sampled, variant)
        if variant.outliers:  # bytes span 1/4 to 64 times the typical squared norm, largest first
            gain, offset = -32.0, 192 + 32 * tl.sum(_log_energy(x)) / _SAMPLES
        else:  # bytes span two mean deviations to either side
            mean = tl.sum(x, 0) / _SAMPLES
            direction, along = _direction(x - mean[None, :])
            gain = 64 * _SAMPLES / tl.maximum(tl.sum(tl.abs(along)), 1e-30)
            offset = 128 - gain * tl.sum(mean * direction)
        histogram = tl.zeros([256], tl.int32)
        for start in steps(first, tl.minimum(first + PART, group.size), _CHUNK):
            place = start + tl.arange(0, _CHUNK)
            x = _load(points, order, group, tl.minimum(place, group.size - 1), variant)
            value = _log_energy(x) if variant.outliers else tl.sum(x * direction[None, :], 1)
            value = value * gain + offset
            code = tl.where(value > 0, tl.minimum(value, 255.0), 0.0).to(tl.int32)  # NaN gives 0
            target = codes + group.head.start + group.start + place
            tl.store(target, code.to(tl.uint8), place < group.size)
            histogram += tl.histogram(code, 256, place < group.size)
        tl.store(counts + tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256), histogram)


@triton.jit
def partition(
    new: tl.tensor, order: tl.tensor, codes: tl.tensor, counts: tl.tensor, problem: Problem,
    depth: int, parts: int, variant: tl.constexpr,
) -> None:  # fmt: skip
    group = _group(problem, depth, parts, variant)
    first, base, splits = group.part * PART, group.head.start + group.start, group.cut < group.size
    if first < group.size:
        byte, row = tl.arange(0, 256), tl.arange(0, 8)[:, None]
        histograms = counts + (tl.program_id(0) - group.part).to(tl.int64) * 256 + byte[None, :]
        total, earlier = tl.zeros([256], tl.int32), tl.zeros([256], tl.int32)
        filled = tl.where(splits, tl.cdiv(group.size, PART), 0)
        for part in steps(0, filled, 8):
            each = tl.load(histograms + (part + row) * 256, part + row < filled, 0)
            total += tl.sum(each, 0)
            earlier += tl.sum(tl.where(part + row < group.part, each, 0), 0)
        below = tl.cumsum(total, 0) < group.cut
        threshold, room = tl.sum(below.to(tl.int32)), group.cut - tl.sum(tl.where(below, total, 0))
        lower = tl.sum(tl.where(below, earlier, 0))
        tied = tl.sum(tl.where(byte == threshold, earlier, 0))

        for start in steps(first, tl.minimum(first + PART, group.size), _CHUNK):
            place = start + tl.arange(0, _CHUNK)
            token = place if variant.outliers else tl.load(order + base + place, place < group.size)
            code = tl.load(codes + base + place, (place < group.size) & splits, 0).to(tl.int32)
            flags = (code < threshold).to(tl.int32) | (code == threshold).to(tl.int32) << 16
            before = tl.cumsum(flags, 0) - flags
            ties = tied + (before >> 16)
            ahead = lower + (before & 0xFFFF) + tl.minimum(ties, room)  # on the first side
            goes_first = (code < threshold) | (code == threshold) & (ties < room)
            moved = tl.where(goes_first, ahead, group.cut + place - ahead)
            tl.store(new + base + tl.where(splits, moved, place), token, place < group.size)
            added = tl.sum(flags)
            lower, tied = lower + (added & 0xFFFF), tied + (added >> 16)
    if not variant.outliers:  # the outliers belong to no group, and stay where they are
        outlier = tl.arange(0, UNIT)
        copies = group.head.is_k & (tl.program_id(0) % (parts << depth) == 0)
        present, at = copies & (outlier < group.head.tokens), group.head.start + outlier
        tl.store(new + at, tl.load(order + at, present), present)


@triton.jit
def _group(problem: Problem, depth: tl.tensor, parts: tl.tensor, variant: tl.constexpr) -> Group:
    """The bits of its number are the sides that lead to it from the root."""
    number = tl.program_id(0) // parts
    head = nth_head(problem, number >> depth)
    if variant.outliers:
        start, size = 0, head.tokens
        cut = tl.where(head.is_k, UNIT, size)
    else:
        start = tl.where(head.is_k, tl.minimum(UNIT, head.tokens), 0)
        size = head.tokens - start
        cut = _half(size)
        for level in steps(0, depth):
            later = number >> (depth - 1 - level) & 1 == 1
            start, size = tl.where(later, start + cut, start), tl.where(later, size - cut, cut)
            cut = _half(size)
    return Group(head, start, size, cut, tl.program_id(0) % parts)


@triton.jit
def _half(size: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.cdiv(size, 2 * UNIT) * UNIT, size)


@triton.jit
def _load(
    points: tl.tensor, order: tl.tensor, group: Group, place: tl.tensor, variant: tl.constexpr
) -> tl.tensor:
    token = place if variant.outliers else tl.load(order + group.head.start + group.start + place)
    return convert(tl.load(rows_at(points, group.head, token)), tl.float32)


@triton.jit
def _log_energy(x: tl.tensor) -> tl.tensor:
    return tl.log2(tl.sum(x * x, 1) + 1e-30)


@triton.jit
def _direction(centered: tl.tensor) -> tl.tuple:
    """And where the sample lies along it."""
    along = tl.arange(0, _SAMPLES) - (_SAMPLES - 1) / 2
    direction = tl.zeros([centered.shape[1]], tl.float32)
    for _ in range(_ROUNDS + 1):
        direction = tl.sum(centered * (along > 0).to(tl.float32)[:, None], 0)
        along = tl.sum(centered * direction[None, :], 1)
    return direction, along
