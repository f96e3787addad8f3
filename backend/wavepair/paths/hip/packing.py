"""Packs a call's tensors into the argument that every attention kernel takes."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from wavepair.core import memory
from wavepair.core.call import TOKEN_LIMIT, Call, Operands, empty_output
from wavepair.paths.hip import arguments, schedule
from wavepair.paths.hip.arguments import divisor
from wavepair.paths.hip.catalog import Kernel

_MOST_ROW_STRIDE_BYTES = 1 << 25  # a wave reaches up to 64 rows with one 32-bit offset

# kernels/common/paging.h
_PAGE_FACTOR_LIMIT = 1 << 24
_PAGE_BYTES_LIMIT = 1 << 32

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


class Packed(NamedTuple):
    kernel: Kernel
    grid: schedule.Grid
    arguments: arguments.Params
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    partials: Tensor | None

    def launch(self, name: str, workgroups: int, threads: int) -> Launch:
        """With the arguments as they are now."""
        shared = bytes(self.arguments), self.reads, self.writes
        return Launch(self.kernel.path, name, workgroups, threads, *shared)

    def merges(self, name: str) -> list[Launch]:
        workgroups = self.grid.split_tiles * self.kernel.tile_rows // _MERGE_ROWS
        return [self.launch(name, workgroups, _MERGE_THREADS)] if workgroups else []


def addressable(call: Call, operands: Operands) -> Operands:
    """With an `out`, and with copies of the views that the kernels cannot use as they are."""
    q = operands.q if _addressable(operands.q) else memory.fresh_copy(operands.q)
    usable = _addressable_pages if call.page_size else _addressable
    k, v = (x if usable(x) else memory.fresh_copy(x) for x in operands[1:3])
    if operands.out is not None and not _addressable(operands.out):
        operands = operands._replace(out=None)
    return operands._replace(q=q, k=k, v=v, out=empty_output(call, operands))


def pack(
    kernel: Kernel,
    call: Call,
    operands: Operands,
    lse: Tensor | None,
    packed: arguments.Params,
    partials: Tensor | None = None,
) -> Packed:
    """Fills the fields of `packed` that all kernels share. The operands are addressable.

    `partials` is the workspace of the call's earlier launches, which is used again if it will do.
    """
    q, k, v, out, starts_q, starts_k, table = operands[:7]
    assert out is not None
    grid = schedule.grid(kernel, call)
    if grid.partials > (0 if partials is None else len(partials)):
        shape = (grid.partials, kernel.tile_rows, _PARTIAL_ROW_FLOATS)
        partials = q.new_empty(shape, dtype=torch.float32)

    packed.q, packed.k, packed.v, packed.out = map(describe, (q, k, v, out))
    packed.lse, packed.partials = _address(lse), _address(partials)
    packed.cu_seqlens_q, packed.cu_seqlens_k = _address(starts_q), _address(starts_k)
    packed.schedule = grid.schedule
    packed.kv_heads = divisor(call.kv_heads)
    packed.heads_per_kv_head = divisor(call.group)
    packed.sequences = call.batch
    packed.causal = call.causal
    packed.scale_log2 = call.scale * math.log2(math.e)
    if table is not None:
        packed.paging = arguments.Paging(
            table.data_ptr(), 4 * table.stride(0), divisor(call.page_size), k.shape[0]
        )
        packed.k.rows = packed.v.rows = min(table.shape[1] * call.page_size, TOKEN_LIMIT)
    reads = present(q, k, v, starts_q, starts_k, table)
    return Packed(kernel, grid, packed, reads, present(out, lse, partials), partials)


def describe(x: Tensor) -> arguments.Tensor:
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
    aligned = (x.data_ptr() | batch_stride | row_stride | head_stride) % memory.ALIGNMENT == 0
    return aligned and x.shape[-1] * x.element_size() <= row_stride <= _MOST_ROW_STRIDE_BYTES


def pages_fit(page_size: int, row_stride: int, page_stride: int = 0) -> bool:
    """Strides are in bytes."""
    page_bytes = max(page_size * row_stride, page_stride)
    return max(page_size, row_stride) < _PAGE_FACTOR_LIMIT and page_bytes < _PAGE_BYTES_LIMIT


def _addressable_pages(x: Tensor) -> bool:
    page_stride, row_stride, _ = _byte_strides(x)
    return _addressable(x) and pages_fit(x.shape[1], row_stride, page_stride)


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def present(*tensors: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(x for x in tensors if x is not None)
