"""The pass that finds, for each sequence and KV head, how to smooth Q and K before quantizing.

    k' = (k - mean) / b        q' = q * b        q' . k' = q . k - q . mean

Subtracting one vector from all keys leaves softmax as it was (SageAttention), and b, a power of
two, balances each channel between Q and K (SmoothQuant). Any mean and any b keep the result exact,
so both are estimated from a sample, and a channel that would gain little is left alone.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from wavepair.core.call import Call, Operands
from wavepair.paths.triton import arguments
from wavepair.paths.triton.arguments import Problem, Rows, Table, rows
from wavepair.paths.triton.launch import Constants, Kernel
from wavepair.paths.triton.numerics import INF, convert, steps
from wavepair.paths.triton.sequences import Span, clamp, first_seen, head_of, span_of, unmasked

# The result is bf16 [sequence, KV head, row, channel], with these rows.
MEAN, K_FACTORS, Q_FACTORS, _ROWS = map(tl.constexpr, range(4))

_RUN = tl.constexpr(8)  # the sample is this many runs of this many evenly spaced tokens
_MOST_SHIFT = tl.constexpr(7)  # log2 of b
_MASK_CHUNK = tl.constexpr(128)


@dataclass(frozen=True)
class _Variant(Constants):
    signature: str  # the type, and which optional tensors are given
    dim: int
    width: int  # dim, up to a power of two
    removes_mean: bool
    balances: bool
    overlaps: bool


def is_wanted(call: Call) -> bool:
    return call.precision.rotate or call.precision.removes_mean_key


def most_bytes(call: Call) -> int:
    width = triton.next_power_of_2(call.head_dim)
    return 2 * call.batch * call.kv_heads * _ROWS.value * width * is_wanted(call)


class Smoother:
    def __init__(self, call: Call, overlaps: bool = False) -> None:
        """`overlaps` is for the Hopper kernel's chain of launches, which its launcher describes."""
        variant = _Variant(
            f"{call.dtype} {arguments.locators(call)}", call.head_dim,
            triton.next_power_of_2(call.head_dim), call.precision.removes_mean_key,
            call.precision.rotate, overlaps,
        )  # fmt: skip
        self._kernel = _kernel(variant, overlaps and (call.varlen or call.sparse))
        self._programs, self._size = call.batch * call.kv_heads, most_bytes(call) // 2

    def __call__(self, problem: Problem, operands: Operands, key_mask: Table | None) -> Tensor:
        q, k = operands[:2]
        smoothing = torch.empty(self._size, dtype=torch.bfloat16, device=q.device)
        self._kernel.launch(
            q.device, self._programs, problem, rows(q), rows(k), key_mask, smoothing
        )
        return smoothing


@cache
def _kernel(variant: _Variant, starts_early: bool) -> Kernel:
    options = {"launch_pdl": True} if starts_early else {}  # which AMD's backend does not know
    return Kernel(_smooth, variant, num_warps=8, **options)


