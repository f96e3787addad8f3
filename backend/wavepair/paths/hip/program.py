"""A call's launches, for one layout of its tensors: [passes,] attention[, combine]."""

import math
from collections.abc import Callable
from typing import Any

from wavepair.core.call import TOKEN_LIMIT, Call, Feature, Operands
from wavepair.paths.hip import manifest, params
from wavepair.paths.hip.manifest import Kernel, Kernels
from wavepair.paths.hip.params import Address, Fields, Template, fast_divmod
from wavepair.paths.hip.schedule import Grid
from wavepair.paths.hip.tiles import ceil_div, reach

# Lengths stay on the device, so a sequence that is gathered from pages to be quantized is given
# room for the longest. A batch that would need more than this takes several gathers.
MAX_GATHERED_BYTES = 1 << 29

DESCALES = ("q_descale", "k_descale", "v_descale")
_CONVERTED = ("k_converted", "v_converted")
_LISTED = ("key_table", "key_counts", "key_ranks")
_WORKSPACE = ("partials", *_CONVERTED, "scales", "smoothing", *_LISTED)
_PLACES = {name: n for n, name in enumerate((*Operands._fields, "lse", *_WORKSPACE))}


def gathers(kernels: Kernels, call: Call) -> bool:
    """Whether a pass copies each sequence's keys to a room of its own."""
    return bool(kernels.quantize and (call.page_size or Feature.SEQUSED_K in call.extras))


def keys_per_gather(quantize: Kernel, call: Call) -> int:
    row_bytes = quantize.key_row_bytes + quantize.value_row_bytes
    return MAX_GATHERED_BYTES // (call.kv_heads * row_bytes)


