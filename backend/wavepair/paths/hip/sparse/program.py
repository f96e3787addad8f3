"""A sparse call's launches. kernels/sparse/params.h explains the fields of its passes."""

import math
from itertools import zip_longest
from typing import Any

from wavepair.core import sparse_method
from wavepair.core.call import TOKEN_LIMIT, Call, Operands
from wavepair.paths.hip import manifest, params
from wavepair.paths.hip.manifest import Kernel, Kernels
from wavepair.paths.hip.params import Address, Fields, Template, fast_divmod
from wavepair.paths.hip.sparse.geometry import RADIX_STEPS, Geometry, Side
from wavepair.paths.hip.tiles import ceil_div

_PLACES = {name: n for n, name in enumerate((*Operands._fields, "lse", "workspace"))}


def find_pass(call: Call, name: str) -> Kernel:
    """Those that read Q, K or V are built for each type and head dim."""
    names = name, f"{name}_{manifest.formats_of(call.chip.arch)[call.dtype]}_{call.head_dim}"
    return next(x for x in manifest.kernels(call.chip.arch, "sparse") if x.name in names)


class SparseProgram:
    """Its templates bind to the operands, then the LSE, then one workspace."""

    def __init__(
        self, kernels: Kernels, call: Call, operands: Operands, geometry: Geometry
    ) -> None:
        self._kernels, self._call, self._geometry = kernels, call, geometry
        self.templates: list[Template] = []
        self.workspace = [geometry.workspace_bytes]
        self._fields = self._pass_fields(operands)

        self._order()
        self._add("blocks", k=ceil_div(geometry.keys.units, self._kernel("blocks").waves))
        self._add("errors", q=ceil_div(geometry.queries.units, self._kernel("errors").waves))
        attention = self._attention_fields()
        if kernels.quantize:  # in place, so only once the errors have read the means
            attention = self._quantize(kernels.quantize, attention)
        self._choose_blocks()
        self._launch(kernels.attention, geometry.tiles, attention)
        rows = self._kernel("scatter_outputs").workgroup_rows
        self._add("scatter_outputs", "out", "lse", q=ceil_div(call.seqlen_q, rows))

    def _order(self) -> None:
        queries, keys = self._geometry.queries, self._geometry.keys
        self._add("basis", q=1, k=1)
        rows = self._kernel("features").workgroup_rows
        self._add("features", q=ceil_div(queries.tokens, rows), k=ceil_div(keys.tokens, rows))
        if keys.outliers:
            self._add("outliers", k=1)
        small_tokens = self._kernel("halve_small").workgroup_rows
        (q_large, q_small), (k_large, k_small) = (x.stages(small_tokens) for x in (queries, keys))
        for levels in zip_longest(q_large, k_large, fillvalue=range(0)):
            self._halve("halve_large", *levels)
        self._halve("halve_small", q_small, k_small)

    def _halve(self, name: str, q: range, k: range) -> None:
        groups = {}
        for field, levels in ("queries", q), ("keys", k):
            side = getattr(self._geometry, field)
            self._fields[field] = self._fields[field] | {
                "level": levels.start,
                "levels": len(levels),
            }
            groups[side.name] = side.groups(levels.start) if levels else 0
        if q or k:
            self._add(name, **groups)

    def _choose_blocks(self) -> None:
        call, geometry = self._call, self._geometry
        tiles, waves = geometry.tiles // call.batch, self._kernel("lists").waves
        wave_tiles = ceil_div(tiles, geometry.most_shares * waves)
        shares = ceil_div(tiles, wave_tiles * waves)
        self._fields |= {
            "floor": sparse_method.floor(call.density, geometry.keys.units),
            "budget": sparse_method.budget(call.density, tiles * geometry.keys.units),
            "shares": shares,
            "wave_tiles": wave_tiles,
        }
        self._add("floors", grid=ceil_div(geometry.tiles, self._kernel("floors").waves))
        for step in range(RADIX_STEPS):
            self._add("count_errors", grid=call.batch * shares)
            self._add("narrow_search", grid=call.batch)
            self._fields["step"] = step + 1
        self._add("lists", grid=call.batch * shares)
        self._add("jobs", grid=1)

    def _quantize(self, kernel: Kernel, fields: Fields) -> Fields:
        """Returns the fields with which attention reads the result."""
        call, geometry = self._call, self._geometry
        scales = self._by_head("kv_scales", call.kv_heads, geometry.list_words, 4)
        self._fields["kv_scales"] = scales
        k = fields["k"] | {"row_bytes": kernel.key_row_bytes}
        v = fields["v"] | {"row_bytes": kernel.value_row_bytes}
        fields = {
            **fields,
            "k_converted": k,
            "v_converted": v,
            "scales": scales,
            "rotates": call.precision.rotate,
            "removes_mean": call.precision.removes_mean_key,
        }
        if smooth := self._kernels.smooth:
            fields["smoothing"] = self._by_head("smoothing", call.kv_heads, smooth.workgroup_rows)
            self._launch(smooth, geometry.keys.heads, fields)
        self._launch(kernel, geometry.keys.heads * geometry.list_words, fields)
        return fields | {"k": k, "v": v}

    def _pass_fields(self, operands: Operands) -> dict[str, Any]:
        call, geometry = self._call, self._geometry

        def given(name: str) -> Fields:
            x = getattr(operands, name)
            strides = params.byte_strides(x)
            return params.tensor(Address(_PLACES[name]), strides, x.shape[1], 2 * call.head_dim)

        def tokens(side: Side) -> Fields:
            arrays = "basis", "features", "ranked", "order", "earlier_order", "node_keys"
            return {
                **{name: self._array(f"{side.name}_{name}") for name in arrays},
                **{name: getattr(side, name) for name in ("unit", "units", "outliers")},
                "rounds": geometry.split_rounds,
                "x": given(side.name),
                "heads": side.heads // call.batch,
            }

        arrays = "k_variances", "v_variances", "counts", "histograms", "searches"
        lists = "jobs", "blocks", "hidden", "scales"
        fields = {
            **{name: self._array(name) for name in arrays},
            "queries": tokens(geometry.queries),
            "keys": tokens(geometry.keys),
            "v": given("v"),
            "out": given("out"),
            "sequences": call.batch,
            "group": call.group,
            "q_ordered": self._by_head("q_ordered", call.heads, call.seqlen_q),
            "k_ordered": self._by_head("k_ordered", call.kv_heads, geometry.kv_rows),
            "v_ordered": self._by_head("v_ordered", call.kv_heads, geometry.kv_rows),
            "mean_blocks": geometry.mean_blocks,
            "whole_blocks": geometry.whole_blocks,
            "scale_log2": call.scale * math.log2(math.e),
            "row_step": geometry.tiling.row_step,
            "lists": {name: self._array(name) for name in lists if name in geometry.offsets},
        }
        if call.return_lse:
            fields |= {"lse": Address(_PLACES["lse"]), "lse_ordered": self._array("lse_ordered")}
        return fields

    def _attention_fields(self) -> Fields:
        """A workgroup for each job, so that the hardware deals the uneven ones to free CUs."""
        call, passes, jobs = self._call, self._fields, self._geometry.tiles
        names = manifest.formats_of(call.chip.arch)
        half = self._kernels.attention.code_object.formats[names[call.dtype]]
        return {
            **{name: passes[f"{name}_ordered"] for name in "qkv"},
            **{name: passes[name] for name in ("sequences", "scale_log2", "lists")},
            "out": passes["q_ordered"],
            "lse": passes.get("lse_ordered", 0),
            "kv_heads": fast_divmod(call.kv_heads),
            "heads_per_kv_head": fast_divmod(call.group),
            "window": {"left": TOKEN_LIMIT, "right": TOKEN_LIMIT},
            "format": half,
            "kv_format": half,
            "schedule": {"xcds": fast_divmod(call.chip.xcds)},
            "jobs": jobs,
            "workgroups": jobs,
            "rounds": 1,
        }

    def _add(self, name: str, *writes: str, grid: int = 0, q: int = 0, k: int = 0) -> None:
        """A pass of `grid` workgroups, or of `q` and `k` for each head of the queries and keys."""
        fields, geometry = dict(self._fields), self._geometry
        for side, per_head in ("queries", q), ("keys", k):
            fields[side] = fields[side] | {"per_head": per_head}
        grid += q * geometry.queries.heads + k * geometry.keys.heads
        self._launch(self._kernel(name), grid, fields, *writes)

    def _launch(self, kernel: Kernel, workgroups: int, fields: Fields, *writes: str) -> None:
        places = {_PLACES[name] for name in ("workspace", *writes)}
        self.templates.append(Template(kernel, workgroups, fields, places))

    def _kernel(self, name: str) -> Kernel:
        return find_pass(self._call, name)

    def _array(self, name: str) -> Address:
        return Address(_PLACES["workspace"], self._geometry.offsets[name])

    def _by_head(self, name: str, heads: int, rows: int, row_bytes: int = 0) -> Fields:
        row_bytes = row_bytes or 2 * self._call.head_dim
        strides = heads * rows * row_bytes, row_bytes, rows * row_bytes
        return params.tensor(self._array(name), strides, rows, row_bytes)
