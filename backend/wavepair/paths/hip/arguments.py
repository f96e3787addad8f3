"""The kernels' argument. It mirrors kernels/common/params.h, which explains the fields."""

from ctypes import Structure, c_float, c_uint32, c_uint64
from functools import lru_cache


class FastDivmod(Structure):
    _fields_ = (("value", c_uint32), ("multiplier", c_uint32), ("shift", c_uint32))


@lru_cache(maxsize=1024)
def divisor(value: int) -> FastDivmod:
    shift = (value - 1).bit_length()
    return FastDivmod(value, -(-(1 << 31 + shift) // value), shift)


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
        ("split_tiles", FastDivmod),
        ("kv_splits", FastDivmod),
        ("xcds", FastDivmod),
        ("section_heads", FastDivmod),
        ("section_tiles", FastDivmod),
        ("equal_tiles", c_uint32),
    )


class Paging(Structure):
    _fields_ = (
        ("table", c_uint64),
        ("table_stride", c_uint64),
        ("page_size", FastDivmod),
        ("pages", c_uint32),
    )


class Descale(Structure):
    _fields_ = (("base", c_uint64), ("sequence_stride", c_uint32), ("head_stride", c_uint32))


class Params(Structure):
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
        ("kv_heads", FastDivmod),
        ("heads_per_kv_head", FastDivmod),
        ("sequences", c_uint32),
        ("causal", c_uint32),
        ("scale_log2", c_float),
        ("k8", Tensor),
        ("v8", Tensor),
        ("scales", Tensor),
        ("means", Tensor),
        ("q_descale", Descale),
        ("k_descale", Descale),
        ("v_descale", Descale),
        ("format", c_uint32),
        ("rotates", c_uint32),
        ("jobs", c_uint32),
        ("workgroups", c_uint32),
        ("rounds", c_uint32),
    )
