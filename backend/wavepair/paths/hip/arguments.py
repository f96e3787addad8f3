"""The kernels' argument. It mirrors kernels/common/arguments.h, which explains the fields."""

from ctypes import Structure, c_float, c_uint32, c_uint64
from functools import lru_cache


class Divisor(Structure):
    _fields_ = (("value", c_uint32), ("multiplier", c_uint32), ("shift", c_uint32))


@lru_cache(maxsize=1024)
def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, -(-(1 << 31 + shift) // value), shift)


class Tensor(Structure):
    _fields_ = (
        ("base", c_uint64),
        ("batch_stride", c_uint64),
        ("head_stride", c_uint64),
        ("row_stride", c_uint32),
        ("rows", c_uint32),
    )


class Schedule(Structure):
    _fields_ = (
        ("first_split_tile", c_uint32),
        ("split_tiles", Divisor),
        ("parts", Divisor),
        ("xcds", Divisor),
        ("section_heads", Divisor),
        ("section_tiles", Divisor),
        ("equal_tiles", c_uint32),
    )


class Paging(Structure):
    _fields_ = (
        ("table", c_uint64),
        ("table_stride", c_uint64),
        ("page_size", Divisor),
        ("pages", c_uint32),
    )


class Arguments(Structure):
    _fields_ = (
        ("q", Tensor),
        ("k", Tensor),
        ("v", Tensor),
        ("out", Tensor),
        ("lse", c_uint64),
        ("partials", c_uint64),
        ("cu_seqlens_q", c_uint64),
        ("cu_seqlens_k", c_uint64),
        ("paging", Paging),
        ("schedule", Schedule),
        ("kv_heads", Divisor),
        ("heads_per_kv_head", Divisor),
        ("sequences", c_uint32),
        ("causal", c_uint32),
        ("scale_log2", c_float),
    )
