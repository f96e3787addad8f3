"""Quantizes 16-bit Q, K and V to FP8: one launch, one pass over memory, no host sync.

Every `BLOCK` tokens of one head of one sequence share a power-of-two descale, counted from the
sequence's first token. So a descale never mixes sequences, and padding never reaches one.

Q and K are first multiplied by the same Hadamard matrix, which spreads an outlier channel over all
the others and leaves their product as it was. NaN and Inf become NaN, and move no descale.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from wavepair.call import Call, Operands
from wavepair.paths.triton.launch import Constants, Kernel, Rows, rows
from wavepair.paths.triton.numerics import convert, dot
from wavepair.paths.triton.sequences import extent, head_of, load_rows

BLOCK = 128
_BLOCK = tl.constexpr(BLOCK)


class Quantized(NamedTuple):
    data: Tensor  # shaped as the input, unless transposed
    descale: Tensor  # fp32 [B, H, blocks]; entries past a sequence's end are not written


def quantize(
    call: Call, operands: Operands, dtype: torch.dtype, which: str, transpose_v: bool = False
) -> list[Quantized]:
    """Quantizes the tensors that `which` names, in order: "qkv", "kv" or "q".

    The operands are aligned and not paged. "kv" leaves the rotation of Q to the caller, and "q"
    rotates nothing. With `transpose_v`, V comes as [B, H, blocks, D, BLOCK], padded with zeros
    and with each block's keys in `operand_order`.
    """
    arguments: list[Rows | Tensor | None] = []
    results, programs = [], []
    for name, x, length, heads in (
        ("q", operands.q, call.len_q, call.heads),
        ("k", operands.k, call.len_k, call.kv_heads),
        ("v", operands.v, call.len_k, call.kv_heads),
    ):
        blocks = -(-length // BLOCK)
        programs.append(call.batch * heads * blocks if name in which else 0)
        if name not in which:
            arguments += None, None, None
            continue
        if name == "v" and transpose_v:
            data = x.new_empty((call.batch, heads, blocks, call.head_dim_v, BLOCK), dtype=dtype)
            target = Rows(data, data.stride(0), call.head_dim_v, data.stride(1))
        else:
            data = x.new_empty(x.shape, dtype=dtype)
            target = rows(data)
        descale = x.new_empty((call.batch, heads, blocks), dtype=torch.float32)
        results.append(Quantized(data, descale))
        arguments += rows(x), target, descale
    kernel = _kernel(
        call.dtype, dtype, which, call.varlen, call.head_dim, call.head_dim_v, transpose_v
    )
    kernel.launch(
        operands.q.device, sum(programs), *arguments, operands.cu_seqlens_q, operands.cu_seqlens_k,
        call.len_q, call.len_k, call.heads, call.kv_heads, programs[0],
    )  # fmt: skip
    return results


def top_exponent(dtype: torch.dtype) -> int:
    """Of the largest power of two that an FP8 format holds."""
    return int(math.log2(torch.finfo(dtype).max))


@dataclass(frozen=True)
class _Form(Constants):
    """How one tensor is quantized."""

    dim: int
    width: int  # dim, up to a power of two
    top: int
    rotation: int = 0  # channels that are mixed with each other
    gain: float = 1.0  # on the descale
    transposed: bool = False


@dataclass(frozen=True)
class _Variant(Constants):
    types: str
    q: _Form
    k: _Form
    v: _Form


@cache
def _kernel(
    source: torch.dtype,
    dtype: torch.dtype,
    which: str,
    varlen: bool,
    dim: int,
    dim_v: int,
    transpose_v: bool,
) -> Kernel:
    top, width = top_exponent(dtype), triton.next_power_of_2(dim)
    rotation = math.gcd(dim, 128) if "k" in which else 0
    variant = _Variant(
        f"{source} {dtype} {which} {varlen}",
        # The matrix holds +-1, so that no value is rounded twice. Q's descale normalises it.
        _Form(dim, width, top, rotation, gain=1 / max(rotation, 1)),
        _Form(dim, width, top, rotation),
        _Form(dim_v, triton.next_power_of_2(dim_v), top, transposed=transpose_v),
    )
    return Kernel(_quantize, variant, num_warps=8)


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
    biased = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - (top - 1), 16)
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
    q_programs: int, variant: tl.constexpr,
) -> None:  # fmt: skip
    job = tl.program_id(0) - q_programs
    if job < 0:
        if q is not None:
            _quantize_block(job + q_programs, q, q8, q_descale, starts_q, len_q, heads, variant.q)
    elif k is not None:
        # K has the arithmetic and V has none, so they alternate.
        if job % 2 == 0:
            _quantize_block(job // 2, k, k8, k_descale, starts_k, len_k, kv_heads, variant.k)
        else:
            _quantize_block(job // 2, v, v8, v_descale, starts_k, len_k, kv_heads, variant.v)


@triton.jit
def _quantize_block(
    job: tl.tensor, source: Rows, target: Rows, descales: tl.tensor, starts: tl.tensor,
    max_length: tl.tensor, heads: tl.tensor, form: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(max_length, _BLOCK)
    head, block, sequence = job % heads, job // heads % blocks, job // heads // blocks
    first, length = extent(starts, sequence, max_length)
    if block * _BLOCK < length:
        position = tl.arange(0, _BLOCK)
        token = block * _BLOCK + (operand_order(position) if form.transposed else position)
        present = token < length
        token = (first + token).to(tl.int64)
        x = load_rows(
            head_of(source, sequence, head) + token * source.token, present, 0, form.width, form.dim
        )
        x = _rotate(x, form.rotation) if form.rotation else convert(x, tl.float32)
        x = tl.fma(x, 0.0, x)  # Inf would saturate; NaN survives
        scale, descale = scales_for(tl.max(tl.where(x == x, tl.abs(x), 0.0)), form.top)
        tl.store(descales + (sequence * heads + head) * blocks + block, descale * form.gain)
        x = convert(x * scale, target.base.dtype.element_ty)

        base = head_of(target, sequence, head)
        channel = tl.arange(0, form.width)[None, :]
        if form.transposed:
            base += block.to(tl.int64) * (_BLOCK * form.dim)
            tl.store(base + channel * _BLOCK + position[:, None], x, channel < form.dim)
        else:
            mask = present[:, None] & (channel < form.dim)
            tl.store(base + token[:, None] * target.token + channel, x, mask)


@triton.jit
def _rotate(x: tl.tensor, size: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, size)
    matrix = convert(hadamard_entry(index[:, None], index[None, :]), x.dtype)
    return dot(x.reshape(x.shape[0] * x.shape[1] // size, size), matrix).reshape(x.shape)
