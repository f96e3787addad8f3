"""A consumer's main loop in 8 bits, where every block of keys stands alone until it is folded in.

A block's P is measured from that block's own row maximum, so small probabilities keep their bits.
Its product with V starts from zero and is added in fp32, because the matrix unit's FP8 accumulator
is narrower than that. FP8 Q and K give scores in fp16, two to an instruction: finer than they can
tell. INT8 ones give int32.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from wavepair.paths.triton.formats import ROUNDER
from wavepair.paths.triton.hopper import layouts, ptx
from wavepair.paths.triton.hopper.consumer import Consumer, epilogue
from wavepair.paths.triton.hopper.layouts import DIM, KEYS, ROWS, SHARES, per_row, relabel
from wavepair.paths.triton.hopper.listed import MEAN_LOGIT, block_at, load_seen_means
from wavepair.paths.triton.hopper.mask import apply_mask, apply_window, load_key_mask
from wavepair.paths.triton.hopper.queries import Queries, Scales, take_queries
from wavepair.paths.triton.hopper.scheduler import wait_for_tile
from wavepair.paths.triton.hopper.shared import arrive_together, next_stage
from wavepair.paths.triton.numerics import INF, LOG2_E

# Read as FP8, the byte 8 x + 56 is about 2^x: 4% high on average, which the 0.35 offsets. It is
# less than a half so that a row's maximum still rounds to the byte of 2^8.
_LEAN_TOP = gl.constexpr(8 * 8 + 56 - 0.35)
_ROUNDER_BITS = gl.constexpr(0x4B400000)  # 128 products of 127 * 127 cannot reach its exponent
_RESCALE_THRESHOLD = gl.constexpr(16)  # log2 of what a block may weigh before the sums are rescaled


class Sums(NamedTuple):
    acc: Any
    row_sum: Any  # every thread of a row holds all of it
    row_max: Any  # the logit that they are measured from, which may be stale


class Pending(NamedTuple):
    """A block between its softmax and its PV."""

    p: Any  # as words
    block_max: Any  # each row's largest logit, whose P is 2^8
    v_descale: Any


class State(NamedTuple):
    sums: Any
    pending: Any
    ring: Any  # the next stage, which is already full, and its phase


@gluon.jit
def mainloop(consumer: Consumer, scales: Scales) -> None:
    acc = gl.zeros([ROWS, DIM], gl.float32, layouts.accumulator(DIM, 8))
    row_sum, zero = gl.zeros([ROWS, 4], gl.float32, SHARES), gl.max(acc, 1)
    pending = Pending(_narrow(consumer, _as_words(acc.to(gl.float16))), zero, gl.to_tensor(0.0))
    state = State(Sums(acc, row_sum, zero), pending, (gl.to_tensor(0), gl.to_tensor(0)))
    mbarrier.wait(consumer.shared.full.index(0), 0)
    nth, more, bias = 0, gl.to_tensor(True), zero
    while more:
        tile = wait_for_tile(consumer.shared, nth)
        more = tile.exists != 0
        queries = take_queries(consumer, nth, tile, scales)
        state = _step(consumer, queries, state, tile.blocks - 1, True, more)
        sums = state.sums
        epilogue(consumer, nth, sums.acc, sums.row_sum * 0.25, sums.row_max + bias)
        bias = queries.bias
        state = State(Sums(acc, row_sum, state.pending.block_max), state.pending, state.ring)

        if consumer.variant.tiling.right:
            state = _steps(consumer, queries, state, tile.unmasked_end, tile.blocks - 1, True)
        state = _steps(consumer, queries, state, tile.unmasked_start, tile.unmasked_end, False)
        if consumer.variant.tiling.left:
            state = _steps(consumer, queries, state, 0, tile.unmasked_start, True)
        if consumer.lists is not None:
            state = _steps(consumer, queries, state, 0, tile.unmasked_start, False, True)
        nth += 1


@gluon.jit
def _steps(
    consumer: Consumer, queries: Queries, state: State, start: gl.tensor, end: gl.tensor,
    masked: gl.constexpr, means: gl.constexpr = False,
) -> State:  # fmt: skip
    """Blocks [start, end), last to first."""
    for back in range(end - start):
        state = _step(consumer, queries, state, end - 1 - back, masked, True, means)
    return state


@gluon.jit
def _step(
    consumer: Consumer, queries: Queries, state: State, block: gl.tensor, masked: gl.constexpr,
    more: gl.tensor, means: gl.constexpr = False,
) -> State:  # fmt: skip
    """Folds in the pending block, and leaves `block` pending."""
    shared, pending, stage = consumer.shared, state.pending, state.ring[0]
    descale, v_descale = queries.descale, queries.kv_descales
    if consumer.variant.quantized:
        descales = queries.kv_descales + 2 * block_at(consumer.lists, queries.tile, block)
        k_descale, v_descale = gl.load(descales), gl.load(descales + 1)
    seen = load_key_mask(consumer, queries.tile, block)
    if means:
        seen = load_seen_means(consumer.lists, queries.tile, block)
    scores, product, row_sums = _gemms(consumer, stage, queries.q, pending.p)
    weight, sums = _weigh(pending.block_max, state.sums)

    scores = warpgroup_mma_wait(2, deps=[scores])
    if consumer.variant.int8:
        scores = scores.to(gl.float32, bitcast=True)
    if means:
        scores = apply_mask(scores, seen)
    elif masked:
        scores = apply_window(consumer, queries.tile, block, scores, seen)
    elif consumer.variant.key_mask:  # noqa: SIM102 (decided at compile time)
        if ptx.any_in_warp(seen != -1):
            scores = apply_mask(scores, seen)
    if consumer.variant.quantized:
        descale *= k_descale
    if consumer.variant.int8:
        words, block_max = _exponentiate_floats(consumer, scores, descale)
    else:
        words, block_max = _exponentiate_words(consumer, scores, descale)
    if means:
        block_max += MEAN_LOGIT

    # This wait also ends a basic block. Without that, ptxas waits for PV before the softmax.
    ring = next_stage(stage, state.ring[1], consumer.variant.stages)
    mbarrier.wait(shared.full.index(ring[0]), ring[1], pred=more)
    product, row_sums = warpgroup_mma_wait(0, deps=[product, row_sums])
    arrive_together(shared.empty.index(stage))
    acc = gl.fma(product, (weight * pending.v_descale)[:, None], sums.acc)
    row_sums = relabel(layouts.even_and_odd(row_sums)[0], SHARES)
    row_sum = gl.fma(row_sums, per_row(weight, row_sums), sums.row_sum)
    pending = Pending(_narrow(consumer, words), block_max, v_descale)
    return State(Sums(acc, row_sum, sums.row_max), pending, ring)


@gluon.jit
def _gemms(consumer: Consumer, stage: gl.tensor, q: gl.tensor, p: gl.tensor) -> gl.tuple:
    """Starts QK, PV and P's row sums, in that order."""
    k, v = consumer.shared.k.index(stage), consumer.shared.v.index(stage)
    p = gl.join(p, p)
    p = ptx.unpack(relabel(gl.join(p, p).reshape([ROWS, KEYS]), layouts.operand(DIM, 8)), v.dtype)
    ptx.await_turn(consumer.half)
    if consumer.variant.int8:  # read as a float, the sum is ROUNDER + score: it needs no convert
        start = gl.full([ROWS, KEYS], _ROUNDER_BITS, gl.int32, layouts.accumulator(KEYS, 8))
        scores = warpgroup_mma(q, k.permute((1, 0)), start, is_async=True)
    else:
        scores = _as_words(_in_flight(_start(q, k, gl.float16)))
    product = _start(p, v, gl.float32)
    row_sums = _start(relabel(p, layouts.operand(8, 8)), consumer.shared.ones, gl.float32)
    ptx.give_turn(1 - consumer.half)
    return scores, product, row_sums


