"""Number formats, and the bit operations that the scalar and vector units share."""

import operator
from collections.abc import Callable

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cdnasim.faults import UnknownInstruction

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

SMALLEST_NORMAL = np.finfo(np.float32).tiny

_EIGHT_BIT_FLOATS = {
    "gfx942": {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz},
    "gfx950": {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2},
}


def float_type(arch: str, name: str) -> type[np.generic]:
    """The NumPy type of a narrow float. The same byte means different values on the two chips."""
    types = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, **_EIGHT_BIT_FLOATS[arch]}
    if name not in types:
        raise UnknownInstruction(f"the format {name} is not simulated")
    return types[name]


def flush_denormals(x: NDArray[np.float32]) -> NDArray[np.float32]:
    return x * ~(np.abs(x) < SMALLEST_NORMAL)


def fma(a: NDArray, b: NDArray, c: NDArray) -> NDArray[np.float32]:
    """The product is exact in float64; rounding the sum twice is off once in about 2^29."""
    return (np.multiply(a, b, dtype=np.float64) + c).astype(np.float32)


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
    """A field of a 32-bit value, sign-extended if the value is signed."""
    size = np.int64(1) << np.minimum(width, 32).astype(np.int64)
    field = shift_right(value, offset).astype(np.int64) & (size - 1)
    if value.dtype == np.int32:
        field = np.where(2 * field >= size, field - size, field)
    return field.astype(value.dtype)


def bit_mask(width: NDArray, offset: NDArray) -> NDArray:
    return shift_left(shift_left(np.ones_like(width), width) - 1, offset)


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
