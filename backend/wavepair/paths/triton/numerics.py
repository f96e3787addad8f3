"""Constants, types, and the three operations that Triton's interpreter gets wrong.

It multiplies bf16 as integers, truncates to bf16, drops the carry when it rounds to FP8, and with
NumPy 2.4 cannot loop to a run-time bound. Compiled kernels get Triton's own operations.
"""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED = triton.knobs.runtime.interpret

INF = tl.constexpr(math.inf)
LN_2 = tl.constexpr(math.log(2))
LOG2_E = tl.constexpr(math.log2(math.e))

TRITON_DTYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e4m3fnuz: tl.float8e4b8,
    torch.int64: tl.int64,
    torch.int32: tl.int32,
    torch.int16: tl.int16,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
}
_TORCH_DTYPES = {theirs.name: ours for ours, theirs in TRITON_DTYPES.items()}
_TORCH_DTYPES["fp8e5"] = torch.float8_e4m3fnuz  # the interpreter lacks it, so E5M2 stands in
_HELD_AS = {"bf16": torch.uint16, "fp8e4nv": torch.uint8, "fp8e5": torch.uint8}


def interpret(function: Any, programs: int, arguments: tuple[Any, ...]) -> None:
    def disguised(x: Any) -> Any:
        if isinstance(x, tuple):
            return type(x)(*map(disguised, x))
        is_fnuz = isinstance(x, torch.Tensor) and x.dtype == torch.float8_e4m3fnuz
        return x.view(torch.float8_e5m2) if is_fnuz else x

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # the kernels rely on Inf and NaN
        function[(programs,)](*map(disguised, arguments))


@triton.jit
def add_sink(lse: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """The share of a row's softmax that a sink leaves to the keys, and the LSE with the sink."""
    gap = tl.where(sink == lse, 0.0, sink - lse)  # both may be -inf
    return 1 / (1 + tl.exp(gap)), tl.maximum(lse, sink) + tl.log(1 + tl.exp(-tl.abs(gap)))


@triton.jit
def _convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    return tl.dot(a, b, acc, out_dtype=tl.int32 if a.dtype == tl.int8 else tl.float32)


def _interpreted_convert(x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    source = torch.from_numpy(x.handle.data.copy()).view(_TORCH_DTYPES[x.dtype.name])
    result = source.float().to(_TORCH_DTYPES[dtype.name])
    data = result.view(_HELD_AS.get(dtype.name, result.dtype)).numpy()
    return tl.tensor(replace(x.handle, data=data, dtype=dtype), x.type.with_element_ty(dtype))


def _interpreted_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    return tl.dot(_interpreted_convert(a, tl.float32), _interpreted_convert(b, tl.float32), acc)


def _interpreted_steps(*bounds: tl.tensor | int) -> range:
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds))


convert = _interpreted_convert if INTERPRETED else _convert
dot = _interpreted_dot if INTERPRETED else _dot
steps = _interpreted_steps if INTERPRETED else tl.range
