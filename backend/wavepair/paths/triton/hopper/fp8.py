"""A warp group's work in FP8, where every block of keys stands alone until it is folded in.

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

from wavepair.paths.triton.hopper import layouts, ptx
from wavepair.paths.triton.hopper.group import Group, finish, mask, take_queries
from wavepair.paths.triton.hopper.layouts import DIM, KEYS, ROWS, SHARES, per_row, relabel
from wavepair.paths.triton.hopper.schedule import later_blocks, nth_tile, tile_count
from wavepair.paths.triton.hopper.transfers import next_slot, release
from wavepair.paths.triton.numerics import INF, LOG2_E
from wavepair.paths.triton.quantize import scales_for

# Read as FP8, the byte 8 x + 56 is about 2^x: 4% high on average, which the 0.35 offsets. It is
# less than a half so that a row's maximum still rounds to the byte of 2^8.
_LEAN_TOP = gl.constexpr(8 * 8 + 56 - 0.35)
_LAG = gl.constexpr(16)  # a block may weigh 2^_LAG before the sums are rescaled


class Queries(NamedTuple):
    tile: Any
    q: Any
    unit: Any  # each row's descale, times the softmax scale
    descales: Any  # of this head's blocks: K's, then V's


class Sums(NamedTuple):
    acc: Any
    total: Any  # every thread of a row holds all of it
    top: Any  # the logit that they are measured from


class Waiting(NamedTuple):
    """A block between its softmax and its PV."""

    p: Any  # as words
    peak: Any  # each row's largest logit, whose P is 2^8
    v_unit: Any


@gluon.jit
def compute(group: Group, lse: gl.tensor, descales: gl.tensor) -> None:
    causal: gl.constexpr = group.variant.causal
    problem = group.problem
    acc = gl.zeros([ROWS, DIM], gl.float32, layouts.accumulator(DIM, 8))
    total, top = gl.zeros([ROWS, 4], gl.float32, SHARES), gl.max(acc, 1)
    sums = Sums(acc, total, top)
    waiting = Waiting(_narrow(group, _as_words(acc.to(gl.float16))), top, gl.to_tensor(0.0))
    ring = 0, 0
    mbarrier.wait(group.shared.full.index(0), 0)
    count = tile_count(problem, causal)
    for nth in range(count + 1):
        tile = nth_tile(problem, gl.minimum(nth, count - 1), causal)
        kv_head = (tile.sequence * problem.heads + tile.head) // problem.group
        q, unit = _quantize(take_queries(group, nth), group.shared.hadamard)
        own_descales = descales + 2 * kv_head * gl.cdiv(problem.len_k, KEYS)
        queries = Queries(tile, q, unit * problem.scale, own_descales)
        last, more = tile.blocks - 1, nth < count
        sums, waiting, ring = _turn(group, ring, queries, sums, waiting, last, True, more)
        finish(group, nth, sums.acc, sums.total * 0.25, sums.top, lse)
        sums = Sums(acc, total, waiting.peak)

        whole, later = later_blocks(problem, tile, more, causal)
        if causal:
            for back in range(whole, later):
                block = whole + later - 1 - back
                sums, waiting, ring = _turn(group, ring, queries, sums, waiting, block, True, True)
        for back in range(whole):
            block = whole - 1 - back
            sums, waiting, ring = _turn(group, ring, queries, sums, waiting, block, False, True)


@gluon.jit
def _turn(
    group: Group, ring: gl.tuple, queries: Queries, sums: Sums, waiting: Waiting, block: gl.tensor,
    masked: gl.constexpr, more: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """Folds in the waiting block, and leaves `block` waiting. The slot is already full."""
    shared, slot = group.shared, ring[0]
    k_unit, v_unit = (
        gl.load(queries.descales + 2 * block),
        gl.load(queries.descales + 2 * block + 1),
    )
    words, product, row_sums = _multiply(group, slot, queries.q, waiting.p)
    weight, sums = _weigh(waiting.peak, sums)

    words = warpgroup_mma_wait(2, deps=[words])
    if masked:
        words = _as_words(mask(group, _as_scores(words), queries.tile, block))
    words, peak = _exponentiate(group, words, queries.unit * k_unit)

    # This wait also ends a basic block. Without that, ptxas waits for PV before the softmax.
    ring = next_slot(slot, ring[1], group.variant.stages)
    mbarrier.wait(shared.full.index(ring[0]), ring[1], pred=more)
    product, row_sums = warpgroup_mma_wait(0, deps=[product, row_sums])
    release(shared.empty.index(slot))
    acc = gl.fma(product, (weight * waiting.v_unit)[:, None], sums.acc)
    row_sums = relabel(layouts.even_and_odd(row_sums)[0], SHARES)
    total = gl.fma(row_sums, per_row(weight, row_sums), sums.total)
    return Sums(acc, total, sums.top), Waiting(_narrow(group, words), peak, v_unit), ring


@gluon.jit
def _multiply(group: Group, slot: gl.tensor, q: gl.tensor, p: gl.tensor) -> gl.tuple:
    """Starts QK, PV and P's row sums, in that order."""
    k = group.shared.k.index(slot).reshape([KEYS, DIM])
    v = group.shared.v.index(slot).reshape([DIM, KEYS])
    p = gl.join(p, p)
    p = ptx.unpack(relabel(gl.join(p, p).reshape([ROWS, KEYS]), layouts.operand(DIM, 8)), v.dtype)
    ptx.await_turn(group.half)
    words = _as_words(_in_flight(_start(q, k, gl.float16)))
    product = _start(p, v, gl.float32)
    row_sums = _start(relabel(p, layouts.operand(8, 8)), group.shared.ones, gl.float32)
    ptx.give_turn(1 - group.half)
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
def _as_scores(words: gl.tensor) -> gl.tensor:
    bits = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape([ROWS, KEYS])
    return relabel(bits.to(gl.float16, bitcast=True), layouts.accumulator(KEYS, 8))