def sequences_per_gather(quantize: Kernel, call: Call) -> int:
    return max(1, keys_per_gather(quantize, call) // max(1, call.seqlen_k))


def quantized_bytes(kernels: Kernels, call: Call, rows: int) -> dict[str, int]:
    """The workspace for `rows` keys of each KV head, counted over all the call's sequences."""
    if kernels.quantize is None:
        return {}
    blocks = rows // kernels.quantize.block_keys + call.batch  # each may end in a partial block
    k, v = kernels.quantize.key_row_bytes, kernels.quantize.value_row_bytes
    sizes = {"k_converted": rows * k, "v_converted": rows * v, "scales": 4 * blocks}
    if kernels.smooth:
        smoothing_rows = call.batch * kernels.smooth.workgroup_rows
        sizes["smoothing"] = smoothing_rows * call.head_dim * call.dtype.itemsize
    return {name: size * call.kv_heads for name, size in sizes.items()}


def listed_bytes(kernels: Kernels, call: Call) -> dict[str, int]:
    """The workspace in which a key mask becomes a page table."""
    if kernels.key_mask is None:
        return {}
    ranks = call.seqlen_k + 1 if call.causal or call.windowed else 0
    return {x: 4 * call.batch * n for x, n in zip(_LISTED, (call.seqlen_k, 1, ranks), strict=True)}


class Program:
    """Its templates bind to the operands, then the LSE, then a tensor for each of `workspace`."""

    def __init__(
        self, kernels: Kernels, call: Call, operands: Operands, grid_of: Callable[[Call], Grid]
    ) -> None:
        self._kernels, self._operands = kernels, operands
        self._sizes = dict.fromkeys(_WORKSPACE, 0)
        self.templates: list[Template] = []

        step = call.batch
        if kernels.quantize and gathers(kernels, call):
            table = operands.block_table
            capacity = len(operands.k) if table is None else table.shape[1] * call.page_size
            call = call._replace(seqlen_k=min(call.seqlen_k, capacity))
            step = sequences_per_gather(kernels.quantize, call)
        for first in range(0, call.batch, step):
            some = call._replace(batch=min(step, call.batch - first))
            fields = self._operand_fields(some, first)
            if kernels.key_mask:
                fields = self._list_keys(kernels.key_mask, some, fields)
            if kernels.quantize:
                fields = self._quantize(kernels.quantize, some, fields)
            self._attend(some, grid_of(some), fields)

        self.workspace = list(self._sizes.values())  # bytes, in whole words; 0 is no tensor
        while self.workspace and not self.workspace[-1]:
            self.workspace.pop()
        del self._operands  # a plan holds no tensor

    def _operand_fields(self, call: Call, first: int) -> dict[str, Any]:
        """For the sequences from `first` on."""
        operands, formats = self._operands, self._kernels.attention.code_object.formats
        names = manifest.formats_of(call.chip.arch)
        left, right = reach(call)
        fields: dict[str, Any] = {
            "kv_heads": fast_divmod(call.kv_heads),
            "heads_per_kv_head": fast_divmod(call.group),
            "sequences": call.batch,
            "window": {"left": left, "right": right},
            "softcap": call.softcap / call.scale,
            "scale_log2": call.scale * math.log2(math.e),
            "format": formats[names[call.dtype]],
            "kv_format": formats[names[call.kv_dtype]],
        }
        for name in ("q", "k", "v", "out"):
            x = getattr(operands, name)
            strides, row_bytes = params.byte_strides(x), x.shape[-1] * x.element_size()
            fields[name] = params.tensor(_address(name), strides, x.shape[-3], row_bytes)
        if call.return_lse:
            fields["lse"] = _address("lse")
        if operands.sinks is not None:
            fields["sinks"] = _address("sinks")
        for name in ("cu_seqlens_q", "cu_seqlens_k", "seqused_k"):
            if getattr(operands, name) is not None:
                fields[name] = _address(name, 4 * first)
        if (table := operands.block_table) is not None:
            fields["paging"] = {
                "table": _address("block_table", 4 * first * table.stride(0)),
                "table_stride": 4 * table.stride(0),
                "page_size": fast_divmod(call.page_size),
                "pages": operands.k.shape[0],
            }
            capacity = min(table.shape[1] * call.page_size, TOKEN_LIMIT)
            for x in fields["k"], fields["v"]:
                x |= {"rows": capacity, "page_stride": x["batch_stride"], "batch_stride": 0}
            if operands.seqused_k is not None:
                del fields["cu_seqlens_k"]
        for name in DESCALES:
            if (x := getattr(operands, name)) is not None:
                sequence, head = (
                    4 * n * (size > 1) for n, size in zip(x.stride(), x.shape, strict=True)
                )
                fields[name] = {
                    "base": _address(name, first * sequence),
                    "sequence_stride": sequence,
                    "head_stride": head,
                }
        return fields

    def _list_keys(self, kernel: Kernel, call: Call, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns the fields with which the keys that are seen are read, as pages of one row."""
        assert self._operands.key_mask is not None
        self._reserve(sizes := listed_bytes(self._kernels, call))
        fields["key_mask"] = {
            "base": _address("key_mask"),
            "stride": self._operands.key_mask.stride(0),
            "ranks": _address("key_ranks") if sizes["key_ranks"] else 0,
            "positions": call.seqlen_k,
        }
        fields["paging"] = {
            "table": _address("key_table"),
            "table_stride": 4 * call.seqlen_k,
            "page_size": fast_divmod(1),
            "pages": call.seqlen_k,
        }
        fields["seqused_k"] = _address("key_counts")
        for x in fields["k"], fields["v"]:
            x["page_stride"] = x["row_stride"]
        self._add(kernel, call.batch, fields, *_LISTED)
        return fields

    def _quantize(self, kernel: Kernel, call: Call, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns the fields with which attention reads the result, which is laid out by head."""
        gathered = gathers(self._kernels, call)
        packed = call.varlen and not gathered  # its sequences stay end to end
        batch = 1 if packed else call.batch
        rows = call.seqlen_k if gathered else self._operands.k.shape[-3]
        blocks = rows // kernel.block_keys + (call.batch if packed else 1)
        self._reserve(quantized_bytes(self._kernels, call, batch * rows))

        def buffer(name: str, rows: int, row_bytes: int, packed_stride: int = 0) -> Fields:
            head = rows * row_bytes
            strides = packed_stride if packed else call.kv_heads * head, row_bytes, head
            return params.tensor(_address(name), strides, rows, row_bytes)

        if call.page_size:
            fields = fields | {name: fields[name] | {"rows": rows} for name in ("k", "v")}
        fields["k_converted"] = buffer("k_converted", rows, kernel.key_row_bytes)
        fields["v_converted"] = buffer("v_converted", rows, kernel.value_row_bytes)
        fields["scales"] = buffer("scales", blocks, 4, packed_stride=4)
        fields["rotates"] = call.precision.rotate
        fields["removes_mean"] = call.precision.removes_mean_key
        if smooth := self._kernels.smooth:
            own_rows, row_bytes = smooth.workgroup_rows, call.head_dim * call.dtype.itemsize
            sequence_bytes = call.kv_heads * own_rows * row_bytes
            fields["smoothing"] = buffer("smoothing", own_rows, row_bytes, sequence_bytes)
            self._add(smooth, call.batch * call.kv_heads, fields, "smoothing")
        self._add(kernel, batch * call.kv_heads * blocks, fields, *_CONVERTED, "scales")

        if "seqused_k" in fields:
            fields.pop("cu_seqlens_k", None)  # each sequence now starts its own room
        return fields | {"k": fields["k_converted"], "v": fields["v_converted"]}

    def _attend(self, call: Call, grid: Grid, fields: dict[str, Any]) -> None:
        attention, combine, split = self._kernels.attention, self._kernels.combine, grid.split
        fields["schedule"] = {
            "first_split_tile": split.first,
            "split_tiles": fast_divmod(split.tiles) if split.tiles else {},
            "kv_splits": fast_divmod(split.kv_splits),
            "xcds": fast_divmod(call.chip.xcds),
            "section_heads": fast_divmod(grid.section_heads),
            "section_tiles": fast_divmod(grid.section_tiles),
            "equal_tiles": grid.equal_tiles,
        }
        rounds = ceil_div(grid.jobs, grid.workgroups)
        fields |= {"jobs": grid.jobs, "workgroups": grid.workgroups, "rounds": rounds}
        if split.tiles:
            fields["partials"] = _address("partials")
            rows = split.partials * attention.tile_rows
            self._reserve({"partials": rows * attention.partial_row_bytes})
        self._add(attention, grid.workgroups, fields, "out", "lse", "partials")
        if split.tiles:
            workgroups = split.tiles * combine.tile_rows // combine.workgroup_rows
            self._add(combine, workgroups, fields, "out", "lse")

    def _add(self, kernel: Kernel, workgroups: int, fields: Fields, *writes: str) -> None:
        self.templates.append(Template(kernel, workgroups, fields, {_PLACES[x] for x in writes}))

    def _reserve(self, sizes: dict[str, int]) -> None:
        """Gathers run one after another, so they share one workspace."""
        for name, size in sizes.items():
            self._sizes[name] = max(self._sizes[name], size)


def _address(name: str, offset: int = 0) -> Address:
    return Address(_PLACES[name], offset)
