"""Quantizes Q, K and V for the portable kernel: after `smoothing`, one pass, and no host sync.

Every query has a descale. Every `BLOCK` keys of one head share one for K and one for V, counted
from their sequence's first key. So a descale never mixes sequences, and padding never reaches one.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from wavepair.core.call import FP8_DTYPES, Call, Operands, empty_lse
from wavepair.paths.triton import arguments, smoothing
from wavepair.paths.triton.arguments import Problem, Rows, Table, rows
from wavepair.paths.triton.formats import Form, narrow, rotate, top_exponent
from wavepair.paths.triton.launch import Constants, Kernel
from wavepair.paths.triton.numerics import convert
from wavepair.paths.triton.sequences import head_of, is_seen, load_rows, span_of
from wavepair.paths.triton.smoothing import K_FACTORS, MEAN, Q_FACTORS, Smoother, row_of
from wavepair.paths.triton.tiles import BLOCK

_BLOCK = tl.constexpr(BLOCK)


class Quantized(NamedTuple):
    codes: Rows  # shaped as the input
    descales: Table | None  # fp32: Q's are shaped as the LSE, and the others are [B, H, blocks]


class Quantizer:
    """Of Q, K and V; or of Q alone, for keys that are FP8 already. Nothing is paged."""

    def __init__(self, call: Call, fp8: torch.dtype) -> None:
        self._call, self._only_q = call, call.kv_dtype in FP8_DTYPES
        self._qk_dtype, self._v_dtype = torch.int8 if call.precision.qk == "int8" else fp8, fp8
        self._smooth = Smoother(call) if smoothing.is_wanted(call) else None
        self._kernel = _kernel(_variant(call, fp8))
        self._kv_blocks = 0 if self._only_q else -(-call.seqlen_k // BLOCK)
        kv_heads = call.batch * call.kv_heads
        # If no varlen tensor has rows beyond its sequences.
        self.most_bytes = (
            call.all_queries * call.heads * (call.head_dim + 8)
            + kv_heads * self._kv_blocks * (BLOCK * (call.head_dim + call.head_dim_v) + 8)
            + smoothing.most_bytes(call)
        )

    def __call__(
        self, problem: Problem, operands: Operands, key_mask: Table | None
    ) -> tuple[list[Quantized], Table | None]:
        """Also gives q . mean(K), which the scores lack, shaped as the LSE."""
        call, (q, k, v) = self._call, operands[:3]
        table = self._smooth(problem, operands, key_mask) if self._smooth else None
        q_bias = arguments.lse(empty_lse(q)) if call.precision.removes_mean_key else None
        results = [Quantized(_codes(q, self._qk_dtype), arguments.lse(empty_lse(q)))]
        if not self._only_q:
            for x, dtype in (k, self._qk_dtype), (v, self._v_dtype):
                blocks = call.batch, call.kv_heads, self._kv_blocks
                descales = x.new_empty(blocks, dtype=torch.float32)
                results.append(Quantized(_codes(x, dtype), Table(descales, *descales.stride())))
        tensors: list[Any] = []
        for x, result in zip((q, k, v), results, strict=False):
            tensors += rows(x), *result
        tensors += [None] * (9 - len(tensors))
        q_jobs = call.all_heads * -(-call.seqlen_q // BLOCK)
        self._kernel.launch(
            q.device, q_jobs + 2 * call.batch * call.kv_heads * self._kv_blocks, problem, key_mask,
            table, *tensors, q_bias, call.seqlen_q, call.seqlen_k, q_jobs,
        )  # fmt: skip
        return results, q_bias


def _codes(x: Tensor, dtype: torch.dtype) -> Rows:
    return rows(x.new_empty(x.shape, dtype=dtype))


@dataclass(frozen=True)
class _Variant(Constants):
    signature: str  # the types, and which optional tensors are given
    qk: Form
    v: Form


def _variant(call: Call, fp8: torch.dtype) -> _Variant:
    precision, dim, dim_v, top = call.precision, call.head_dim, call.head_dim_v, top_exponent(fp8)
    types = call.dtype, call.kv_dtype, fp8, precision.qk, precision.removes_mean_key
    # At other head dims, a wider rotation would round the self-check's sample.
    rotation = 128 if dim == 128 else math.gcd(dim, 64)
    return _Variant(
        f"{types} {arguments.locators(call)}",
        Form(dim, triton.next_power_of_2(dim), top, rotation * precision.rotate),
        Form(dim_v, triton.next_power_of_2(dim_v), top),
    )


@cache
def _kernel(variant: _Variant) -> Kernel:
    return Kernel(_quantize, variant, num_warps=8)


@triton.jit
def _quantize(
    problem: Problem, key_mask: Table, smoothing: tl.tensor,
    q: Rows, q8: Rows, q_descale: Table,
    k: Rows, k8: Rows, k_descale: Table,
    v: Rows, v8: Rows, v_descale: Table,
    q_bias: Table, max_seqlen_q: int, max_seqlen_k: int, q_jobs: int, variant: tl.constexpr,
) -> None:  # fmt: skip
    job, index = tl.program_id(0) - q_jobs, tl.arange(0, _BLOCK)
    if job < 0:
        sequence, head, first = _block_of(job + q_jobs, problem.heads, max_seqlen_q)
        span = span_of(problem, sequence, k is None)  # Q alone may go with a paged cache
        if first < span.seqlen_q:
            row, present = span.start_q + first + index, first + index < span.seqlen_q
            _write_queries(
                problem, smoothing, q, q8, q_descale, q_bias, sequence, head, row, present,
                variant.qk,
            )  # fmt: skip
    elif k is not None:
        sequence, head, first = _block_of(job // 2, problem.heads // problem.group, max_seqlen_k)
        span = span_of(problem, sequence, False)
        if first < span.seqlen_k:
            row, present = span.start_k + first + index, first + index < span.seqlen_k
            seen = is_seen(problem, span, key_mask, sequence, first + index)
            if job % 2 == 0:
                x, unit = _encode(problem, smoothing, k, k8, sequence, head, row, seen, variant.qk)
                _store(k8, sequence, head, row, present, x, variant.qk)
                tl.store(head_of(k_descale, sequence, head) + first // _BLOCK, unit)
            else:
                y, unit = _encode(problem, None, v, v8, sequence, head, row, seen, variant.v)
                _store(v8, sequence, head, row, present, y, variant.v)
                tl.store(head_of(v_descale, sequence, head) + first // _BLOCK, unit)


@triton.jit
def _write_queries(
    problem: Problem, smoothing: tl.tensor, q: Rows, q8: Rows, descales: Table, bias: Table,
    sequence: tl.tensor, head: tl.tensor, row: tl.tensor, present: tl.tensor, form: tl.constexpr,
) -> None:  # fmt: skip
    x, kv_head = _load(q, sequence, head, row, present, form), head // problem.group
    if bias is not None:
        mean = _smoothing_row(smoothing, problem, sequence, kv_head, MEAN, form)
        tl.store(head_of(bias, sequence, head) + row, tl.sum(x * mean, 1), present)
    if form.rotation:
        x *= _smoothing_row(smoothing, problem, sequence, kv_head, Q_FACTORS, form)
    x, descale = narrow(rotate(x, form), q8.base.dtype.element_ty, 1, form.top)
    if form.rotation:
        descale *= 1 / form.rotation
    _store(q8, sequence, head, row, present, x, form)
    tl.store(head_of(descales, sequence, head) + row, descale, present)


@triton.jit
def _block_of(job: tl.tensor, heads: tl.tensor, max_length: tl.tensor) -> tl.tuple:
    """A job's sequence, head and first token."""
    blocks = tl.cdiv(max_length, _BLOCK)
    return job // heads // blocks, job % heads, job // heads % blocks * _BLOCK


