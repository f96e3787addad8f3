"""A warp group's work in bf16 or fp16. It looks for a row's maximum only when it must.

P is 2^(score * slope + bias), where the bias places an earlier maximum at 2^lift. A stale maximum
does no harm until P overflows, and the row sum, needed anyway, shows when that is near. Only then
does a warp find the maxima, rescale, and exponentiate again.
"""

from typing import Any, NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from wavepair.paths.triton.hopper import layouts, ptx
from wavepair.paths.triton.hopper.group import Group, finish, mask, take_queries
from wavepair.paths.triton.hopper.layouts import DIM, KEYS, ROWS, per_row, relabel
from wavepair.paths.triton.hopper.schedule import later_blocks, nth_tile, tile_count
from wavepair.paths.triton.hopper.transfers import next_slot, release
from wavepair.paths.triton.numerics import INF, LOG2_E

# Triton 3.9 copies the registers of an asynchronous MMA. Q then spills, unless QK is synchronous.
_COPIES_OPERANDS = gl.constexpr(not triton.__version__.startswith("3.6."))


class Origin(NamedTuple):
    """What each row's P is measured from."""

    top: Any  # a score
    slope: Any
    bias: Any  # +inf until the row has seen a key, so that any sum overflows


@gluon.jit
def compute(group: Group, lse: gl.tensor) -> None:
    causal: gl.constexpr = group.variant.causal
    acc = gl.zeros([ROWS, DIM], gl.float32, layouts.accumulator(DIM, 16))
    origin, p, total = _measure(group, acc, gl.max(acc, 1))  # only their types matter
    ring = 0, 0
    count = tile_count(group.problem, causal)
    for nth in range(count + 1):
        tile = nth_tile(group.problem, gl.minimum(nth, count - 1), causal)
        q = take_queries(group, nth).load(layouts.operand(KEYS, 16))
        scores, acc, ring = _turn(group, ring, q, p, acc)
        finish(group, nth, acc, total, origin.top * group.problem.scale, lse)
        scores = mask(group, scores, tile, tile.blocks - 1)
        origin, p, total = _measure(group, scores, gl.max(scores, 1))
        acc = gl.zeros_like(acc)

        whole, later = later_blocks(group.problem, tile, nth < count, causal)
        if causal:
            for back in range(whole, later):
                scores, acc, ring = _turn(group, ring, q, p, acc)
                scores = mask(group, scores, tile, whole + later - 1 - back)
                origin, p, acc, total = _softmax(group, scores, origin, acc, total)
        for _ in range(whole):
            scores, acc, ring = _turn(group, ring, q, p, acc)
            origin, p, acc, total = _softmax(group, scores, origin, acc, total)


@gluon.jit
def _turn(group: Group, ring: gl.tuple, q: gl.tensor, p: gl.tensor, acc: gl.tensor) -> gl.tuple:
    """The next block's scores, and `acc` with the last block's PV added."""
    shared, slot, phase = group.shared, ring[0], ring[1]
    k, v = shared.k.index(slot).reshape([KEYS, DIM]), shared.v.index(slot).reshape([KEYS, DIM])
    p = ptx.unpack(relabel(gl.join(p, p).reshape([ROWS, KEYS]), layouts.operand(DIM, 16)), v.dtype)
    mbarrier.wait(shared.full.index(slot), phase)
    ptx.await_turn(group.half)
    blank = gl.zeros_like(acc)
    if _COPIES_OPERANDS:
        acc = warpgroup_mma(p, v, acc, is_async=True)
        ptx.give_turn(1 - group.half)
        scores = warpgroup_mma(q, k.permute((1, 0)), blank, use_acc=False)
        acc = warpgroup_mma_wait(0, deps=[acc])
    else:
        scores = warpgroup_mma(q, k.permute((1, 0)), blank, use_acc=False, is_async=True)
        acc = warpgroup_mma(p, v, acc, is_async=True)
        ptx.give_turn(1 - group.half)
        scores, acc = warpgroup_mma_wait(0, deps=[scores, acc])
    release(shared.empty.index(slot))
    return scores, acc, next_slot(slot, phase, group.variant.stages)


@gluon.jit
def _softmax(
    group: Group, scores: gl.tensor, origin: Origin, acc: gl.tensor, total: gl.tensor
) -> gl.tuple:
    p, sums = _exponentiate(group, scores, origin.slope, origin.bias)
    if ptx.any_in_warp(~(sums < group.variant.ceiling)):
        top = gl.maximum(origin.top, gl.max(scores, 1))
        decay = gl.where(top == origin.top, 1.0, gl.exp2((origin.top - top) * _to_log2(group)))
        acc *= decay[:, None]
        total *= per_row(decay, total)
        origin, p, sums = _measure(group, scores, top)
    return origin, p, acc, total + sums


@gluon.jit
def _measure(group: Group, scores: gl.tensor, top: gl.tensor) -> gl.tuple:
    """A new origin at `top`, and `_exponentiate` from it."""
    anchor = gl.where(top == -INF, 0.0, top)
    # Past 2^24 the bias would round by more than 1. There fp32 scores differ by more than 1 too, so
    # a gentler slope loses nothing.
    slope = gl.minimum(_to_log2(group), ptx.reciprocal(gl.abs(anchor) * 2**-24))
    bias = gl.fma(-anchor, slope, group.variant.lift)
    p, sums = _exponentiate(group, scores, slope, bias)
    return Origin(top, slope, gl.where(top == -INF, INF, bias)), p, sums


@gluon.jit
def _exponentiate(group: Group, scores: gl.tensor, slope: gl.tensor, bias: gl.tensor) -> gl.tuple:
    """P as words, and each thread's share of its row sums."""
    even, odd = layouts.even_and_odd(gl.exp2(gl.fma(scores, slope[:, None], bias[:, None])))
    sums = gl.sum((even + odd).reshape([ROWS, KEYS // 8, 4]), 1)
    return ptx.pack(even, odd, group.variant.dtype), relabel(sums, layouts.SHARES)


@gluon.jit
def _to_log2(group: Group) -> gl.tensor:
    return gl.maximum(group.problem.scale * LOG2_E, 1e-30)  # never 0, which would unmask -inf
