"""Launches the Hopper kernel: head dim 128, batched, causal or not, in 16 bits or FP8."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl

from wavepair import config, settings
from wavepair.call import Call, Operands, Result, empty_lse
from wavepair.paths.triton.hopper import kernel, layouts
from wavepair.paths.triton.launch import Constants, Kernel, Strides
from wavepair.paths.triton.numerics import TRITON_DTYPES
from wavepair.paths.triton.quantize import BlockQuantizer

_ROWS, _KEYS, _DIM = layouts.ROWS.value, layouts.KEYS.value, layouts.DIM.value
PINGPONG = 1

_Geometry = tuple[tuple[int, ...], Strides, int]  # shape, strides and the rows of a block


@dataclass(frozen=True)
class _Variant(Constants):
    dtype: Any  # of Q and the output
    causal: bool
    lse: bool
    fp8: bool
    lean: bool
    stages: int
    lift: float  # P is scaled by 2^lift, towards the top of its format's range
    ceiling: float  # on a thread's sum of one block of 16-bit P
    pingpong: int


class _Descriptor:
    """A tensor descriptor as Triton's launcher reads it, without the checks of Triton's class."""

    __slots__ = ("base", "rows", "shape", "strides")
    padding = "zero"
    round_f32_to_tf32 = False

    def __init__(self, base: Tensor, geometry: _Geometry) -> None:
        self.base = base
        self.shape, self.strides, self.rows = geometry

    def signature(self) -> str:
        layout = gl.NVMMASharedLayout(128, 8 * self.base.itemsize, rank=4)
        block = f"{TRITON_DTYPES[self.base.dtype].name}[1,1,{self.rows},{_DIM}]"
        return f"tensordesc<{block},{layout!r}>"


class Plan:
    """Serves one call on tensors of given strides. It precomputes all it can, for host time."""

    def __init__(self, call: Call, q: Strides, k: Strides, v: Strides, out: Strides) -> None:
        def geometry(heads: int, tokens: int, strides: Strides, rows: int) -> _Geometry:
            return (call.batch, heads, tokens, _DIM), (strides[0], strides[2], strides[1], 1), rows

        self._q, self._out = (geometry(call.heads, call.len_q, x, _ROWS) for x in (q, out))
        self._k, self._v = (geometry(call.kv_heads, call.len_k, x, _KEYS) for x in (k, v))
        fp8 = call.precision == "fp8"
        self._quantize = BlockQuantizer(call, k, v) if fp8 else None
        if self._quantize:
            self._k = geometry(call.kv_heads, self._quantize.rows, self._quantize.strides, _KEYS)
        self._exact, self._lean = (
            _kernel(call.dtype, call.causal, call.return_lse, fp8, lean, PINGPONG)
            for lean in (False, fp8)
        )
        self._lse = call.return_lse
        tiles = call.batch * call.heads * -(-call.len_q // (2 * _ROWS))
        self._programs = min(call.chip.compute_units, (tiles + 1) // 2 if call.causal else tiles)
        group = call.heads // call.kv_heads
        self._problem = call.len_q, call.len_k, call.heads, group, tiles, float(call.scale)

    def __call__(self, operands: Operands, out: Tensor) -> Result:
        q, k, v = operands[:3]
        device, chosen = q.device, self._exact
        keys: tuple[Any, ...]
        if self._quantize:
            buffer = self._quantize(k, v, device)
            keys = _Descriptor(buffer, self._k), None, buffer
            chosen = self._lean if settings.lean_p() else self._exact
        else:
            keys = _Descriptor(k, self._k), _Descriptor(v, self._v), None
        lse = empty_lse(q) if self._lse else None
        rows = _Descriptor(q, self._q), _Descriptor(out, self._out)
        chosen.launch(device, self._programs, *rows, *keys, lse, *self._problem)
        return Result(out, lse)


@cache
def _kernel(
    dtype: torch.dtype, causal: bool, lse: bool, fp8: bool, lean: bool, pingpong: int
) -> Kernel:
    # fp16 ends at 2^16: a thread's 32 values may each reach 2^7, and then grow eightfold.
    lift, ceiling = (6.0, 2.0**15) if dtype == torch.float16 else (0.0, 2.0**24)
    stages = config.table("tiles")["hopper"]["fp8" if fp8 else "native"]["stages"]
    variant = _Variant(
        TRITON_DTYPES[dtype],
        causal,
        lse,
        fp8,
        lean,
        stages,
        8.0 if fp8 else lift,
        ceiling,
        pingpong,
    )
    # A fused `top * unit - other` is not 0 where the two are equal, and huge logits would overflow.
    return Kernel(kernel.attend, variant, num_warps=4, enable_fp_fusion=False)
