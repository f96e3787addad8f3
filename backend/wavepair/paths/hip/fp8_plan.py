"""The launches of an FP8 call: quantize K and V if they have 16 bits, attend, merge."""

from collections.abc import Iterator

import torch
from torch import Tensor

from wavepair.core.call import FP8_DTYPES, Call, Operands
from wavepair.core.memory import span_bytes
from wavepair.paths.hip import manifest, packing, schedule
from wavepair.paths.hip.arguments import Descale, Params
from wavepair.paths.hip.catalog import Kernel
from wavepair.paths.hip.packing import Launch, describe

# Lengths stay on the device, so a gathered sequence is given room for the longest. A batch that
# would need more than this is taken a few sequences at a time.
MOST_GATHERED_BYTES = 1 << 29

# kernels/common/params.h and quantize.h
_FORMATS = (torch.bfloat16, torch.float16, torch.float8_e4m3fn)
_QUANTIZE_THREADS = 256
_MEAN_THREADS = 64
_MEAN_CHANNELS = 32


def launches(kernel: Kernel, call: Call, operands: Operands, lse: Tensor | None) -> list[Launch]:
    if call.kv_dtype in FP8_DTYPES:
        return _attend(kernel, call, _pack(kernel, call, operands, lse))
    result = []
    workspace = partials = None
    for some, theirs in _batches(call, operands):
        packed = _pack(kernel, some, theirs, lse, partials)
        partials = packed.partials
        workspace = workspace or _Workspace(kernel, some, theirs)  # the first batch is the largest
        result += workspace.quantize(some, packed)
        result += _attend(kernel, some, workspace.in_place_of_source(some, packed))
    return result


def _batches(call: Call, operands: Operands) -> Iterator[tuple[Call, Operands]]:
    starts_q, starts_k, table = operands.cu_seqlens_q, operands.cu_seqlens_k, operands.block_table
    if table is None:
        yield call, operands
        return
    assert starts_q is not None and starts_k is not None
    call = call._replace(seqlen_k=max(1, min(call.seqlen_k, table.shape[1] * call.page_size)))
    sequence_bytes = call.seqlen_k * call.kv_heads * (call.head_dim + call.head_dim_v)
    step = max(1, MOST_GATHERED_BYTES // sequence_bytes)
    for first in range(0, call.batch, step):
        end = min(first + step, call.batch)
        theirs = operands._replace(
            cu_seqlens_q=starts_q[first : end + 1],
            cu_seqlens_k=starts_k[first : end + 1],
            block_table=table[first:end],
        )
        yield call._replace(batch=end - first), theirs


def _pack(
    kernel: Kernel,
    call: Call,
    operands: Operands,
    lse: Tensor | None,
    partials: Tensor | None = None,
) -> packing.Packed:
    descales = [
        x if x is None or span_bytes(x) < 1 << 32 else x.contiguous()  # offsets have 32 bits
        for x in (operands.q_descale, operands.k_descale, operands.v_descale)
    ]
    arguments = Params(format=_FORMATS.index(call.dtype))
    arguments.q_descale, arguments.k_descale, arguments.v_descale = (
        Descale() if x is None else Descale(x.data_ptr(), 4 * x.stride(0), 4 * x.stride(1))
        for x in descales
    )
    packed = packing.pack(kernel, call, operands, lse, arguments, partials)
    arguments.jobs = packed.grid.jobs
    arguments.workgroups = schedule.persistent_workgroups(call, arguments.jobs)
    arguments.rounds = -(-arguments.jobs // arguments.workgroups)
    return packed._replace(reads=packed.reads + packing.present(*descales))


def _attend(kernel: Kernel, call: Call, packed: packing.Packed) -> list[Launch]:
    paged = call.page_size > 0 and call.kv_dtype in FP8_DTYPES
    name = _name(
        kernel,
        call,
        "attention",
        head_dim=call.head_dim,
        paged=paged,
        p_form="lean" if call.precision.lean_p else "exact",
    )
    attention = packed.launch(name, packed.arguments.workgroups, kernel.threads)
    return [attention, *packed.merges(_name(kernel, call, "combine"))]


def _name(kernel: Kernel, call: Call, role: str, **attributes: object) -> str:
    half = "fp16" if call.dtype == torch.float16 else "bf16"
    return manifest.name_of(kernel.code_object, role, half, **attributes)


class _Workspace:
    """K and V in FP8, with their scales and the mean key. Each head's rows are contiguous."""

    def __init__(self, kernel: Kernel, call: Call, operands: Operands) -> None:
        self._packed_rows = call.varlen and not call.page_size
        batch = () if self._packed_rows else (call.batch,)
        rows = call.seqlen_k if call.page_size else operands.k.shape[-3]
        self._blocks = rows // kernel.block_keys + (call.batch if self._packed_rows else 1)

        def empty(rows: int, channels: int, dtype: torch.dtype) -> Tensor:
            shape = (*batch, call.kv_heads, rows, channels)
            return operands.k.new_empty(shape, dtype=dtype).transpose(-3, -2)

        self._k = empty(rows, call.head_dim, torch.uint8)
        self._v = empty(rows, call.head_dim_v, torch.uint8)
        self._scales = empty(self._blocks, 1, torch.int32)
        self._means = None
        if call.precision.smooth_k:
            self._means = operands.k.new_empty((call.batch, 1, call.kv_heads, call.head_dim))

    def quantize(self, call: Call, packed: packing.Packed) -> list[Launch]:
        arguments = packed.arguments
        arguments.k8, arguments.v8 = describe(self._k), describe(self._v)
        arguments.scales = describe(self._scales)
        if self._packed_rows:
            arguments.scales.batch_stride = arguments.scales.row_stride
        arguments.k.rows = arguments.v.rows = arguments.k8.rows
        arguments.rotates = call.precision.rotate

        result = []
        heads = call.batch * call.kv_heads
        if self._means is not None:
            arguments.means = describe(self._means)
            average = packed._replace(writes=(self._means,))
            workgroups = heads * call.head_dim // _MEAN_CHANNELS
            result.append(
                average.launch(_name(packed.kernel, call, "mean_key"), workgroups, _MEAN_THREADS)
            )
        reads = packed.reads + packing.present(self._means)
        convert = packed._replace(reads=reads, writes=(self._k, self._v, self._scales))
        workgroups = self._blocks * (call.kv_heads if self._packed_rows else heads)
        name = _name(packed.kernel, call, "quantize", head_dim=call.head_dim)
        return [*result, convert.launch(name, workgroups, _QUANTIZE_THREADS)]

    def in_place_of_source(self, call: Call, packed: packing.Packed) -> packing.Packed:
        arguments = packed.arguments
        arguments.k, arguments.v = arguments.k8, arguments.v8
        if not call.return_lse:  # only the LSE is changed by the mean
            arguments.means.base = 0
        own = packing.present(self._k, self._v, self._scales, self._means)
        return packed._replace(reads=packed.reads + own)
