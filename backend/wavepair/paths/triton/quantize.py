"""Quantizes 16-bit Q, K and V to FP8: one launch, one pass over memory, no host sync.

Every `BLOCK` tokens of one head of one sequence share a power-of-two descale, counted from the
sequence's first token. So a descale never mixes sequences, and padding never reaches one.

By default Q and K are first multiplied by the same Hadamard matrix, which spreads an outlier
channel over all the others and leaves their product as it was. NaN and Inf become NaN, and move no
descale.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from wavepair.core.call import FP8_DTYPES, Call, Operands
from wavepair.paths.triton import arguments
from wavepair.paths.triton.arguments import Problem, Rows, Table, rows
from wavepair.paths.triton.launch import SCRATCH_BYTES, Constants, Kernel
from wavepair.paths.triton.numerics import convert, dot, steps
from wavepair.paths.triton.sequences import (
    Span,
    clamp,
    head_of,
    load_rows,
    span_of,
    unmasked,
)
from wavepair.paths.triton.tiles import BLOCK

_BLOCK = tl.constexpr(BLOCK)
_JOB_BYTES = 2 * (BLOCK * 128 + 4)  # a block of K and one of V, with their descales
_SCRATCH_BYTES = tl.constexpr(SCRATCH_BYTES)


class Quantized(NamedTuple):
    data: Tensor  # shaped as the input
    descale: Tensor  # fp32 [B, H, blocks]; entries past a sequence's end are not written


def quantize(
    call: Call, operands: Operands, problem: Problem, key_mask: Table | None, dtype: torch.dtype
) -> list[Quantized]:
    """Q, K and V; or Q alone and not rotated, for keys that are FP8 already. Nothing is paged."""
    only_q = call.kv_dtype == dtype
    sizes = (
        (call.seqlen_q, call.heads),
        (call.seqlen_k, call.kv_heads),
        (call.seqlen_k, call.kv_heads),
    )
    results, tensors = [], list[Any]()
    for x, (length, heads) in zip([operands.q] if only_q else operands[:3], sizes, strict=False):
        data = x.new_empty(x.shape, dtype=dtype)
        descale = x.new_empty((call.batch, heads, -(-length // BLOCK)), dtype=torch.float32)
        results.append(Quantized(data, descale))
        tensors += rows(x), rows(data), descale
    tensors += [None] * (9 - len(tensors))
    jobs = [result.descale.numel() for result in results]
    rotation = math.gcd(call.head_dim, 128) if call.precision.rotate and not only_q else 0
    types = f"{call.dtype} {only_q} {arguments.locators(call)}"
    _kernel(types, dtype, call.head_dim, call.head_dim_v, rotation).launch(
        operands.q.device, sum(jobs), problem, key_mask, *tensors,
        call.seqlen_q, call.seqlen_k, jobs[0],
    )  # fmt: skip
    return results


def most_bytes(call: Call) -> int:
    """That `quantize` allocates, if no varlen tensor has rows beyond its sequences."""
    queries = call.all_queries * call.heads * call.head_dim
    descales = call.all_heads * -(-call.seqlen_q // BLOCK)
    if call.kv_dtype in FP8_DTYPES:
        return queries + 4 * descales
    keys = call.batch * call.kv_heads * call.seqlen_k * (call.head_dim + call.head_dim_v)
    descales += 2 * call.batch * call.kv_heads * -(-call.seqlen_k // BLOCK)
    return queries + keys + 4 * descales


class BlockQuantizer:
    """Turns K and V of head dim 128 into the one E4M3 buffer that the Hopper kernel reads.

    It begins with that kernel's scratch, which saves an allocation. For each block and head in turn
    it then has K as [key, channel] and V as [channel, key], V's keys in `operand_order`. Keys that
    no query sees are zeros. Last come the fp32 descales, as [head, block, 2].
    """

    def __init__(self, call: Call) -> None:
        self._heads, self._units = call.kv_heads, call.chip.compute_units
        most_blocks = call.batch * (call.seqlen_k // BLOCK + 2)
        self.most_bytes = SCRATCH_BYTES + most_blocks * call.kv_heads * _JOB_BYTES
        signature = f"{call.dtype} {arguments.locators(call)}"
        self._kernel = _blocks_kernel(signature, call.precision.rotate)

    def __call__(self, problem: Problem, k: Tensor, v: Tensor, key_mask: Table | None) -> Tensor:
        if problem.cu_seqlens_k is None:  # as in `first_block_of`
            jobs = self._heads * problem.batch * -(-problem.seqlen_k // BLOCK)
        else:
            jobs = self._heads * (problem.seqlen_k // BLOCK + problem.batch)
        size, device = SCRATCH_BYTES + jobs * _JOB_BYTES, k.device
        buffer = torch.empty(size, dtype=torch.float8_e4m3fn, device=device)
        programs = 2 * min(jobs, self._units)  # one of K and one of V fit on each multiprocessor
        self._kernel.launch(device, programs, problem, rows(k), rows(v), key_mask, buffer)
        return buffer


def top_exponent(dtype: torch.dtype) -> int:
    """Of the largest power of two that a format holds."""
    return int(math.log2(torch.finfo(dtype).max))


@dataclass(frozen=True)
class _Form(Constants):
    """How one tensor is quantized."""

    dim: int
    width: int  # dim, up to a power of two
    top: int
    rotation: int = 0  # channels that are mixed with each other
    gain: float = 1.0  # on the descale


@dataclass(frozen=True)
class _Variant(Constants):
    types: str
    q: _Form
    k: _Form
    v: _Form


def _variant(types: str, dtype: torch.dtype, dim: int, dim_v: int, rotation: int) -> _Variant:
    top, width = top_exponent(dtype), triton.next_power_of_2(dim)
    return _Variant(
        f"{types} {dtype}",
        # The matrix holds +-1, so that no value is rounded twice. Q's descale normalises it.
        _Form(dim, width, top, rotation, gain=1 / max(rotation, 1)),
        _Form(dim, width, top, rotation),
        _Form(dim_v, triton.next_power_of_2(dim_v), top),
    )


@cache
def _kernel(types: str, dtype: torch.dtype, dim: int, dim_v: int, rotation: int) -> Kernel:
    return Kernel(_quantize, _variant(types, dtype, dim, dim_v, rotation), num_warps=8)


@cache
def _blocks_kernel(types: str, rotate: bool) -> Kernel:
    variant = _variant(types, torch.float8_e4m3fn, 128, 128, 128 * rotate)
    return Kernel(_quantize_blocks, variant, num_warps=8, num_stages=2, maxnreg=128)


@triton.jit
def hadamard_entry(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """+-1 for indices below 128. Rows have scrambled signs, so a constant vector spreads too."""
    bits = row & column
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    bits ^= (row * row * 40503) >> 11
    return 1.0 - 2.0 * (bits & 1)


@triton.jit
def scales_for(largest: tl.tensor, top: tl.constexpr) -> tl.tuple:
    """The power of two that takes `largest` into [2^(top - 1), 2^top), and its inverse."""
    biased = (largest.to(tl.int32, bitcast=True) >> 23) - (top - 1)
    biased = tl.minimum(tl.maximum(biased, 16), 253)
    scale = ((254 - biased) << 23).to(tl.float32, bitcast=True)
    return scale, (biased << 23).to(tl.float32, bitcast=True)


@triton.jit
def operand_order(position: tl.tensor) -> tl.tensor:
    """The key at each position, such that a Hopper thread's scores are its own FP8 operand."""
    return (position & ~14) | ((position & 2) << 2) | ((position & 12) >> 1)


