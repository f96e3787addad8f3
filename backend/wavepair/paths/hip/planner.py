"""The plan of a call on the HIP kernels. The GPU and the simulator run the same one."""

from collections.abc import Hashable
from typing import Any, Protocol

import torch
from torch import Tensor

from wavepair.core import memory, settings
from wavepair.core.call import FP8_DTYPES, Call, Operands, Result, empty_lse, empty_output
from wavepair.core.plan import Refusal
from wavepair.paths.hip import cost, params, program, runtime, schedule, simulated, tiles
from wavepair.paths.hip.manifest import Kernel, Kernels
from wavepair.paths.hip.program import Program
from wavepair.paths.hip.runtime import Launch

_MAX_GRID_THREADS = (1 << 32) - 1
_MAX_GATHERS = 4
_LONG_PREFIX = 4096  # keys
_MAX_PROGRAMS = 64  # layouts that one plan remembers
_FLOAT32 = torch.finfo(torch.float32)


def check(kernels: Kernels, call: Call) -> Refusal | None:
    """Why these kernels cannot serve the call after all, if they cannot."""
    kernel = kernels.attention
    for each in {each.code_object for each in kernels if each}:
        if not each.exists:
            return f"{each.path.name} is missing; reinstall wavepair to build it"
    heads, tiles_per_head = tiles.numbering(kernel, call)
    too_wide = 2 * call.heads * call.head_dim > kernel.max_row_stride
    if too_wide or heads * tiles_per_head * kernel.threads > _MAX_GRID_THREADS:
        return "the problem is too large for one launch"
    row_bytes = call.kv_heads * call.head_dim * call.kv_dtype.itemsize
    if call.page_size and not _pages_fit(kernel, call.page_size, row_bytes):
        return "a page must hold under 2^24 tokens and 4 GiB"
    if not _FLOAT32.tiny <= call.scale <= _FLOAT32.max / 2:
        return "softmax_scale is outside the range of fp32"
    if call.softcap and not 2**-40 <= call.softcap / call.scale <= 2**60:
        return "softcap is too far from softmax_scale for fp32"
    has_descales = kernel.pv == "fp8" or call.kv_dtype in FP8_DTYPES
    if has_descales and not 2**-40 <= call.scale <= 2**40:
        return "softmax_scale is too far from 1 for 8 bits"
    return None if settings.forced_path() else _why_pass_is_too_slow(kernels, call)


def _why_pass_is_too_slow(kernels: Kernels, call: Call) -> Refusal | None:
    if _gathers(kernels, call) > _MAX_GATHERS:
        return (
            "converting this cache would take many launches, since each sequence is given "
            "room for max_seqlen_k keys"
        )
    # A reduced precision is weighed against 16 bits, but a widened cache has no modelled rival.
    # Widening a key takes about half as long as one tile takes to attend to it.
    widens = kernels.quantize and not call.precision.reduced
    few_queries = call.all_queries * call.group < 2 * kernels.attention.tile_rows * call.batch
    if widens and few_queries and call.seqlen_k > _LONG_PREFIX:
        return "too few queries to pay for widening a long FP8 cache"
    return None


class Launches(Protocol):
    """A program: its templates bind to the operands, the LSE, and a tensor for each workspace."""

    templates: list[params.Template]
    workspace: list[int]


