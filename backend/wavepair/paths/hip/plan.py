"""Turns a call into kernel launches. The GPU and the simulator run the same plan."""

import math
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from wavepair.call import TOKEN_LIMIT, Call, Operands, Result, empty_lse, empty_output
from wavepair.paths.hip import arguments, catalog, schedule
from wavepair.paths.hip.arguments import divisor
from wavepair.paths.hip.catalog import Kernel

_MOST_ROW_STRIDE_BYTES = 1 << 25  # a wave reaches up to 64 rows with one 32-bit offset
_MOST_THREADS = (1 << 32) - 1  # of a HIP grid
_LOAD_BYTES = 16
_FLOAT32 = torch.finfo(torch.float32)

# kernels/common/merge.h and results.h
_MERGE_THREADS = 256
_MERGE_ROWS = 16
_PARTIAL_ROW_FLOATS = 128 + 4


class Launch(NamedTuple):
    code_object: Path
    kernel: str
    workgroups: int
    threads: int
    arguments: bytes
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]


class Runtime(Protocol):
    def why_not(self) -> str | None: ...

    def launch(self, launch: Launch) -> None: ...


def why_not(kernel: Kernel, call: Call) -> str | None:
    if not kernel.path.exists():
        return f"{kernel.path.name} is missing; reinstall wavepair to build it"
    tiles = call.batch * call.heads * (call.len_q // kernel.tile_rows + 2)
    if tiles * kernel.threads > _MOST_THREADS:
        return "the problem is too large for one launch"
    if not _FLOAT32.tiny <= call.scale <= _FLOAT32.max / 2:
        return "softmax_scale is outside the range of fp32"
    return None


def make(call: Call, operands: Operands) -> tuple[list[Launch], Result]:
    """The launches in order, and the result that they fill. Reads no tensor's contents."""
    kernel = catalog.find(call)
    assert isinstance(kernel, Kernel), kernel
    q, k, v = (x if _addressable(x) else _fresh_copy(x) for x in operands[:3])
    if operands.out is not None and not _addressable(operands.out):
        operands = operands._replace(out=None)
    out = empty_output(call, operands)
    lse = empty_lse(q) if call.return_lse else None
    grid = schedule.grid(kernel, call, q.shape[-3])
    shape = (grid.partials, kernel.tile_rows, _PARTIAL_ROW_FLOATS)
    partials = q.new_empty(shape, dtype=torch.float32) if grid.partials else None

    packed = arguments.Arguments(
        *map(_describe, (q, k, v, out)),
        *map(_address, (lse, partials, operands.cu_seqlens_q, operands.cu_seqlens_k)),
        schedule=grid.schedule,
        heads=divisor(call.heads),
        heads_per_kv_head=divisor(call.heads // call.kv_heads),
        sequences=call.batch,
        causal=call.causal,
        scale_log2=call.scale * math.log2(math.e),
    )
    if (table := operands.block_table) is not None:
        packed.paging = arguments.Paging(
            table.data_ptr(), 4 * table.stride(0), divisor(call.page_size), k.shape[0]
        )
        packed.k.rows = packed.v.rows = min(table.shape[1] * call.page_size, TOKEN_LIMIT)

    reads = _present(q, k, v, operands.cu_seqlens_q, operands.cu_seqlens_k, table)
    shared = bytes(packed), reads, _present(out, lse, partials)
    name = f"{'paged_' if call.page_size else ''}attention_{call.rounding}"
    launches = [Launch(kernel.path, name, grid.workgroups, kernel.threads, *shared)]
    if grid.split_tiles:
        workgroups = grid.split_tiles * kernel.tile_rows // _MERGE_ROWS
        merge = f"merge_{call.rounding}"
        launches.append(Launch(kernel.path, merge, workgroups, _MERGE_THREADS, *shared))
    return launches, Result(out, lse)


def _describe(x: Tensor) -> arguments.Tensor:
    batch_stride, row_stride, head_stride = _byte_strides(x)
    return arguments.Tensor(x.data_ptr(), batch_stride, head_stride, row_stride, x.shape[-3])


def _byte_strides(x: Tensor) -> list[int]:
    """Of batch, row and head. An axis of size 1 may carry any stride, so it is given a row's."""
    item = x.element_size()
    row_bytes = x.shape[-1] * item
    axes = zip(x.shape[:-1], x.stride(), strict=False)
    strides = [stride * item if size > 1 else row_bytes for size, stride in axes]
    return strides if x.dim() == 4 else [0, *strides]


def _addressable(x: Tensor) -> bool:
    """Whether the kernels can use this view as it is."""
    batch_stride, row_stride, head_stride = _byte_strides(x)
    return (x.data_ptr() | batch_stride | row_stride | head_stride) % _LOAD_BYTES == 0 and x.shape[
        -1
    ] * x.element_size() <= row_stride <= _MOST_ROW_STRIDE_BYTES


def _fresh_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _present(*tensors: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(x for x in tensors if x is not None)
