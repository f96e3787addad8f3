"""A quick estimate of the cycle model's result. It chooses KV splits, and routes calls.

`benchmarks/costs.py` fits the terms for each variant, and records them in `configs/costs.toml`.
"""

from functools import cache
from typing import NamedTuple

from wavepair.core import config
from wavepair.paths.hip.manifest import Kernel
from wavepair.paths.hip.tiles import Run

# For a variant without recorded costs: one CU's rate in 16 bits, and the share that a loop reaches.
_FLOPS_PER_CYCLE = {"gfx942": 2048, "gfx950": 4096}
_USUALLY_BUSY = 0.85
_16_BIT = ("bf16", "fp16")


class AttentionCosts(NamedTuple):
    """In cycles. `crowd`, `row` and `split_row` apply in full when every CU loads and stores."""

    block: float  # an iteration of the loop over keys
    half_block: float  # the same, in a tile that is at most half full: each SIMD has one wave
    launch: float = 8000
    tile: float = 6000  # prologue and epilogue
    crowd: float = 4000  # more for each tile
    row: float = 30  # more for each of its queries
    split_row: float = 20  # more again, if it writes fp32 partial results
    packed: float = 0  # more for each tile of a varlen call, which reads cu_seqlens
    spare: float = 0  # a workgroup whose tile is spare
    overlap: float = 0  # less for each tile that follows another in one workgroup

    def job(self, run: Run, tile_rows: int, crowding: float, varlen: bool = False) -> float:
        """`crowding` is the share of CUs that have work."""
        if not run.rows:
            return self.spare
        fixed = self.tile - self.overlap + self.packed * varlen
        memory = self.crowd + run.rows * (self.row + self.split_row * run.is_split)
        block = self.block if 2 * run.rows > tile_rows else self.half_block
        return max(1, fixed + crowding * memory + run.blocks * block)


class PassCosts(NamedTuple):
    """In cycles, for the kernels around attention, whose workgroups are all alike."""

    launch: float = 10000
    row: float = 60  # for each row that one CU reads
    step: float = 0  # for each read that must wait for the one before

    def total(self, rows: int, units: int, steps: int = 1) -> float:
        return self.launch + self.row * rows / units + self.step * steps


class SparseWork(NamedTuple):
    """What the time of a sparse call's own passes grows with."""

    longest: int  # tokens of a head, which one workgroup halves first
    tokens: float  # queries and keys of all heads, for each CU
    scores: float  # sampled rows times blocks, for each CU


class SparseCosts(NamedTuple):
    """In cycles: once, and then for each of `SparseWork`."""

    launch: float = 700000
    longest: float = 15
    token: float = 200
    score: float = 1

    def total(self, work: SparseWork) -> float:
        each = self.longest * work.longest + self.token * work.tokens + self.score * work.scores
        return self.launch + each


def variant(kernel: Kernel) -> str:
    """Its key among the recorded costs, made of the attributes that change its speed."""
    words = [kernel.code_object.arch, kernel.role]
    if kernel.role in ("attention", "quantize"):
        qk, pv = ("16-bit" if x in _16_BIT else x for x in (kernel.qk, kernel.pv))
        words += [f"{qk}/{pv}", f"{kernel.head_dim}/{kernel.head_dim_v}"]
    if kernel.role == "attention":
        words += [
            f"{kernel.tile_rows}x{kernel.block_keys}",
            kernel.p_form,
            *["paged"] * kernel.paged,
        ]
    return " ".join(words)


def sparse_variant(attention: Kernel) -> str:
    """The key of the passes before this loop. Its precision does not change them."""
    tiling = f"{attention.tile_rows}x{attention.block_keys}"
    return f"{attention.code_object.arch} sparse passes {attention.head_dim} {tiling}"


def recorded(key: str) -> dict[str, float] | None:
    return config.table("costs").get(key)


@cache
def of_attention(kernel: Kernel) -> AttentionCosts:
    if terms := recorded(variant(kernel)):
        return AttentionCosts(**terms)
    flops = 2 * kernel.tile_rows * kernel.block_keys * (kernel.head_dim + kernel.head_dim_v)
    rate = _FLOPS_PER_CYCLE[kernel.code_object.arch] * (1 if kernel.qk in _16_BIT else 2)
    block = flops / rate / _USUALLY_BUSY
    return AttentionCosts(block, block)


@cache
def of_pass(kernel: Kernel) -> PassCosts:
    return PassCosts(**recorded(variant(kernel)) or {})


@cache
def of_sparse_passes(attention: Kernel) -> SparseCosts:
    return SparseCosts(**recorded(sparse_variant(attention)) or {})


def makespan(jobs: list[tuple[int, float]], units: int) -> float:
    """For runs of (count, cycles). Each job, in order, goes to the CU that is free first.

    The time that this takes depends on the number of runs, and not on their counts.
    """
    free = [(0.0, units)]  # from when, and how many CUs; sorted
    for waiting, cycles in jobs:
        while waiting and cycles:
            # The CUs that come free within one job of the earliest each take one job in a round.
            earliest, ready, places = free[0][0], 0, 0
            while places < len(free) and ready < waiting and free[places][0] < earliest + cycles:
                ready, places = ready + free[places][1], places + 1
            rounds = max(1, waiting // ready)
            if rounds > 1 and places < len(free):
                rounds = max(1, min(rounds, int((free[places][0] - earliest) // cycles)))
            if ready > waiting:  # the last of them are not all needed
                start, size = free[places - 1]
                free[places - 1 : places] = (
                    (start, size - ready + waiting),
                    (start, ready - waiting),
                )
                ready = waiting
            free[:places] = [(start + rounds * cycles, size) for start, size in free[:places]]
            free.sort()
            waiting -= rounds * ready
    return free[-1][0]
