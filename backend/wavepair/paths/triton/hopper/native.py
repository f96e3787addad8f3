"""A consumer's main loop in bf16 or fp16. It looks for a row's maximum only when it must.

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
from wavepair.paths.triton.hopper.consumer import Consumer, epilogue, wait_for_q
from wavepair.paths.triton.hopper.layouts import DIM, KEYS, ROWS, per_row, relabel
from wavepair.paths.triton.hopper.listed import MEAN_LOGIT, load_seen_means
from wavepair.paths.triton.hopper.mask import apply_mask, apply_window, load_key_mask
from wavepair.paths.triton.hopper.scheduler import Tile, wait_for_tile
from wavepair.paths.triton.hopper.shared import arrive_together, next_stage
from wavepair.paths.triton.numerics import INF, LOG2_E

# Triton 3.9 copies the registers of an asynchronous MMA. Q then spills, unless QK is synchronous.
_COPIES_OPERANDS = gl.constexpr(not triton.__version__.startswith("3.6."))


class Exponent(NamedTuple):
    """Each row's P is 2^(score * slope + bias)."""

    row_max: Any  # a score, which may be stale
    slope: Any
    bias: Any  # +inf until the row has seen a key, so that any sum overflows


class State(NamedTuple):
    exponent: Any
    p: Any  # of the previous block, as words
    acc: Any
    acc_valid: Any  # a tile's first PV overwrites `acc`, which is cheaper than zeroing it
    row_sum: Any
    ring: Any  # the next stage, and its phase


@gluon.jit
def mainloop(consumer: Consumer) -> None:
    acc = gl.zeros([ROWS, DIM], gl.float32, layouts.accumulator(DIM, 16))
    exponent, p, row_sum = _restart(consumer, acc, gl.max(acc, 1))  # only their types matter
    state = State(
        exponent, p, acc, gl.to_tensor(False), row_sum, (gl.to_tensor(0), gl.to_tensor(0))
    )
    nth, more = 0, gl.to_tensor(True)
    while more:
        q = wait_for_q(consumer, nth).load(layouts.operand(KEYS, 16))
        tile = wait_for_tile(consumer.shared, nth)
        seen = load_key_mask(consumer, tile, tile.blocks - 1)
        scores, out, ring = _gemms(consumer, q, state)
        row_max = state.exponent.row_max * consumer.problem.scale
        epilogue(consumer, nth, out, state.row_sum, row_max)
        scores = apply_window(consumer, tile, tile.blocks - 1, scores, seen)
        exponent, p, row_sum = _restart(consumer, scores, gl.max(scores, 1))
        state = State(exponent, p, out, gl.to_tensor(False), row_sum, ring)

        if consumer.variant.tiling.right:
            state = _steps(consumer, tile, q, state, tile.unmasked_end, tile.blocks - 1, True)
        state = _steps(consumer, tile, q, state, tile.unmasked_start, tile.unmasked_end, False)
        if consumer.variant.tiling.left:
            state = _steps(consumer, tile, q, state, 0, tile.unmasked_start, True)
        if consumer.lists is not None:
            state = _steps(consumer, tile, q, state, 0, tile.unmasked_start, False, True)
        nth, more = nth + 1, tile.exists != 0


@gluon.jit
def _steps(
    consumer: Consumer, tile: Tile, q: gl.tensor, state: State, start: gl.tensor, end: gl.tensor,
    masked: gl.constexpr, means: gl.constexpr = False,
) -> State:  # fmt: skip
    """Blocks [start, end), last to first."""
    for back in range(end - start):
        seen = load_key_mask(consumer, tile, end - 1 - back)
        if means:
            seen = load_seen_means(consumer.lists, tile, end - 1 - back)
        scores, acc, ring = _gemms(consumer, q, state)
        if means:
            scores = apply_mask(scores + MEAN_LOGIT * LOG2_E / _to_log2(consumer), seen)
        elif masked:
            scores = apply_window(consumer, tile, end - 1 - back, scores, seen)
        elif consumer.variant.key_mask:  # noqa: SIM102 (decided at compile time)
            if ptx.any_in_warp(seen != -1):
                scores = apply_mask(scores, seen)
        exponent, p, acc, row_sum = _softmax(consumer, scores, state.exponent, acc, state.row_sum)
        state = State(exponent, p, acc, gl.to_tensor(True), row_sum, ring)
    return state


