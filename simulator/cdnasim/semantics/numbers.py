"""Number formats, and the bit operations that the scalar and vector units share."""

import operator
from collections.abc import Callable

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

TYPES: dict[str, type[np.generic]] = {
    "b16": np.uint16,
    "u16": np.uint16,
    "i16": np.int16,
    "f16": np.float16,
    "b32": np.uint32,
    "u32": np.uint32,
    "i32": np.int32,
    "f32": np.float32,
    "b64": np.uint64,
    "u64": np.uint64,
    "i64": np.int64,
}

INTEGER_RELATIONS: dict[str, Callable[..., NDArray]] = {
    "eq": operator.eq,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}

PICKS_OF_THREE: dict[str, Callable[..., NDArray]] = {  # of integers
    "min3": lambda a, b, c: np.minimum(np.minimum(a, b), c),
    "max3": lambda a, b, c: np.maximum(np.maximum(a, b), c),
    "med3": lambda a, b, c: np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c)),
}

SMALLEST_NORMAL = np.finfo(np.float32).tiny

_EIGHT_BIT_FLOATS = {
    "gfx942": {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz},
    "gfx950": {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2},
}
_SUB_BYTE_FLOATS = {
    "fp6": ml_dtypes.float6_e2m3fn,
    "bf6": ml_dtypes.float6_e3m2fn,
    "fp4": ml_dtypes.float4_e2m1fn,
}
_POWERS_OF_TWO = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float64)


def float_type(arch: str, name: str) -> type[np.generic]:
    """The NumPy type of a narrow float. The same byte means different values on the two chips."""
    types = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, **_EIGHT_BIT_FLOATS[arch]}
    return (types | _SUB_BYTE_FLOATS)[name]


def format_bits(name: str) -> int:
    """16 for "bf16", and so on."""
    return int(name.lstrip("bfip"))


def block_scale(codes: NDArray) -> NDArray[np.float64]:
    """An E8M0 byte is 2 ** (code - 127), and 255 is NaN."""
    return _POWERS_OF_TWO[codes]


def power_of_two(scale: NDArray[np.float32]) -> NDArray[np.float64]:
    """The converts use only their scale's exponent."""
    return block_scale(scale.view(np.uint32) >> 23 & 0xFF)


def unpacked(words: NDArray[np.uint32], bits: int) -> NDArray:
    """Registers [register, ...] as their items [item, ...], lowest bits first."""
    items = bits_of(np.moveaxis(words, 0, -1)).reshape(*words.shape[1:], -1, bits)
    codes = np.packbits(items, axis=-1, bitorder="little").view(f"u{-(-bits // 8)}")
    return np.moveaxis(codes[..., 0], -1, 0)


def packed(codes: NDArray, bits: int) -> NDArray[np.uint32]:
    """The inverse of `unpacked`."""
    items = bits_of(np.moveaxis(codes, 0, -1))[..., :bits].reshape(*codes.shape[1:], -1, 32)
    return np.moveaxis(np.packbits(items, axis=-1, bitorder="little").view("u4")[..., 0], -1, 0)


def flush_denormals(x: NDArray[np.float32]) -> NDArray[np.float32]:
    return x * ~(np.abs(x) < SMALLEST_NORMAL)


def fma(a: NDArray, b: NDArray, c: NDArray) -> NDArray[np.float32]:
    """Rounding to float64 first misleads only at an fp32 tie; ties of denormals are not sought."""
    total = np.multiply(a, b, dtype=np.float64) + c
    if ((total.view(np.int64) & 0x1FFFFFFF) == 0x10000000).any():
        total = fma_to_odd(a, b, c)
    return total.astype(np.float32)


def fma_to_odd(a: NDArray, b: NDArray, c: NDArray) -> NDArray[np.float64]:
    """a * b + c, with the last bit set if it is inexact, so that a second rounding is correct."""
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    nudge = (np.abs(error) > 0) & (total.view(np.int64) % 2 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)


def float_extreme(a: NDArray, b: NDArray, greatest: bool, signalling: bool) -> NDArray:
    """max or min, with -0 below +0. A NaN loses, unless it signals and `signalling` is set."""
    result = (np.maximum if greatest else np.minimum)(a, b)
    if np.abs(result).min() > 0:  # no zero and no NaN
        return result
    bits = f"u{a.itemsize}"
    either = (operator.and_ if greatest else operator.or_)(a.view(bits), b.view(bits))
    result = np.where(a == b, either.view(a.dtype), result)
    result = np.where(a != a, b, np.where(b != b, a, result))
    quiet_bit = 1 << np.finfo(a.dtype).nmant - 1
    for x in (b, a) if signalling else ():
        signals = (x != x) & (x.view(bits) & quiet_bit == 0)
        result = np.where(signals, (x.view(bits) | quiet_bit).view(a.dtype), result)
    return result


def saturated(x: NDArray, dtype: type[np.generic]) -> NDArray:
    """Brought into an integer type's range. NaN gives 0."""
    limits = np.iinfo(np.dtype(dtype).name)
    return np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max).astype(dtype)


def shift_left(value: NDArray, count: NDArray) -> NDArray:
    return value << _shift_count(value, count)


def shift_right(value: NDArray, count: NDArray) -> NDArray:
    """Arithmetic for a signed value."""
    return value >> _shift_count(value, count)


def _shift_count(value: NDArray, count: NDArray) -> NDArray:
    return (count & (8 * value.itemsize - 1)).astype(value.dtype)


def multiply_high(a: NDArray, b: NDArray) -> NDArray:
    wide = np.int64 if a.dtype == np.int32 else np.uint64
    return (np.multiply(a, b, dtype=wide) >> wide(32)).astype(a.dtype)


def bit_field(value: NDArray, offset: NDArray, width: NDArray) -> NDArray:
    """Sign-extended if the value is signed."""
    spare = np.maximum(8 * value.itemsize - width.astype(np.int64), 0)
    return shift_right(shift_left(shift_right(value, offset), spare), spare) * (width != 0)


def bit_mask(width: NDArray, offset: NDArray) -> NDArray:
    return shift_left(shift_left(np.ones_like(width), width) - 1, offset)


def truth_table(table: int, a: NDArray, b: NDArray, c: NDArray) -> NDArray:
    """Bit 4a + 2b + c of `table`, at each bit position."""
    result = a & b & c & 0
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def bits_of(x: NDArray) -> NDArray[np.uint8]:
    """Adds an axis with each bit, lowest first."""
    return np.unpackbits(x[..., None].copy().view(np.uint8), axis=-1, bitorder="little")


def count_ones(x: NDArray) -> NDArray[np.uint32]:
    return bits_of(x).sum(axis=-1, dtype=np.uint32)


def reverse_bits(x: NDArray) -> NDArray:
    return np.packbits(bits_of(x)[..., ::-1], axis=-1, bitorder="little").view(x.dtype)[..., 0]


def trailing_zeros(x: NDArray) -> NDArray:
    """-1 for zero, as is `leading_zeros`."""
    return np.where(x == 0, -1, bits_of(x).argmax(axis=-1))


def leading_zeros(x: NDArray) -> NDArray:
    return trailing_zeros(reverse_bits(x))


def leading_sign_bits(x: NDArray) -> NDArray:
    return leading_zeros(np.where(x < 0, ~x, x))