class HipPlan:
    def __init__(self, kernels: Kernels, call: Call) -> None:
        self.kernels, self.kernel, self.call = kernels, kernels.attention.name, call
        self._runtime = simulated if call.chip.simulated else runtime
        self._grids: dict[Call, schedule.Grid] = {}
        self._programs: dict[Hashable, Launches] = {}

    @property
    def cycles(self) -> float:
        call, (attention, _, quantize, smooth, key_mask) = self.call, self.kernels
        if self._is_empty():
            return 0
        cycles, units = self._grid_of(call).cycles, call.chip.compute_units
        if quantize:
            keys = sum(batch * keys for batch, _, keys in tiles.likely_lengths(call))
            cycles += cost.of_pass(quantize).total(keys * call.kv_heads, units)
            launches = cost.of_pass(quantize).launch + cost.of_attention(attention).launch
            cycles += (_gathers(self.kernels, call) - 1) * launches
        if smooth:
            cycles += cost.of_pass(smooth).total(call.batch * call.kv_heads, units)
        if key_mask:
            cycles += cost.of_pass(key_mask).launch
        return cycles

    @property
    def workspace_bytes(self) -> int:
        """Packed keys are taken to have at most max_seqlen_k rows for each sequence."""
        call, kernel = self.call, self.kernels.attention
        if self._is_empty():
            return 0
        rows, partials = call.batch * call.seqlen_k, self._grid_of(call).split.partials
        if self.kernels.quantize and program.gathers(
            self.kernels, call
        ):  # the block table's width shapes the gathers
            rows = min(
                rows, max(call.seqlen_k, program.keys_per_gather(self.kernels.quantize, call))
            )
            partials = schedule.MAX_PARTIALS_PER_CU * call.chip.compute_units
        quantized = sum(program.quantized_bytes(self.kernels, call, rows).values())
        listed = sum(program.listed_bytes(self.kernels, call).values())
        return quantized + listed + partials * kernel.tile_rows * kernel.partial_row_bytes

    def run(self, operands: Operands, /) -> Result:
        launches, result = self.launches(operands)
        for launch in launches:
            self._runtime.launch(launch)
        return result

    def launches(self, operands: Operands) -> tuple[list[Launch], Result]:
        """The launches in order, and the result that they fill. Reads no tensor's contents."""
        tensors: list[Any] = [*operands]
        tensors[3] = empty_output(self.call, operands)
        q, k, v, out = tensors[:4]
        known = self._programs.get(_layout(tensors, operands.block_table))
        addresses = q.data_ptr() | k.data_ptr() | v.data_ptr() | out.data_ptr()
        if known is None or addresses % memory.ALIGNMENT:
            tensors = [*_addressable(self.kernels.attention, self.call, Operands(*tensors))]
            known = self._program(Operands(*tensors))

        lse = empty_lse(q) if self.call.return_lse else None
        tensors.append(lse)
        for size in known.workspace:
            tensors.append(q.new_empty(size // 4, dtype=torch.float32) if size else None)
        return [template.bind(tensors) for template in known.templates], Result(tensors[3], lse)

    def _program(self, operands: Operands) -> Launches:
        layout = _layout([*operands], operands.block_table)
        if (known := self._programs.get(layout)) is None:
            if len(self._programs) >= _MAX_PROGRAMS:
                self._programs.clear()
            known = self._programs[layout] = self._new_program(operands)
        return known

    def _new_program(self, operands: Operands) -> Launches:
        return Program(self.kernels, self.call, operands, self._grid_of)

    def _grid_of(self, call: Call) -> schedule.Grid:
        """For the planned call, or for the share of it that one gather takes."""
        if call not in self._grids:
            self._grids[call] = schedule.grid(self.kernels, call)
        return self._grids[call]

    def _is_empty(self) -> bool:
        """Such a call is routed by `explain`, but never run."""
        call = self.call
        return 0 in (call.batch, call.heads, call.all_queries)


def _layout(tensors: list[Any], block_table: Tensor | None) -> Hashable:
    """All that a program depends on beyond the `Call`."""
    strides = [x.stride() for x in tensors if x is not None]
    width = 0 if block_table is None else block_table.shape[1]
    return tensors[0].shape[0], tensors[1].shape[0], width, *strides


def _gathers(kernels: Kernels, call: Call) -> int:
    if not (kernels.quantize and program.gathers(kernels, call)):
        return 1
    return tiles.ceil_div(call.batch, program.sequences_per_gather(kernels.quantize, call))


def _addressable(kernel: Kernel, call: Call, operands: Operands) -> Operands:
    """With copies of the views that the kernels cannot use as they are."""

    def usable(x: Tensor, paged: bool = False) -> bool:
        batch, row, head = params.byte_strides(x)
        return (
            (x.data_ptr() | batch | row | head) % memory.ALIGNMENT == 0
            and x.shape[-1] * x.element_size() <= row <= kernel.max_row_stride
            and (not paged or _pages_fit(kernel, x.shape[1], row, batch))
        )

    copies = {}
    for name, x in operands._asdict().items():
        if name in ("q", "k", "v") and not usable(x, name != "q" and call.page_size > 0):
            copies[name] = memory.fresh_copy(x)
        elif name == "out" and not usable(x):
            copies[name] = empty_output(call, operands._replace(out=None))
        elif name in program.DESCALES and x is not None and memory.span_bytes(x) >> 32:
            copies[name] = x.contiguous()  # offsets into it have 32 bits
    return operands._replace(**copies)


def _pages_fit(kernel: Kernel, page_size: int, row_stride: int, page_stride: int = 0) -> bool:
    """Strides are in bytes."""
    page_bytes = max(page_size * row_stride, page_stride)
    return max(page_size, row_stride) <= kernel.max_page_factor and page_bytes < 1 << 32
