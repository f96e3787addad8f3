"""Launches the Hopper kernel: head dim 128, batched, causal or not, in 16 bits or FP8."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from wavepair.core import config
from wavepair.core.call import Call, Operands, Result, empty_lse
from wavepair.paths.triton.hopper import kernel, layouts
from wavepair.paths.triton.launch import SCRATCH_BYTES, Constants, Kernel, Rows, Strides
from wavepair.paths.triton.numerics import TRITON_DTYPES
from wavepair.paths.triton.quantize import BlockQuantizer


@dataclass(frozen=True)
class _Variant(Constants):
    dtype: Any  # of Q and the output
    kv_dtype: Any
    causal: bool
    lse: bool
    fp8: bool
    lean: bool
    stages: int
    lift: float  # P is scaled by 2^lift, towards the top of its format's range
    ceiling: float  # on a thread's sum of one block of 16-bit P


class Plan:
    """Serves one call on tensors of given strides. It precomputes all it can, for host time."""

    def __init__(self, call: Call, q: Strides, k: Strides, v: Strides, out: Strides) -> None:
        self._q, self._out = ((*x[:3], call.seqlen_q) for x in (q, out))
        self._k, self._v = ((*x[:3], call.seqlen_k) for x in (k, v))
        fp8, self._lse = call.precision.reduced, call.return_lse
        lean = fp8 and call.precision.lean_p
        self._kernel = _kernel(call.dtype, call.causal, call.return_lse, fp8, lean)
        tiles = call.batch * call.heads * -(-call.seqlen_q // (2 * layouts.ROWS.value))
        self._programs = min(call.chip.compute_units, (tiles + 1) // 2 if call.causal else tiles)
        self._quantize = BlockQuantizer(call, k, v) if fp8 else None
        self._problem = (
            call.seqlen_q,
            call.seqlen_k,
            call.batch,
            call.heads,
            call.group,
            tiles,
            float(call.scale),
        )

    def __call__(self, operands: Operands, out: Tensor) -> Result:
        q, k, v = operands[:3]
        device, chosen = q.device, self._kernel
        keys: tuple[Any, ...]
        if self._quantize:
            scratch = self._quantize(k, v, device)
            keys = scratch, None
        else:
            scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device=device)
            keys = Rows(k, *self._k), Rows(v, *self._v)
        lse = empty_lse(q) if self._lse else None
        rows = Rows(q, *self._q), Rows(out, *self._out)
        chosen.launch(device, self._programs, *rows, *keys, lse, *self._problem, scratch=scratch)
        return Result(out, lse)


@cache
def _kernel(dtype: torch.dtype, causal: bool, lse: bool, fp8: bool, lean: bool) -> Kernel:
    # fp16 ends at 2^16: a thread's 32 values may each reach 2^7, and then grow eightfold.
    lift, ceiling = (6.0, 2.0**15) if dtype == torch.float16 else (0.0, 2.0**24)
    stages = config.table("tiles")["hopper"]["fp8" if fp8 else "native"]["stages"]
    types = TRITON_DTYPES[dtype], TRITON_DTYPES[torch.float8_e4m3fn if fp8 else dtype]
    variant = _Variant(*types, causal, lse, fp8, lean, stages, 8.0 if fp8 else lift, ceiling)
    # A fused `top * unit - other` is not 0 where the two are equal, and huge logits would overflow.
    return Kernel(kernel.attend, variant, num_warps=4, enable_fp_fusion=False)
