"""How a sparse call divides into tiles and blocks, and where its arrays lie in the workspace."""

from typing import NamedTuple

from wavepair.core.call import Call
from wavepair.core.sparse_method import FEATURES, Tiling
from wavepair.paths.hip.cost import SparseWork
from wavepair.paths.hip.manifest import Kernels
from wavepair.paths.hip.tiles import ceil_div

RADIX_STEPS = 2
TREE_FEATURES = 32
LAUNCH_LEVELS = 4  # the most that a group too large for LDS is halved in one launch
SHARES_PER_CU = 2  # of the budget's radix selection, over all sequences
_HISTOGRAM_BYTES, _JOB_BYTES, _ALIGNMENT = 1024, 32, 256

# By tile rows and block keys; it must leave a multiple of 64 rows. Larger tiles and blocks leave
# less room for a noisy choice.
_ROW_STEPS = {(256, 64): 4, (384, 64): 3, (512, 64): 2, (256, 128): 2}
# Of 2-means. The finest tiling has error to spare, and the fastest loop for its passes to weigh on.
_SPLIT_ROUNDS = {(256, 64): 3}


class Side(NamedTuple):
    """The queries or the keys."""

    name: str
    heads: int  # over all sequences
    tokens: int
    unit: int  # tokens of a tile or of a block
    outliers: int = 0  # tokens that are set aside before the tree

    @property
    def units(self) -> int:
        return ceil_div(self.tokens, self.unit)

    @property
    def tree_units(self) -> int:
        return self.units - (self.outliers > 0)

    @property
    def levels(self) -> int:
        return (self.tree_units - 1).bit_length()

    def groups(self, level: int) -> int:
        """Those of more than one unit, which come first."""
        return min(1 << level, self.tree_units - (1 << level))

    def stages(self, small_tokens: int) -> tuple[list[range], range]:
        """The tree's levels: for each launch while groups are larger than that, and the rest."""
        small = (ceil_div(self.tree_units, max(1, small_tokens // self.unit)) - 1).bit_length()
        levels = range(small)
        large = [levels[first : first + LAUNCH_LEVELS] for first in levels[::LAUNCH_LEVELS]]
        return large, range(small, self.levels)


class Geometry:
    def __init__(self, kernels: Kernels, call: Call) -> None:
        rows, keys = kernels.attention.tile_rows, kernels.attention.block_keys
        self.tiling = Tiling(rows, keys, _ROW_STEPS.get((rows, keys), 1), TREE_FEATURES)
        self.split_rounds = _SPLIT_ROUNDS.get((rows, keys), 8)
        self.queries = Side("q", call.batch * call.heads, call.seqlen_q, rows)
        outliers = keys * (call.seqlen_k > keys)
        self.keys = Side("k", call.batch * call.kv_heads, call.seqlen_k, keys, outliers)
        self.tiles = self.queries.heads * self.queries.units
        self.whole_blocks = call.seqlen_k // keys
        self.mean_blocks = ceil_div(self.whole_blocks, keys)
        self.kv_rows = self.mean_blocks * keys + call.seqlen_k
        self.list_words = self.mean_blocks + self.keys.units
        self.most_shares = ceil_div(SHARES_PER_CU * call.chip.compute_units, max(1, call.batch))

        # What only ordering needs is dead before the copies are written, so the two overlap.
        self.offsets: dict[str, int] = {}
        orders = {f"{x.name}_order": 4 * x.heads * x.tokens for x in (self.queries, self.keys)}
        start = self._place(0, orders)
        phases = self._for_ordering(call), self._for_attention(kernels, call)
        self.workspace_bytes = max(self._place(start, sizes) for sizes in phases)

    def work(self, units: int) -> SparseWork:
        sides = self.queries, self.keys
        sampled_rows = self.tiles * self.tiling.rows // self.tiling.row_step
        return SparseWork(
            longest=max(side.tokens for side in sides),
            tokens=sum(side.heads * side.tokens for side in sides) / units,
            scores=sampled_rows * self.keys.units / units,
        )

    def _place(self, start: int, sizes: dict[str, int]) -> int:
        for name, size in sizes.items():
            self.offsets[name] = start
            start += ceil_div(size, _ALIGNMENT) * _ALIGNMENT
        return start

    def _for_ordering(self, call: Call) -> dict[str, int]:
        sizes = {}
        for side in self.queries, self.keys:
            sizes[f"{side.name}_basis"] = 2 * side.heads * (FEATURES + 1) * call.head_dim
            sizes[f"{side.name}_features"] = 2 * side.heads * side.tokens * TREE_FEATURES
            sizes[f"{side.name}_ranked"] = 4 * side.heads * side.tokens
            sizes[f"{side.name}_earlier_order"] = 4 * side.heads * side.tokens
            sizes[f"{side.name}_node_keys"] = side.heads * side.units * side.unit << LAUNCH_LEVELS
        return sizes

    def _for_attention(self, kernels: Kernels, call: Call) -> dict[str, int]:
        """K and V are quantized in place."""
        rows, kv_heads = self.queries.heads * call.seqlen_q, self.keys.heads
        row_bytes, blocks = 2 * call.head_dim, kv_heads * self.keys.units
        sizes = {
            "q_ordered": rows * row_bytes,
            "k_ordered": kv_heads * self.kv_rows * row_bytes,
            "v_ordered": kv_heads * self.kv_rows * row_bytes,
            "lse_ordered": 4 * rows * call.return_lse,
            "k_variances": blocks * row_bytes,
            "v_variances": 4 * blocks,
            "histograms": call.batch * self.most_shares * _HISTOGRAM_BYTES,
            "searches": 8 * call.batch * RADIX_STEPS,
            "counts": 4 * self.tiles,
            "jobs": _JOB_BYTES * self.tiles,
            "blocks": 4 * self.tiles * self.list_words,
            "hidden": self.tiles * self.mean_blocks * self.tiling.keys // 8,
        }
        if kernels.quantize:
            sizes |= {"kv_scales": 4 * kv_heads * self.list_words, "scales": sizes["blocks"]}
        if kernels.smooth:
            sizes["smoothing"] = kv_heads * kernels.smooth.workgroup_rows * row_bytes
        return sizes
