"""Turns a call into kernel launches. The GPU and the simulator run the same plan."""

from typing import Protocol

import torch
from torch import Tensor

from wavepair.core.call import Call, Operands, Result, empty_lse
from wavepair.paths.hip import arguments, catalog, fp8_plan, manifest, packing, schedule
from wavepair.paths.hip.catalog import Kernel
from wavepair.paths.hip.packing import Launch as Launch

_MOST_THREADS = (1 << 32) - 1  # of a HIP grid
_FLOAT32 = torch.finfo(torch.float32)


class Runtime(Protocol):
    def why_not(self) -> str | None: ...

    def launch(self, launch: Launch) -> None: ...


def why_not(kernel: Kernel, call: Call) -> str | None:
    if not kernel.path.exists():
        return f"{kernel.path.name} is missing; reinstall wavepair to build it"
    if schedule.tile_count(kernel, call) * kernel.threads > _MOST_THREADS:
        return "the problem is too large for one launch"
    row_bytes = call.kv_heads * call.head_dim * call.kv_dtype.itemsize
    if call.page_size and not packing.pages_fit(call.page_size, row_bytes):
        return "a page must hold under 2^24 tokens and 4 GiB"
    if not _FLOAT32.tiny <= call.scale <= _FLOAT32.max / 2:
        return "softmax_scale is outside the range of fp32"
    if kernel.fp8 and not 2**-40 <= call.scale <= 2**40:  # it is multiplied by the descales
        return "softmax_scale is too far from 1 for FP8"
    return None


def make(call: Call, operands: Operands) -> tuple[list[Launch], Result]:
    """The launches in order, and the result that they fill. Reads no tensor's contents."""
    kernel = catalog.find(call)
    assert isinstance(kernel, Kernel), kernel
    operands = packing.addressable(call, operands)
    assert operands.out is not None
    lse = empty_lse(operands.q) if call.return_lse else None
    launches = fp8_plan.launches if kernel.fp8 else _16_bit_launches
    return launches(kernel, call, operands, lse), Result(operands.out, lse)


def _16_bit_launches(
    kernel: Kernel, call: Call, operands: Operands, lse: Tensor | None
) -> list[Launch]:
    packed = packing.pack(kernel, call, operands, lse, arguments.Params())
    rounding = {"rtne": "nearest_even", "rtna": "nearest_away", "rtz": "toward_zero"}[call.rounding]
    paged = call.page_size > 0
    name = manifest.name_of(kernel.code_object, "attention", "bf16", rounding=rounding, paged=paged)
    combine = manifest.name_of(kernel.code_object, "combine", "bf16", rounding=rounding)
    attention = packed.launch(name, packed.grid.jobs, kernel.threads)
    return [attention, *packed.merges(combine)]
