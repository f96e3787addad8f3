"""Sparse calls on the HIP kernels. docs/reference/sparse-kernels.md lists their launches.

geometry    tiles, blocks and the workspace     program    the launches, for one layout of tensors
"""

from functools import cached_property

from wavepair.core import sparse_method
from wavepair.core.call import FP8_DTYPES, Call, Operands
from wavepair.core.plan import Refusal
from wavepair.paths.hip import cost
from wavepair.paths.hip.manifest import Kernels
from wavepair.paths.hip.planner import HipPlan
from wavepair.paths.hip.sparse.geometry import Geometry
from wavepair.paths.hip.sparse.program import SparseProgram, find_pass

# A head's features are reached with 32-bit offsets, and the lists with 32-bit indices.
MAX_TOKENS = 1 << 24
MAX_LIST_WORDS = (1 << 32) - 1


def check(kernels: Kernels, call: Call) -> Refusal | None:
    """Beyond `planner.check`."""
    if call.varlen:
        return "no support for density in a packed batch"
    if call.dtype in FP8_DTYPES or call.kv_dtype in FP8_DTYPES:
        return "no support for density with FP8 inputs"
    kernel = kernels.attention
    if (call.head_dim, call.head_dim_v) != (kernel.head_dim, kernel.head_dim_v):
        return f"no sparse kernel for head dims {call.head_dim}/{call.head_dim_v}"
    if not (passes := find_pass(call, "lists").code_object).exists:
        return f"{passes.path.name} is missing; reinstall wavepair to build it"
    if call.seqlen_k == 0:
        return "a sparse call needs keys"
    geometry = Geometry(kernels, call)
    too_long = max(call.seqlen_q, call.seqlen_k) > MAX_TOKENS
    if too_long or geometry.tiles * geometry.list_words > MAX_LIST_WORDS:
        return "the block lists are too large for one launch"
    return None


class SparsePlan(HipPlan):
    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.kernels, self.call)

    @property
    def workspace_bytes(self) -> int:
        return 0 if self._is_empty() else self.geometry.workspace_bytes

    @property
    def cycles(self) -> float:
        """The host never knows the lists. Real ones are uneven, so some tile has every block."""
        if self._is_empty():
            return 0
        call, geometry, units = self.call, self.geometry, self.call.chip.compute_units
        queries, keys = geometry.queries, geometry.keys
        loop = cost.of_attention(self.kernels.attention)
        exact = max(call.density * keys.units, sparse_method.floor(call.density, keys.units))
        fixed = loop.tile + loop.crowd + loop.row * queries.unit + loop.block * geometry.mean_blocks
        usual, longest = (fixed + loop.block * blocks for blocks in (exact, keys.units))
        cycles = loop.launch + max(longest, usual * (geometry.tiles / units + 0.5))
        if quantize := self.kernels.quantize:
            cycles += cost.of_pass(quantize).total(keys.heads * geometry.kv_rows, units)
        return cycles + cost.of_sparse_passes(self.kernels.attention).total(geometry.work(units))

    def _new_program(self, operands: Operands) -> SparseProgram:
        return SparseProgram(self.kernels, self.call, operands, self.geometry)