@triton.jit
def row_of(
    smoothing: tl.tensor, problem: Problem, sequence: tl.tensor, kv_head: tl.tensor,
    row: tl.constexpr, width: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    head = sequence.to(tl.int64) * (problem.heads // problem.group) + kv_head
    return smoothing + (head * _ROWS + row) * width


@triton.jit
def _smooth(
    problem: Problem, q: Rows, k: Rows, key_mask: Table, smoothing: tl.tensor, variant: tl.constexpr
) -> None:
    if variant.overlaps:
        tl.extra.cuda.gdc_launch_dependents()
    kv_heads = problem.heads // problem.group
    sequence, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    means, variances = _moments(_sample(problem, q, k, key_mask, sequence, kv_head, variant))
    mean, q_mean = tl.split(tl.trans(means))
    variance, q_variance = tl.split(tl.trans(variances))

    # A mean under 0.7 deviations adds under 23% to the error. The bound is 5.6 times the sample's
    # noise, so that no window or mask makes the self-check's keys seem to have a mean.
    removes = (2 * mean * mean > variance) & variant.removes_mean

    # b = (rms k / rms q)^(1/2) equalizes the two. But each side is only brought down as far as its
    # other channels: more would gain little, and risk the rows that the sample missed.
    k_size = _relative_size(tl.where(removes, variance, mean * mean + variance))
    q_size = _relative_size(q_mean * q_mean + q_variance)
    log_b = clamp((k_size - q_size) / 2, -tl.maximum(q_size, 0.0), tl.maximum(k_size, 0.0))
    log_b = tl.where((tl.abs(log_b) >= 1) & variant.balances, log_b, 0.0)
    shift = tl.floor(clamp(log_b, -_MOST_SHIFT, _MOST_SHIFT) + 0.5).to(tl.int32)

    target = row_of(smoothing, problem, sequence, kv_head, 0, variant.width)
    target += tl.arange(0, variant.width)
    tl.store(target + MEAN * variant.width, convert(tl.where(removes, mean, 0.0), tl.bfloat16))
    tl.store(target + K_FACTORS * variant.width, _power_of_two(-shift))
    tl.store(target + Q_FACTORS * variant.width, _power_of_two(shift))
    if variant.overlaps:
        tl.extra.cuda.gdc_wait()


@triton.jit
def _sample(
    problem: Problem, q: Rows, k: Rows, key_mask: Table, sequence: tl.tensor, kv_head: tl.tensor,
    variant: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[K or Q, place in a run, run, channel], with Inf for NaN, so that all values are ordered.

    Its keys are ones that some query sees. A run's queries are from all over the group of heads.
    """
    span, is_q = span_of(problem, sequence, False), tl.arange(0, 2)[:, None, None] == 1
    place = tl.arange(0, _RUN)[None, :, None]
    sample, first = tl.arange(0, _RUN)[None, None, :] * _RUN + place, first_seen(problem, span)
    count = tl.where(is_q, span.seqlen_q, _count_keys(span, key_mask, sequence, first))
    token = _spread(sample, count)
    if key_mask is not None:
        token = tl.where(is_q, token, _skip_hidden(span, key_mask, sequence, first, token))

    head = kv_head * problem.group + _spread(place * _RUN, problem.group)
    queries = head_of(q, sequence, head) + tl.cast(span.start_q, tl.int64) * q.token
    keys = head_of(k, sequence, kv_head) + tl.cast(span.start_k + first, tl.int64) * k.token
    starts = tl.where(is_q, queries, keys)
    starts += token.to(tl.uint32).to(tl.int64) * tl.where(is_q, q.token, k.token)
    # With no alignment to use, Triton gives each thread a channel, and reductions stay within it.
    channel = tl.multiple_of(tl.arange(0, variant.width), 1)[None, None, None, :]
    present = (count > 0)[:, :, :, None] & (channel < variant.dim)
    x = convert(tl.load(starts[:, :, :, None] + channel, present, 0.0), tl.float32)
    return tl.where(x == x, x, INF)


@triton.jit
def _spread(sample: tl.tensor, count: tl.tensor) -> tl.tensor:
    """floor((sample + 1/2) / 64 * count)"""
    return (((2 * sample + 1).to(tl.uint64) << 25) * tl.cast(count, tl.uint32) >> 32).to(tl.int32)


@triton.jit
def _count_keys(span: Span, key_mask: Table, sequence: tl.tensor, first: tl.tensor) -> tl.tensor:
    count = span.seqlen_k - first
    if key_mask is not None:
        count = 0
        for start in steps(first, span.seqlen_k, _MASK_CHUNK):
            count += tl.sum(_flags(span, key_mask, sequence, start))
    return count


@triton.jit
def _skip_hidden(
    span: Span, key_mask: Table, sequence: tl.tensor, first: tl.tensor, rank: tl.tensor
) -> tl.tensor:
    """How far after `first` the key lies that has `rank` unmasked ones before it."""
    offset, passed = 0 * rank, 0
    for start in steps(first, span.seqlen_k, _MASK_CHUNK):
        flags = _flags(span, key_mask, sequence, start)
        through = (passed + tl.cumsum(flags, 0))[None, None, None, :]
        offset += tl.sum((through <= rank[:, :, :, None]).to(tl.int32), 3)
        passed += tl.sum(flags)
    return offset


@triton.jit
def _flags(span: Span, key_mask: Table, sequence: tl.tensor, start: tl.tensor) -> tl.tensor:
    key = start + tl.arange(0, _MASK_CHUNK)
    return unmasked(key_mask, sequence, key, key < span.seqlen_k).to(tl.int32)


@triton.jit
def _moments(x: tl.tensor) -> tl.tuple:
    """Each channel's mean and variance, winsorized so that a loud token cannot move them.

    Deviations from the median run's mean are clipped to four times the median run's largest.
    """
    center = _median(tl.sum(x * (1 / _RUN), 1))
    deviation = x - center[:, None, None, :]
    bound = 4 * _median(tl.max(tl.abs(deviation), 1))[:, None, None, :]
    deviation = clamp(deviation, -bound, bound)
    offset = tl.sum(tl.sum(deviation, 1), 1) * (1 / (_RUN * _RUN))
    squares = tl.sum(tl.sum(deviation * deviation, 1), 1) * (1 / (_RUN * _RUN))
    finite = tl.abs(center + offset + squares) < INF
    variance = tl.maximum(squares - offset * offset, 0.0)
    return tl.where(finite, center + offset, 0.0), tl.where(finite, variance, 0.0)


@triton.jit
def _median(x: tl.tensor) -> tl.tensor:
    """The lower one, over the runs."""
    rank = tl.sum((x[:, :, None, :] <= x[:, None, :, :]).to(tl.int32), 1)
    return tl.min(tl.where(rank >= _RUN // 2, x, INF), 1)


@triton.jit
def _relative_size(power: tl.tensor) -> tl.tensor:
    """log2 of each channel's rms over the geometric mean of all that are not zero."""
    size = tl.log2(power) / 2
    counts = tl.abs(size) < INF
    return size - tl.sum(tl.where(counts, size, 0.0)) / tl.sum(counts.to(tl.float32))


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((127 + exponent) << 7).to(tl.int16).to(tl.bfloat16, bitcast=True)