@triton.jit
def first_block_of(problem: Problem, sequence: tl.tensor, start_k: tl.tensor) -> tl.tensor:
    """In a `BlockQuantizer`'s buffer. With a spare block each, varlen needs no prefix sum."""
    if problem.cu_seqlens_k is None:
        block = sequence * tl.cdiv(problem.seqlen_k, _BLOCK)
    else:
        block = start_k // _BLOCK + sequence
    return block


@triton.jit
def unpack_blocks(buffer: tl.tensor, problem: Problem) -> tl.tuple:
    """K and V in a `BlockQuantizer`'s buffer, as pages of one block, and their descales."""
    size: tl.constexpr = _BLOCK * _BLOCK
    blocks = first_block_of(problem, problem.batch, problem.seqlen_k)
    token, head = tl.cast(_BLOCK, tl.int64), tl.cast(2 * size, tl.int64)
    page, keys = head * (problem.heads // problem.group), buffer + _SCRATCH_BYTES
    descales = (keys + page * blocks).to(tl.pointer_type(tl.float32))
    return (
        Rows(keys, page, token, head),
        Rows(keys + size, page, token, head),
        Table(descales, 0, 2 * blocks, 2),
        Table(descales + 1, 0, 2 * blocks, 2),
    )


@triton.jit
def _quantize(
    problem: Problem, key_mask: Table,
    q: Rows, q8: Rows, q_descale: tl.tensor,
    k: Rows, k8: Rows, k_descale: tl.tensor,
    v: Rows, v8: Rows, v_descale: tl.tensor,
    max_seqlen_q: int, max_seqlen_k: int, q_jobs: int, variant: tl.constexpr,
) -> None:  # fmt: skip
    job, index = tl.program_id(0) - q_jobs, tl.arange(0, _BLOCK)
    if job < 0:
        sequence, head, first, place = _block_of(job + q_jobs, problem.heads, max_seqlen_q)
        span = span_of(problem, sequence, k is None)  # Q alone may go with a paged cache
        if first < span.seqlen_q:
            row, present = span.start_q + first + index, first + index < span.seqlen_q
            _copy(q, q8, q_descale + place, sequence, head, row, present, present, variant.q)
    elif k is not None:
        kv_heads = problem.heads // problem.group
        sequence, head, first, place = _block_of(job // 2, kv_heads, max_seqlen_k)
        span = span_of(problem, sequence, False)
        if first < span.seqlen_k:
            row, present = span.start_k + first + index, first + index < span.seqlen_k
            seen = _seen(problem, span, key_mask, sequence, first + index)
            if job % 2 == 0:
                _copy(k, k8, k_descale + place, sequence, head, row, seen, present, variant.k)
            else:
                _copy(v, v8, v_descale + place, sequence, head, row, seen, present, variant.v)


@triton.jit
def _copy(
    source: Rows, target: Rows, descale: tl.tensor, sequence: tl.tensor, head: tl.tensor,
    row: tl.tensor, read: tl.tensor, written: tl.tensor, form: tl.constexpr,
) -> None:  # fmt: skip
    x = _load(source, sequence, head, row, read, form)
    x, unit = _narrow(x, target.base.dtype.element_ty, form)
    tl.store(descale, unit)
    starts = head_of(target, sequence, head) + row.to(tl.int64) * target.token
    channel = tl.arange(0, form.width)[None, :]
    tl.store(starts[:, None] + channel, x, written[:, None] & (channel < form.dim))


@triton.jit
def _quantize_blocks(
    problem: Problem, k: Rows, v: Rows, key_mask: Table, buffer: tl.tensor, variant: tl.constexpr
) -> None:
    k8, v8, k_descales, v_descales = unpack_blocks(buffer, problem)
    if tl.program_id(0) % 2 == 0:
        _write_blocks(problem, k, key_mask, k8, k_descales, variant.k, False)
    else:
        _write_blocks(problem, v, key_mask, v8, v_descales, variant.v, True)


@triton.jit
def _write_blocks(
    problem: Problem, source: Rows, key_mask: Table, target: Rows, descales: Table,
    form: tl.constexpr, transposed: tl.constexpr,
) -> None:  # fmt: skip
    heads, index = problem.heads // problem.group, tl.arange(0, _BLOCK)
    jobs = first_block_of(problem, problem.batch, problem.seqlen_k) * heads
    for job in steps(tl.program_id(0) // 2, jobs, tl.num_programs(0) // 2):
        block, head = job // heads, job % heads
        sequence = _sequence_of(problem, block)
        span = span_of(problem, sequence, False)
        first = (block - first_block_of(problem, sequence, span.start_k)) * _BLOCK
        key = first + (operand_order(index) if transposed else index)
        seen = _seen(problem, span, key_mask, sequence, key)
        x = _load(source, sequence, head, span.start_k + key, seen, form)
        x, descale = _narrow(x, tl.float8e4nv, form)
        if transposed:
            place = index[:, None] + index[None, :] * _BLOCK
        else:
            place = index[:, None] * _BLOCK + index[None, :]
        tl.store(head_of(target, block, head) + place, x)
        tl.store(descales.base + head * descales.head + block * descales.entry, descale)


@triton.jit
def _sequence_of(problem: Problem, block: tl.tensor) -> tl.tensor:
    """The last whose first block is not after this one."""
    if problem.cu_seqlens_k is None:
        low = block // tl.cdiv(problem.seqlen_k, _BLOCK)
    else:
        low, high = 0, problem.batch + 0 * block
        while high - low > 1:
            middle = (low + high) // 2
            start = clamp(tl.load(problem.cu_seqlens_k + middle), 0, problem.seqlen_k)
            later = first_block_of(problem, middle, start) > block
            low, high = tl.where(later, low, middle), tl.where(later, middle, high)
    return low


@triton.jit
def _seen(
    problem: Problem, span: Span, key_mask: Table, sequence: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Whether any query may see a key. The others may hold anything, and must move no descale."""
    first = tl.where(problem.left < 0, 0, span.seqlen_k - span.seqlen_q - problem.left)
    return unmasked(key_mask, sequence, key, (key >= tl.maximum(first, 0)) & (key < span.seqlen_k))


@triton.jit
def _block_of(job: tl.tensor, heads: tl.tensor, max_length: tl.tensor) -> tl.tuple:
    """A job's sequence, head and first token, and its place in [B, H, blocks]."""
    blocks = tl.cdiv(max_length, _BLOCK)
    sequence, head, block = job // heads // blocks, job % heads, job // heads % blocks
    return sequence, head, block * _BLOCK, (sequence * heads + head) * blocks + block


@triton.jit
def _load(
    x: Rows, sequence: tl.tensor, head: tl.tensor, token: tl.tensor, present: tl.tensor,
    form: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    starts = head_of(x, sequence, head) + token.to(tl.int64) * x.token
    return load_rows(starts, present, 0, form.width, form.dim)


@triton.jit
def _narrow(x: tl.tensor, dtype: tl.constexpr, form: tl.constexpr) -> tl.tuple:
    """A block in FP8, and its descale."""
    if form.rotation:
        index = tl.arange(0, form.rotation)
        matrix = convert(hadamard_entry(index[:, None], index[None, :]), x.dtype)
        x = dot(x.reshape(_BLOCK * form.width // form.rotation, form.rotation), matrix).reshape(
            x.shape
        )
    else:
        x = convert(x, tl.float32)
    x = tl.fma(x, 0.0, x)  # Inf would saturate; NaN survives
    scale, descale = scales_for(tl.max(tl.abs(x)), form.top)
    return convert(x * scale, dtype), descale * form.gain
