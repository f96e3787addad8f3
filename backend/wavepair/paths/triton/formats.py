"""Device code that takes a block of 16-bit values to 8 bits. Queries and keys go the same way.

By default they are first multiplied by the same Hadamard matrix, which spreads an outlier channel
over all the others and leaves their product as it was.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from wavepair.paths.triton.launch import Constants
from wavepair.paths.triton.numerics import convert, dot

# Adding it to a float rounds that to an integer, whose two's complement is then in the low bits.
ROUNDER = tl.constexpr(1.5 * 2**23)


@dataclass(frozen=True)
class Form(Constants):
    """How one tensor is quantized."""

    dim: int
    width: int  # dim, up to a power of two
    top: int  # of an FP8 format
    rotation: int = 0  # channels that are mixed with each other


def top_exponent(dtype: torch.dtype) -> int:
    """Of the largest power of two that a format holds."""
    return int(math.log2(torch.finfo(dtype).max))


@triton.jit
def hadamard_entry(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """+-1 for indices below 128. At 128 channels it is the HIP kernels' rotation, reordered.

    Row r has the sign r0 r1 + r2 r3 + r5 r6, by its bits, so that a constant vector spreads too.
    """
    bits = (row & column) ^ (row & (row >> 1) & 0b100101)
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    return 1.0 - 2.0 * (bits & 1)


@triton.jit
def rotate(x: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """The matrix holds +-1, so a product q . k grows by a factor of `form.rotation`.

    Smoothed values may be beyond the range of fp16, so the product is in bf16.
    """
    if form.rotation:
        index = tl.arange(0, form.rotation)
        matrix = convert(hadamard_entry(index[:, None], index[None, :]), tl.bfloat16)
        groups = convert(x, tl.bfloat16).reshape(x.numel // form.rotation, form.rotation)
        x = dot(groups, matrix).reshape(x.shape)
    return x


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr, axis: tl.constexpr, top: tl.constexpr) -> tl.tuple:
    """Codes for fp32 values, and a descale for each row (`axis` 1) or for all (None)."""
    if dtype == tl.int8:
        scale, descale = int8_scales(tl.max(magnitude_bits(x), axis))
        codes = to_int8(x, scale if axis is None else scale[:, None])
    else:
        x = tl.fma(x, 0.0, x)  # Inf would saturate; NaN survives, and moves no descale
        scale, descale = scales_for(tl.max(tl.abs(x), axis), top)
        codes = convert(x * (scale if axis is None else scale[:, None]), dtype)
    return codes, descale


@triton.jit
def scales_for(largest: tl.tensor, top: tl.constexpr) -> tl.tuple:
    """The power of two that takes `largest` into [2^(top - 1), 2^top), and its inverse."""
    biased = (largest.to(tl.int32, bitcast=True) >> 23) - (top - 1)
    biased = tl.minimum(tl.maximum(biased, 16), 253)
    scale = ((254 - biased) << 23).to(tl.float32, bitcast=True)
    return scale, (biased << 23).to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers in the order of |x|, with NaN the greatest."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def int8_scales(largest_bits: tl.tensor) -> tl.tuple:
    """The factor that takes the largest magnitude to 127, and its inverse.

    NaN and Inf have no code, so they make the descale NaN, which spoils all that shares it.
    """
    largest = largest_bits.to(tl.float32, bitcast=True)
    descale = tl.fma(largest, 0.0, tl.maximum(largest * (1 / 127), 2**-118))
    return 1 / descale, descale


@triton.jit
def to_int8(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.fma(x, scale, ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