@gluon.jit
def _quantize(rows: gl.shared_memory_descriptor, hadamard: gl.shared_memory_descriptor) -> gl.tuple:
    """Q rotated as K was and in FP8, and each row's descale."""
    blank = gl.zeros([ROWS, DIM], gl.float32, layouts.accumulator(DIM, 16))
    x = warpgroup_mma(rows, hadamard, blank, use_acc=False)
    x = relabel(gl.fma(x, 0.0, x), layouts.accumulator(DIM, 8))  # Inf would saturate; NaN survives
    scale, descale = scales_for(gl.max(gl.abs(x), 1), 0)  # |q| <= 1 and |k| <= 256, so scores fit
    q = (x * scale[:, None]).to(gl.float8e4nv)
    return gl.convert_layout(q, layouts.operand(KEYS, 8)), descale * (1 / DIM)


@gluon.jit
def _exponentiate(group: Group, words: gl.tensor, unit: gl.tensor) -> gl.tuple:
    """A block's P at 16 bits a value, with each row's largest at 2^8, and that one's logit."""
    lean: gl.constexpr = group.variant.lean
    top = layouts.relabel_as(ptx.max_in_word(gl.reduce(words, 1, ptx.max_of_words)), unit)
    anchor = gl.where(top == -INF, 0.0, top)

    # The slope is capped where the bias, in fp16, would round by half a binade: at logits of 700.
    binade: gl.constexpr = 8 if lean else 1
    steepest = 1024 * binade * ptx.reciprocal(gl.maximum(gl.abs(anchor), 0.25))
    slope = gl.maximum(gl.minimum(unit * (LOG2_E * binade), steepest), 2**-24)
    slope = slope.to(gl.float16).to(gl.float32)
    bias = gl.fma(-anchor, slope, _LEAN_TOP if lean else 8.0)

    slope = per_row(ptx.pack(slope, slope, gl.float16), words)
    bias = per_row(ptx.pack(bias, bias, gl.float16), words)
    words = ptx.rounded_line(words, slope, bias) if lean else ptx.exp2_of_line(words, slope, bias)
    return words, top * gl.maximum(unit, 1e-30)


@gluon.jit
def _narrow(group: Group, words: gl.tensor) -> gl.tensor:
    """Words of FP8. Thread t's has keys 2t, 2t + 1, 2t + 8 and 2t + 9 of 16: `operand_order`."""
    a, b = gl.split(words.reshape([ROWS, KEYS // 16, 2, 4]).permute((0, 1, 3, 2)))
    p = ptx.low_bytes(a, b) if group.variant.lean else ptx.to_fp8(a, b)
    return p.reshape([ROWS, KEYS // 4])


@gluon.jit
def _weigh(peak: gl.tensor, sums: Sums) -> gl.tuple:
    """The weight in `sums` of a block whose largest logit is `peak`, after any rescaling."""
    acc, total, top = sums.acc, sums.total, sums.top
    rise = gl.where(peak == -INF, -INF, (peak - top) * LOG2_E)
    if ptx.any_in_warp(rise > _LAG):
        decay = gl.exp2(-gl.maximum(rise, 0.0))
        acc *= decay[:, None]
        total *= per_row(decay, total)
        top, rise = gl.maximum(top, peak), gl.minimum(rise, 0.0)
    return gl.exp2(rise), Sums(acc, total, top)
