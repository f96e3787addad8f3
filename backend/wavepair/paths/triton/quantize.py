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

from wavepair.core.call import Call, Operands
from wavepair.paths.triton.launch import SCRATCH_BYTES, Constants, Kernel, Rows, Strides, rows
from wavepair.paths.triton.numerics import convert, dot, steps
from wavepair.paths.triton.sequences import extent, head_of, load_rows
from wavepair.paths.triton.tiles import BLOCK

_BLOCK = tl.constexpr(BLOCK)
FIRST_BLOCK = tl.constexpr(SCRATCH_BYTES)  # its offset in the buffer of a `BlockQuantizer`


class Quantized(NamedTuple):
    data: Tensor  # shaped as the input
    descale: Tensor  # fp32 [B, H, blocks]; entries past a sequence's end are not written


def quantize(call: Call, operands: Operands, dtype: torch.dtype, only_q: bool) -> list[Quantized]:
    """Q, K and V; or Q alone and not rotated, for keys that are FP8 already. Nothing is paged."""
    sizes = (
        (call.seqlen_q, call.heads),
        (call.seqlen_k, call.kv_heads),
        (call.seqlen_k, call.kv_heads),
    )
    results, arguments = [], list[Any]()
    for x, (length, heads) in zip([operands.q] if only_q else operands[:3], sizes, strict=False):
        data = x.new_empty(x.shape, dtype=dtype)
        descale = x.new_empty((call.batch, heads, -(-length // BLOCK)), dtype=torch.float32)
        results.append(Quantized(data, descale))
        arguments += rows(x), rows(data), descale
    arguments += [None] * (9 - len(arguments))
    jobs = [result.descale.numel() for result in results]
    rotation = math.gcd(call.head_dim, 128) if call.precision.rotate and not only_q else 0
    types = f"{call.dtype} {call.varlen} {only_q}"
    _kernel(types, dtype, call.head_dim, call.head_dim_v, rotation).launch(
        operands.q.device, sum(jobs), *arguments, operands.cu_seqlens_q, operands.cu_seqlens_k,
        call.seqlen_q, call.seqlen_k, call.heads, call.kv_heads, jobs[0],
    )  # fmt: skip
    return results


class BlockQuantizer:
    """Turns batched K and V of head dim 128 into the one E4M3 buffer that the Hopper kernel reads.

    It begins with that kernel's scratch, which saves an allocation. For each sequence, head and
    block in turn it then has K as [key, channel] and V as [channel, key], padded with zeros, V's
    keys in `operand_order`. Last come the two fp32 descales of each block.
    """

    def __init__(self, call: Call, k: Strides, v: Strides) -> None:
        jobs = call.batch * call.kv_heads * -(-call.seqlen_k // BLOCK)
        self._bytes = SCRATCH_BYTES + jobs * (2 * BLOCK * 128 + 8)
        self._k, self._v = (*k[:3], call.seqlen_k), (*v[:3], call.seqlen_k)
        self._counts = call.kv_heads, jobs
        self._programs = min(jobs, 2 * call.chip.compute_units)  # as many as fit at once
        self._kernel = _blocks_kernel(call.dtype)

    def __call__(self, k: Tensor, v: Tensor, device: torch.device) -> Tensor:
        buffer = torch.empty(self._bytes, dtype=torch.float8_e4m3fn, device=device)
        sources = Rows(k, *self._k), Rows(v, *self._v)
        self._kernel.launch(device, self._programs, *sources, buffer, *self._counts)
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
def _blocks_kernel(source: torch.dtype) -> Kernel:
    variant = _variant(f"{source}", torch.float8_e4m3fn, 128, 128, 128)
    return Kernel(_quantize_blocks, variant, num_warps=4, num_stages=1)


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
def _quantize(
    q: Rows, q8: Rows, q_descale: tl.tensor,
    k: Rows, k8: Rows, k_descale: tl.tensor,
    v: Rows, v8: Rows, v_descale: tl.tensor,
    starts_q: tl.tensor, starts_k: tl.tensor, len_q: int, len_k: int, heads: int, kv_heads: int,
    q_jobs: int, variant: tl.constexpr,
) -> None:  # fmt: skip
    job = tl.program_id(0) - q_jobs
    if job < 0:
        _quantize_in_shape(job + q_jobs, q, q8, q_descale, starts_q, len_q, heads, variant.q)
    elif k is not None:
        if job % 2 == 0:
            _quantize_in_shape(job // 2, k, k8, k_descale, starts_k, len_k, kv_heads, variant.k)
        else:
            _quantize_in_shape(job // 2, v, v8, v_descale, starts_k, len_k, kv_heads, variant.v)


@triton.jit
def _quantize_in_shape(
    job: tl.tensor, source: Rows, target: Rows, descales: tl.tensor, starts: tl.tensor,
    max_length: tl.tensor, heads: tl.tensor, form: tl.constexpr,
) -> None:  # fmt: skip
    sequence, head, block, place = _block_of(job, heads, max_length)
    first, length = extent(starts, sequence, source.tokens)
    if block * _BLOCK < length:
        token = block * _BLOCK + tl.arange(0, _BLOCK)
        x = _load(source, sequence, head, first + token, token < length, form)
        x, descale = _narrow(x, target.base.dtype.element_ty, form)
        tl.store(descales + place, descale)
        row = head_of(target, sequence, head) + (first + token).to(tl.int64) * target.token
        channel = tl.arange(0, form.width)[None, :]
        tl.store(row[:, None] + channel, x, (token < length)[:, None] & (channel < form.dim))


@triton.jit
def _quantize_blocks(
    k: Rows, v: Rows, buffer: tl.tensor, heads: tl.tensor, jobs: tl.tensor, variant: tl.constexpr
) -> None:
    size: tl.constexpr = _BLOCK * _BLOCK
    buffer += FIRST_BLOCK
    descales = (buffer + jobs.to(tl.int64) * (2 * size)).to(tl.pointer_type(tl.float32))
    index, length = tl.arange(0, _BLOCK), k.tokens
    for job in steps(tl.program_id(0), jobs, tl.num_programs(0)):
        sequence, head, block, place = _block_of(job, heads, length)
        token = block * _BLOCK + index
        keys = _load(k, sequence, head, token, token < length, variant.k)
        token = block * _BLOCK + operand_order(index)
        values = _load(v, sequence, head, token, token < length, variant.v)
        target = tl.multiple_of(buffer + place.to(tl.int64) * (2 * size), 16)
        keys, descale = _narrow(keys, tl.float8e4nv, variant.k)
        tl.store(target + index[:, None] * _BLOCK + index[None, :], keys)
        tl.store(descales + 2 * place, descale)
        values, descale = _narrow(values, tl.float8e4nv, variant.v)
        tl.store(target + size + index[:, None] + index[None, :] * _BLOCK, values)
        tl.store(descales + 2 * place + 1, descale)


@triton.jit
def _block_of(job: tl.tensor, heads: tl.tensor, max_length: tl.tensor) -> tl.tuple:
    """A job's sequence, head and block, and their place in [B, H, blocks]."""
    blocks = tl.cdiv(max_length, _BLOCK)
    sequence, head, block = job // heads // blocks, job % heads, job // heads % blocks
    return sequence, head, block, (sequence * heads + head) * blocks + block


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
