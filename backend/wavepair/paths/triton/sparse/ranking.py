"""Pools each block of ordered keys, and estimates the error that its means would cause a tile."""

import triton
import triton.language as tl

from wavepair.core import sparse_method
from wavepair.paths.triton.arguments import Problem, Rows
from wavepair.paths.triton.numerics import INF, LOG2_E, convert, dot, steps
from wavepair.paths.triton.sequences import head_of, load_rows
from wavepair.paths.triton.sparse.tokens import DIM, UNIT, follow, k_start, q_start

ALWAYS = tl.constexpr(0x7F80)  # an error is kept as the bits of a bf16, and this is infinity
ROWS = tl.constexpr(64)  # that one program of `rank` samples

_MAX_GAP = tl.constexpr(sparse_method.MAX_GAP)
_BLOCKS = tl.constexpr(64)  # in one step


@triton.jit
def pool(
    order: tl.tensor, problem: Problem, k: Rows, v: Rows, new_k: Rows, new_v: Rows,
    k_variance: tl.tensor, v_variance: tl.tensor, variant: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each mean, those that only fill the last block of means included."""
    follow()
    means, kv_heads = _means(problem), problem.heads // problem.group
    nth, block = tl.program_id(0) // means, tl.program_id(0) % means
    at = nth // kv_heads, nth % kv_heads
    key = block * UNIT + tl.arange(0, UNIT)
    order += k_start(problem, problem.seqlen_k, at[0], at[1])
    token = tl.load(order + key, key < problem.seqlen_k, -1)
    variance = _pool(k, new_k, at, block, token, means, variant)
    target = k_variance + tl.program_id(0).to(tl.int64) * DIM + tl.arange(0, DIM)
    tl.store(target, convert(tl.where(block == 0, 0.0, variance), tl.bfloat16))
    tl.store(
        v_variance + tl.program_id(0), tl.sum(_pool(v, new_v, at, block, token, means, variant))
    )


@triton.jit
def rank(
    order: tl.tensor, problem: Problem, q: Rows, k_means: Rows, k_variance: tl.tensor,
    v_variance: tl.tensor, errors: tl.tensor, variant: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a few tiles. Its second sweep is transposed, so both sum along registers."""
    follow()
    own: tl.constexpr = ROWS * variant.row_step // UNIT
    tiles, blocks = tl.cdiv(problem.seqlen_q, UNIT), tl.cdiv(problem.seqlen_k, UNIT)
    nth, part = tl.program_id(0) // tl.cdiv(tiles, own), tl.program_id(0) % tl.cdiv(tiles, own)
    sequence, head, whole = nth // problem.heads, nth % problem.heads, problem.seqlen_k // UNIT
    row, tile = (
        (part * ROWS + tl.arange(0, ROWS)) * variant.row_step,
        part * own + tl.arange(0, own),
    )
    token = tl.load(order + q_start(problem, sequence, head) + row, row < problem.seqlen_q, 0)
    x = load_rows(head_of(q, sequence, head) + token * q.token, row < problem.seqlen_q, 0, DIM, DIM)
    scaled = convert(x, tl.float32) * problem.scale
    squares = convert(scaled * scaled, tl.bfloat16)  # 0 in absent rows, which so add no error
    means = head_of(k_means, sequence, head // problem.group)
    first = (nth // problem.group).to(tl.int64) * _means(problem)

    row_max, row_sum = tl.full(row.shape, -INF, tl.float32), tl.zeros(row.shape, tl.float32)
    for start in steps(0, whole, _BLOCKS):
        block = start + tl.arange(0, _BLOCKS)
        mean, variance = _load(means, k_variance + first * DIM, block)
        logits = _logits(problem, dot(x, tl.trans(mean)), dot(squares, tl.trans(variance)))
        logits = tl.where((block < whole)[None, :], logits, -INF)
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(
            tl.exp2(logits - new_max[:, None]), 1
        )
        row_max = new_max
    lse = row_max + tl.log2(row_sum)

    for start in steps(0, blocks, _BLOCKS):
        block = start + tl.arange(0, _BLOCKS)
        mean, variance = _load(means, k_variance + first * DIM, block)
        spread = dot(variance, tl.trans(squares))
        logits = _logits(problem, dot(mean, tl.trans(x)), spread)
        terms = tl.maximum(tl.exp2(2 * (logits - lse[None, :])) * spread, 0.0)  # NaN gives 0
        error = tl.sum(terms.reshape([_BLOCKS, own, ROWS // own]), 2)
        error *= tl.load(v_variance + first + block)[:, None]
        bits = tl.where(error > 0, error, 0.0).to(tl.int32, bitcast=True) >> 16
        always = ((block == 0) | (block == whole))[:, None]
        bits = tl.where(always, ALWAYS, tl.minimum(bits, ALWAYS - 1)).to(tl.int16)
        target = errors + (nth.to(tl.int64) * tiles + tile[None, :]) * blocks + block[:, None]
        tl.store(target, bits, (block < blocks)[:, None] & (tile < tiles)[None, :])


@triton.jit
def _means(problem: Problem) -> tl.tensor:
    return tl.cdiv(problem.seqlen_k, UNIT * UNIT) * UNIT


@triton.jit
def _pool(
    x: Rows, new: Rows, at: tl.tuple, block: tl.tensor, token: tl.tensor, means: tl.tensor,
    variant: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Writes a block's mean and any copy, and returns each channel's variance."""
    rows = load_rows(head_of(x, at[0], at[1]) + token * x.token, token >= 0, 0, DIM, DIM)
    target = head_of(new, at[0], at[1]) + tl.arange(0, DIM)
    if variant.copies:
        key = means + block * UNIT + tl.arange(0, UNIT)
        tl.store(target[None, :] + key[:, None] * DIM, rows, (token >= 0)[:, None])
    wide = convert(rows, tl.float32)
    mean = tl.sum(wide, 0) / UNIT
    tl.store(target + block * DIM, convert(mean, rows.dtype))
    wide -= mean[None, :]
    return tl.sum(wide * wide, 0) / UNIT


@triton.jit
def _load(means: tl.tensor, variances: tl.tensor, block: tl.tensor) -> tl.tuple:
    offsets = block[:, None] * DIM + tl.arange(0, DIM)[None, :]
    return tl.load(means + offsets), tl.load(variances + offsets)


@triton.jit
def _logits(problem: Problem, scores: tl.tensor, spread: tl.tensor) -> tl.tensor:
    """In base 2."""
    return scores * (problem.scale * LOG2_E) + tl.minimum(spread, 2 * _MAX_GAP) * (LOG2_E / 2)