@triton.jit
def _encode(
    problem: Problem, smoothing: tl.tensor, source: Rows, target: Rows, sequence: tl.tensor,
    head: tl.tensor, row: tl.tensor, seen: tl.tensor, form: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A block of K or V in the format of `target`, and its descale."""
    x = _load(source, sequence, head, row, seen, form)
    if smoothing is not None:
        mean = _smoothing_row(smoothing, problem, sequence, head, MEAN, form)
        factors = _smoothing_row(smoothing, problem, sequence, head, K_FACTORS, form)
        x = tl.fma(tl.where(seen, -1.0, 0.0)[:, None], mean, x) * factors
    return narrow(rotate(x, form), target.base.dtype.element_ty, None, form.top)


@triton.jit
def _smoothing_row(
    smoothing: tl.tensor, problem: Problem, sequence: tl.tensor, kv_head: tl.tensor,
    row: tl.constexpr, form: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    start = row_of(smoothing, problem, sequence, kv_head, row, form.width)
    return convert(tl.load(start + tl.arange(0, form.width)), tl.float32)[None, :]


@triton.jit
def _load(
    x: Rows, sequence: tl.tensor, head: tl.tensor, row: tl.tensor, present: tl.tensor,
    form: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    starts = head_of(x, sequence, head) + row.to(tl.int64) * x.token
    return convert(load_rows(starts, present, 0, form.width, form.dim), tl.float32)


@triton.jit
def _store(
    x: Rows, sequence: tl.tensor, head: tl.tensor, row: tl.tensor, present: tl.tensor,
    codes: tl.tensor, form: tl.constexpr,
) -> None:  # fmt: skip
    starts = head_of(x, sequence, head) + row.to(tl.int64) * x.token
    channel = tl.arange(0, form.width)[None, :]
    tl.store(starts[:, None] + channel, codes, present[:, None] & (channel < form.dim))
