"""One level of the tree that orders the tokens, in three steps.

`aim` finds each group's direction. `measure` gives each token a byte for where it lies along that,
and counts the bytes of each part. `partition` finds the cut in those counts, and moves the tokens.
A byte is enough, because a token that ties at the cut suits either side.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from wavepair.core import sparse_method
from wavepair.paths.triton.arguments import Problem
from wavepair.paths.triton.numerics import convert, dot, steps
from wavepair.paths.triton.sparse.features import rows_at
from wavepair.paths.triton.sparse.tokens import FEATURES, UNIT, follow, nth_head, sample

LINE = tl.constexpr(FEATURES + 4)  # a group's direction and offset, aligned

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
def aim(
    lines: tl.tensor, points: tl.tensor, order: tl.tensor, problem: Problem, depth: int,
    variant: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each group. A token's byte is to be features . direction + offset."""
    follow()
    group, line = _group(problem, depth, 1, variant), lines + tl.program_id(0).to(tl.int64) * LINE
    if group.cut < group.size:
        sampled = sample(tl.arange(0, _SAMPLES), _SAMPLES, group.size)
        x = convert(_load(points, order, group, sampled, variant), tl.float32)
        if variant.outliers:  # bytes span 1/4 to 64 times the typical squared norm, largest first
            offset = 192 + 32 * tl.sum(x) / _SAMPLES
        else:  # bytes span two mean deviations to either side
            mean = tl.sum(x, 0) / _SAMPLES
            direction, along = _direction(x - mean[None, :])
            direction *= 64 * _SAMPLES / tl.maximum(tl.sum(tl.abs(along)), 1e-30)
            direction = convert(convert(direction, tl.bfloat16), tl.float32)
            tl.store(line + tl.arange(0, FEATURES), direction)
            offset = 128 - tl.sum(mean * direction)
        tl.store(line + FEATURES, offset)


@triton.jit
def measure(
    lines: tl.tensor, points: tl.tensor, order: tl.tensor, codes: tl.tensor, counts: tl.tensor,
    problem: Problem, depth: int, parts: int, variant: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    group = _group(problem, depth, parts, variant)
    first, line = group.part * variant.part, lines + (tl.program_id(0) // parts).to(tl.int64) * LINE
    if (first < group.size) & (group.cut < group.size):
        offset = tl.load(line + FEATURES)
        if not variant.outliers:  # in the fewest columns that the matrix unit takes
            direction = tl.load(line + tl.arange(0, FEATURES))[:, None].broadcast_to(FEATURES, 16)
            direction = convert(direction, tl.bfloat16)
        for start in steps(first, tl.minimum(first + variant.part, group.size), _CHUNK):
            place = start + tl.arange(0, _CHUNK)
            x = _load(points, order, group, tl.minimum(place, group.size - 1), variant)
            value = offset + (-32 * x if variant.outliers else tl.max(dot(x, direction), 1))
            code = tl.where(value > 0, tl.minimum(value, 255.0), 0.0).to(tl.int32)  # NaN gives 0
            target = codes + group.head.start + group.start + place
            tl.store(target, code.to(tl.uint8), place < group.size)
        tl.debug_barrier()  # read back, so that each byte is in one thread only
        place = first + tl.arange(0, variant.part)
        stored = tl.load(codes + group.head.start + group.start + place, place < group.size, 0)
        histogram = tl.histogram(stored.to(tl.int32), 256, place < group.size)
        tl.store(counts + tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256), histogram)


@triton.jit
def partition(
    new: tl.tensor, order: tl.tensor, codes: tl.tensor, counts: tl.tensor, problem: Problem,
    depth: int, parts: int, variant: tl.constexpr,
) -> None:  # fmt: skip
    follow()
    group = _group(problem, depth, parts, variant)
    first, base = group.part * variant.part, group.head.start + group.start
    splits = group.cut < group.size
    if first < group.size:
        place = first + tl.arange(0, variant.part)
        token = place if variant.outliers else tl.load(order + base + place, place < group.size)
        code = tl.load(codes + base + place, (place < group.size) & splits, 0).to(tl.int32)

        at_once: tl.constexpr = 1 if variant.fused else 8
        byte, row = tl.arange(0, 256), tl.arange(0, at_once)[:, None]
        histograms = counts + (tl.program_id(0) - group.part).to(tl.int64) * 256 + byte[None, :]
        totals, earliers = tl.zeros([at_once, 256], tl.int32), tl.zeros([at_once, 256], tl.int32)
        filled = tl.where(splits, tl.cdiv(group.size, variant.part), 0)
        for part in steps(0, filled, at_once):
            each = tl.load(histograms + (part + row) * 256, part + row < filled, 0)
            totals += each
            earliers += tl.where(part + row < group.part, each, 0)
        total, earlier = tl.sum(totals, 0), tl.sum(earliers, 0)
        below = tl.cumsum(total, 0) < group.cut
        threshold, room = tl.sum(below.to(tl.int32)), group.cut - tl.sum(tl.where(below, total, 0))

        flags = (code < threshold).to(tl.int32) | (code == threshold).to(tl.int32) << 16
        before = tl.cumsum(flags, 0) - flags
        ties = tl.sum(tl.where(byte == threshold, earlier, 0)) + (before >> 16)
        ahead = tl.sum(tl.where(below, earlier, 0)) + (before & 0xFFFF) + tl.minimum(ties, room)
        goes_first = (code < threshold) | (code == threshold) & (ties < room)
        moved = tl.where(goes_first, ahead, group.cut + place - ahead)
        tl.store(new + base + tl.where(splits, moved, place), token, place < group.size)
    if not variant.outliers:  # the outliers belong to no group, and stay where they are
        outlier = tl.arange(0, UNIT)
        copies = group.head.is_k & (tl.program_id(0) % (parts << depth) == 0)
        present, at = copies & (outlier < group.head.tokens), group.head.start + outlier
        tl.store(new + at, tl.load(order + at, present), present)


@triton.jit
def split(
    new: tl.tensor, lines: tl.tensor, points: tl.tensor, order: tl.tensor, codes: tl.tensor,
    counts: tl.tensor, problem: Problem, depth: int, parts: int, variant: tl.constexpr,
) -> None:  # fmt: skip
    """All three at once, where groups have one part. Their features are then read again from L2."""
    aim(lines, points, order, problem, depth, variant)
    tl.debug_barrier()
    measure(lines, points, order, codes, counts, problem, depth, parts, variant)
    tl.debug_barrier()
    partition(new, order, codes, counts, problem, depth, parts, variant)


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
    """For the outliers, `points` are the norms, and there is no order yet."""
    if variant.outliers:
        pointers = points + group.head.start + place
    else:
        token = tl.load(order + group.head.start + group.start + place)
        pointers = rows_at(points, group.head, token)
    return tl.load(pointers)


@triton.jit
def _direction(centered: tl.tensor) -> tl.tuple:
    """And where the sample lies along it."""
    along = tl.arange(0, _SAMPLES) - (_SAMPLES - 1) / 2
    direction = tl.zeros([centered.shape[1]], tl.float32)
    for _ in range(_ROUNDS + 1):
        direction = tl.sum(centered * (along > 0).to(tl.float32)[:, None], 0)
        along = tl.sum(centered * direction[None, :], 1)
    return direction, along