@gluon.jit
def _start(a: gl.tensor, b: gl.shared_memory_descriptor, dtype: gl.constexpr) -> gl.tensor:
    """a times the transpose of b."""
    columns: gl.constexpr = b.shape[0]
    blank = gl.zeros([ROWS, columns], dtype, layouts.accumulator(columns, 8))
    return warpgroup_mma(a, b.permute((1, 0)), blank, use_acc=False, is_async=True)


@builtin
def _in_flight(token: Any, _semantic: Any = None) -> gl.tensor:
    """An unfinished product as a tensor, to be renamed by `_as_words` and then waited for.

    Waiting for fp16 makes Triton unpack the registers first, and ptxas then serialises every MMA.
    """
    return gl.tensor(token.handle, token.type.tensor_type)


@gluon.jit
def _as_words(scores: gl.tensor) -> gl.tensor:
    even, odd = layouts.even_and_odd(scores.to(gl.uint16, bitcast=True))
    return (even.to(gl.uint32) | odd.to(gl.uint32) << 16).to(gl.int32, bitcast=True)


@gluon.jit
def _exponentiate_words(consumer: Consumer, words: gl.tensor, descale: gl.tensor) -> gl.tuple:
    """A block's P at 16 bits a value, with each row's largest at 2^8, and that one's logit."""
    lean: gl.constexpr = consumer.variant.lean
    block_max = layouts.relabel_as(ptx.max_in_word(gl.reduce(words, 1, ptx.max_of_words)), descale)
    anchor = gl.where(block_max == -INF, 0.0, block_max)

    # The slope is capped where the bias, in fp16, would round by half a binade: at logits of 700.
    binade: gl.constexpr = 8 if lean else 1
    steepest = 1024 * binade * ptx.reciprocal(gl.maximum(gl.abs(anchor), 0.25))
    slope = gl.maximum(gl.minimum(descale * (LOG2_E * binade), steepest), 2**-24)
    slope = slope.to(gl.float16).to(gl.float32)
    bias = gl.fma(-anchor, slope, _LEAN_TOP if lean else 8.0)

    slope = per_row(ptx.pack(slope, slope, gl.float16), words)
    bias = per_row(ptx.pack(bias, bias, gl.float16), words)
    words = ptx.rounded_line(words, slope, bias) if lean else ptx.exp2_of_line(words, slope, bias)
    return words, block_max * gl.maximum(descale, 1e-30)