@gluon.jit
def _gemms(consumer: Consumer, q: gl.tensor, state: State) -> gl.tuple:
    """The next block's scores, and the accumulator with the previous block's PV added."""
    shared, stage, phase = consumer.shared, state.ring[0], state.ring[1]
    k, v = shared.k.index(stage).permute((1, 0)), shared.v.index(stage)
    p = relabel(gl.join(state.p, state.p).reshape([ROWS, KEYS]), layouts.operand(DIM, 16))
    p = ptx.unpack(p, v.dtype)
    mbarrier.wait(shared.full.index(stage), phase)
    ptx.await_turn(consumer.half)
    blank = gl.zeros_like(state.acc)
    if _COPIES_OPERANDS:
        acc = warpgroup_mma(p, v, state.acc, use_acc=state.acc_valid, is_async=True)
        ptx.give_turn(1 - consumer.half)
        scores = warpgroup_mma(q, k, blank, use_acc=False)
        acc = warpgroup_mma_wait(0, deps=[acc])
    else:
        scores = warpgroup_mma(q, k, blank, use_acc=False, is_async=True)
        acc = warpgroup_mma(p, v, state.acc, use_acc=state.acc_valid, is_async=True)
        ptx.give_turn(1 - consumer.half)
        scores, acc = warpgroup_mma_wait(0, deps=[scores, acc])
    arrive_together(shared.empty.index(stage))
    return scores, acc, next_stage(stage, phase, consumer.variant.stages)


@gluon.jit
def _softmax(
    consumer: Consumer, scores: gl.tensor, exponent: Exponent, acc: gl.tensor, row_sum: gl.tensor
) -> gl.tuple:
    p, sums = _exponentiate(consumer, scores, exponent.slope, exponent.bias)
    if ptx.any_in_warp(~(sums < consumer.variant.rescale_threshold)):
        stale = exponent.row_max
        row_max = gl.maximum(stale, gl.max(scores, 1))
        acc_scale = gl.where(row_max == stale, 1.0, gl.exp2((stale - row_max) * _to_log2(consumer)))
        acc *= acc_scale[:, None]
        row_sum *= per_row(acc_scale, row_sum)
        exponent, p, sums = _restart(consumer, scores, row_max)
    return exponent, p, acc, row_sum + sums


@gluon.jit
def _restart(consumer: Consumer, scores: gl.tensor, row_max: gl.tensor) -> gl.tuple:
    """The `Exponent` that puts `row_max` at 2^lift, and `_exponentiate` with it."""
    anchor = gl.where(row_max == -INF, 0.0, row_max)
    # Past 2^24 the bias would round by more than 1. There fp32 scores differ by more than 1 too, so
    # a gentler slope loses nothing.
    slope = gl.minimum(_to_log2(consumer), ptx.reciprocal(gl.abs(anchor) * 2**-24))
    bias = gl.fma(-anchor, slope, consumer.variant.lift)
    p, sums = _exponentiate(consumer, scores, slope, bias)
    return Exponent(row_max, slope, gl.where(row_max == -INF, INF, bias)), p, sums


@gluon.jit
def _exponentiate(
    consumer: Consumer, scores: gl.tensor, slope: gl.tensor, bias: gl.tensor
) -> gl.tuple:
    """P as words, and each thread's share of its row sums."""
    even, odd = layouts.even_and_odd(gl.exp2(gl.fma(scores, slope[:, None], bias[:, None])))
    sums = gl.sum((even + odd).reshape([ROWS, KEYS // 8, 4]), 1)
    return ptx.pack(even, odd, consumer.variant.dtype), relabel(sums, layouts.SHARES)


@gluon.jit
def _to_log2(consumer: Consumer) -> gl.tensor:
    return gl.maximum(consumer.problem.scale * LOG2_E, 1e-30)  # never 0, which would unmask -inf
