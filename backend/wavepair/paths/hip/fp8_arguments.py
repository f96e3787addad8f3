"""The FP8 kernels' argument. It mirrors kernels/gfx950/arguments.h, which explains the fields."""

from ctypes import Structure, c_uint32, c_uint64

from wavepair.paths.hip.arguments import Arguments, Tensor


class Descale(Structure):
    _fields_ = (("base", c_uint64), ("sequence_stride", c_uint32), ("head_stride", c_uint32))


class Fp8Arguments(Arguments):
    _fields_ = (  # type: ignore[assignment]  # ctypes appends them to the base's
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