@gluon.jit
def _exponentiate_floats(consumer: Consumer, scores: gl.tensor, descale: gl.tensor) -> gl.tuple:
    """The same from INT8's scores. They are positive or -inf, so their bits have their order."""
    lean: gl.constexpr = consumer.variant.lean
    block_max = gl.max(scores.to(gl.int32, bitcast=True), 1).to(gl.float32, bitcast=True)
    anchor = gl.where(block_max == -INF, 0.0, block_max)

    # Up to this cap the bias rounds by 1/64 of a binade. At it, INT8's own noise is five binades.
    slope = gl.maximum(gl.minimum(descale * LOG2_E, 1 / 32), 2**-60)
    # Times the smallest subnormal, an fp16's bits are its rounded value.
    slope *= 8 * 2**-24 if lean else 1.0
    bias = gl.fma(-anchor, slope, _LEAN_TOP * 2**-24 if lean else 8.0)
    even, odd = layouts.even_and_odd(gl.fma(scores, slope[:, None], bias[:, None]))
    words = ptx.pack_positive(even, odd) if lean else ptx.exp2(ptx.pack(even, odd, gl.float16))
    return words, (block_max - ROUNDER) * (descale + 2**-126)


@gluon.jit
def _narrow(consumer: Consumer, words: gl.tensor) -> gl.tensor:
    """Words of FP8. Thread t's has keys 2t, 2t + 1, 2t + 8 and 2t + 9 of 16: `operand_order`."""
    a, b = gl.split(words.reshape([ROWS, KEYS // 16, 2, 4]).permute((0, 1, 3, 2)))
    p = ptx.low_bytes(a, b) if consumer.variant.lean else ptx.to_fp8(a, b)
    return p.reshape([ROWS, KEYS // 4])


@gluon.jit
def _weigh(block_max: gl.tensor, sums: Sums) -> gl.tuple:
    """A block's weight in `sums`, which are first rescaled if it would be too great."""
    acc, row_sum, row_max = sums.acc, sums.row_sum, sums.row_max
    rise = gl.where(block_max == -INF, -INF, (block_max - row_max) * LOG2_E)
    if ptx.any_in_warp(rise > _RESCALE_THRESHOLD):
        acc_scale = gl.exp2(-gl.maximum(rise, 0.0))
        acc *= acc_scale[:, None]
        row_sum *= per_row(acc_scale, row_sum)
        row_max, rise = gl.maximum(row_max, block_max), gl.minimum(rise, 0.0)
    return gl.exp2(rise), Sums(acc, row_sum, row_max)
