"""A consumer's main loop in FP8, where every block of keys stands alone until it is folded in.

A block's P is measured from that block's own row maximum, so small probabilities keep their bits.
Its product with V starts from zero and is added in fp32, because the matrix unit's FP8 accumulator
is narrower than that. Scores are fp16, two to an instruction: finer than FP8 Q and K can tell.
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

from wavepair.paths.triton.arguments import Table
from wavepair.paths.triton.hopper import layouts, ptx
from wavepair.paths.triton.hopper.consumer import Consumer, epilogue, wait_for_q
from wavepair.paths.triton.hopper.layouts import DIM, KEYS, ROWS, SHARES, per_row, relabel
from wavepair.paths.triton.hopper.mask import apply_mask, apply_window, load_key_mask
from wavepair.paths.triton.hopper.scheduler import Tile, wait_for_tile
from wavepair.paths.triton.hopper.shared import arrive_together, next_stage
from wavepair.paths.triton.numerics import INF, LOG2_E
from wavepair.paths.triton.quantize import scales_for
from wavepair.paths.triton.sequences import head_of

# Read as FP8, the byte 8 x + 56 is about 2^x: 4% high on average, which the 0.35 offsets. It is
# less than a half so that a row's maximum still rounds to the byte of 2^8.
_LEAN_TOP = gl.constexpr(8 * 8 + 56 - 0.35)
_RESCALE_THRESHOLD = gl.constexpr(16)  # log2 of what a block may weigh before the sums are rescaled


class Queries(NamedTuple):
    tile: Any
    q: Any
    descale: Any  # of each row, times the softmax scale
    # A cache's one descale of V, or a pointer to the descales of K and V in the tile's block 0.
    kv_descales: Any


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
def mainloop(consumer: Consumer, k_descale: Table, v_descale: Table) -> None:
    acc = gl.zeros([ROWS, DIM], gl.float32, layouts.accumulator(DIM, 8))
    row_sum, zero = gl.zeros([ROWS, 4], gl.float32, SHARES), gl.max(acc, 1)
    pending = Pending(_narrow(consumer, _as_words(acc.to(gl.float16))), zero, gl.to_tensor(0.0))
    state = State(Sums(acc, row_sum, zero), pending, (gl.to_tensor(0), gl.to_tensor(0)))
    mbarrier.wait(consumer.shared.full.index(0), 0)
    nth, more = 0, gl.to_tensor(True)
    while more:
        tile = wait_for_tile(consumer.shared, nth)
        more = tile.exists != 0
        queries = _take_queries(consumer, nth, tile, k_descale, v_descale)
        state = _step(consumer, queries, state, tile.blocks - 1, True, more)
        epilogue(consumer, nth, state.sums.acc, state.sums.row_sum * 0.25, state.sums.row_max)
        state = State(Sums(acc, row_sum, state.pending.block_max), state.pending, state.ring)

        if consumer.variant.tiling.right:
            state = _steps(consumer, queries, state, tile.unmasked_end, tile.blocks - 1, True)
        state = _steps(consumer, queries, state, tile.unmasked_start, tile.unmasked_end, False)
        if consumer.variant.tiling.left:
            state = _steps(consumer, queries, state, 0, tile.unmasked_start, True)
        nth += 1


@gluon.jit
def _steps(
    consumer: Consumer, queries: Queries, state: State, start: gl.tensor, end: gl.tensor,
    masked: gl.constexpr,
) -> State:  # fmt: skip
    """Blocks [start, end), last to first."""
    for back in range(end - start):
        state = _step(consumer, queries, state, end - 1 - back, masked, True)
    return state


@gluon.jit
def _step(
    consumer: Consumer, queries: Queries, state: State, block: gl.tensor, masked: gl.constexpr,
    more: gl.tensor,
) -> State:  # fmt: skip
    """Folds in the pending block, and leaves `block` pending."""
    shared, pending, stage = consumer.shared, state.pending, state.ring[0]
    descale, v_descale = queries.descale, queries.kv_descales
    if consumer.variant.quantized:
        k_descale = gl.load(queries.kv_descales + 2 * block)
        v_descale = gl.load(queries.kv_descales + 2 * block + 1)
    seen = load_key_mask(consumer, queries.tile, block)
    words, product, row_sums = _gemms(consumer, stage, queries.q, pending.p)
    weight, sums = _weigh(pending.block_max, state.sums)

    words = warpgroup_mma_wait(2, deps=[words])
    if masked:
        words = apply_window(consumer, queries.tile, block, words, seen)
    elif consumer.variant.key_mask:  # noqa: SIM102 (decided at compile time)
        if ptx.any_in_warp(seen != -1):
            words = apply_mask(words, seen)
    if consumer.variant.quantized:
        descale *= k_descale
    words, block_max = _exponentiate(consumer, words, descale)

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
    words = _as_words(_in_flight(_start(q, k, gl.float16)))
    product = _start(p, v, gl.float32)
    row_sums = _start(relabel(p, layouts.operand(8, 8)), consumer.shared.ones, gl.float32)
    ptx.give_turn(1 - consumer.half)
    return words, product, row_sums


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
def _take_queries(
    consumer: Consumer, nth: gl.tensor, tile: Tile, k_descale: Table, v_descale: Table
) -> Queries:
    """Quantizes Q, rotated if K was. Its scale keeps every score within fp16."""
    kv_descales = head_of(k_descale, tile.sequence, tile.kv_head)
    if consumer.variant.quantized:
        kv_descales += 2 * (tile.k_start + tile.first_key // KEYS)
        gain, sign = 1.0, 1.0
    else:  # a row's largest score must be its largest logit, so Q takes the descale's sign
        gain = gl.load(kv_descales)
        sign = gl.fma(gain, 0.0, (gain > 0).to(gl.float32) - (gain < 0).to(gl.float32))
        kv_descales = gl.load(head_of(v_descale, tile.sequence, tile.kv_head))
    rows = wait_for_q(consumer, nth)
    if consumer.variant.rotate:
        blank = gl.zeros([ROWS, DIM], gl.float32, layouts.accumulator(DIM, 16))
        x = warpgroup_mma(rows, consumer.shared.hadamard, blank, use_acc=False)
        x = relabel(gl.fma(x, 0.0, x), layouts.accumulator(DIM, 8))  # Inf would saturate, not NaN
        scale, descale = scales_for(gl.max(gl.abs(x), 1), 0)  # |q| <= 1 and |k| <= 256
        descale *= 1 / DIM
    else:
        x = rows.load(layouts.accumulator(DIM, 8)).to(gl.float32)
        x = gl.fma(x, 0.0, x * sign)
        # |k| <= 448, and |q| sums to 128 at most. That leaves more range below an outlier channel.
        scale, descale = scales_for(gl.sum(gl.abs(x), 1), 7)
        descale *= gl.abs(gain)
    q = gl.convert_layout((x * scale[:, None]).to(gl.float8e4nv), layouts.operand(KEYS, 8))
    return Queries(tile, q, descale * consumer.problem.scale, kv_descales)


@gluon.jit
def _exponentiate(consumer: Consumer, words: gl.tensor, descale: gl.tensor) -> gl.tuple:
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
