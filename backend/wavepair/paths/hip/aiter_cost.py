"""The same estimate for AITER's v3 assembly, which routing compares ours with.

Which is ahead turns on how the two kernels' tiles fill the GPU, so no list of shapes could say.
"""

from typing import NamedTuple

import torch

from wavepair.core.call import Call, Feature
from wavepair.paths.hip import cost, tiles
from wavepair.paths.hip.tiles import Run, ceil_div

TILE_ROWS = 256
BLOCK_KEYS = {"gfx942": 32, "gfx950": 64}
_MAX_CK_QUERIES = 128  # AITER gives a dense batch of so few to its CK kernels
_LATENT_DIMS, _LATENT_ROWS = (192, 128), 128


class _Latent(NamedTuple):
    """The 192/128 binaries, in cycles, from `benchmarks/cycles.py --case bf16-mla`."""

    block_keys: int
    block: float
    tile: float
    launch: float
    pairs_causal_tiles: bool
    speedup: float = 1.0  # of the kernel that AITER prefers to that binary, quoted


_LATENT = {
    "gfx942": _Latent(32, 1678, 14776, 10000, pairs_causal_tiles=False),
    "gfx950": _Latent(128, 3073, 12310, 14000, pairs_causal_tiles=True, speedup=1376 / 1288),
}


def variant(arch: str, rounding: str, causal: bool) -> str:
    """Only gfx942 has a binary for each rounding."""
    return f"{arch} AITER bf16 {rounding if arch == 'gfx942' else 'rtne'}{' causal' * causal}"


def cycles(call: Call) -> float | None:
    """In the call's rounding. None where AITER would run a kernel that has not been modelled."""
    terms = cost.recorded(variant(call.chip.arch, call.rounding, call.causal))
    if not (terms and _runs_assembly(call)):
        return None
    if (call.head_dim, call.head_dim_v) == _LATENT_DIMS:
        return _latent_cycles(call, _LATENT[call.chip.arch])
    costs, units = cost.AttentionCosts(**terms), call.chip.compute_units
    workgroups = [
        (batch * call.heads * count, own)
        for batch, queries, keys in sorted(tiles.likely_lengths(call), key=lambda x: x.queries)
        for count, own in _workgroups(call, queries, keys)
    ]
    crowding = min(1, sum(count for count, _ in workgroups) / units)
    jobs = [
        (
            count,
            costs.overlap + sum(costs.job(tile, TILE_ROWS, crowding, call.varlen) for tile in own),
        )
        for count, own in workgroups
    ]
    return costs.launch + cost.makespan(jobs, units)


def _latent_cycles(call: Call, costs: _Latent) -> float:
    total = longest = 0.0
    workgroups = 0
    for batch, queries, keys in tiles.likely_lengths(call):
        count = ceil_div(queries, _LATENT_ROWS)
        hidden = call.causal * min(keys, (count - 1) * _LATENT_ROWS)  # from the first tile
        whole = costs.tile + costs.block * ceil_div(keys, costs.block_keys)
        mean = whole - costs.block * hidden / costs.block_keys / 2
        if call.causal and costs.pairs_causal_tiles and count > 1:
            count, whole, mean = ceil_div(count, 2), 2 * mean, 2 * mean
        workgroups += batch * call.heads * count
        total, longest = (
            total + batch * call.heads * count * mean,
            max(longest, whole * bool(count)),
        )
    units = call.chip.compute_units
    # Equal workgroups run in whole rounds, and unequal ones fill each other's gaps.
    is_uneven = call.causal and not costs.pairs_causal_tiles
    rounds = workgroups / units if is_uneven else ceil_div(workgroups, units)
    return (costs.launch + max(longest, rounds * total / max(1, workgroups))) / costs.speedup


def _runs_assembly(call: Call) -> bool:
    return (
        call.dtype == torch.bfloat16
        and (call.head_dim, call.head_dim_v) in ((128, 128), _LATENT_DIMS)
        and not call.lacks(Feature.CAUSAL, Feature.GQA, Feature.VARLEN)
        and (call.varlen or call.seqlen_q > _MAX_CK_QUERIES)
        and 0 not in (call.batch, call.heads, call.all_queries)
    )


def _workgroups(call: Call, queries: int, keys: int) -> list[tuple[int, list[Run]]]:
    """One head's, as how many there are of each kind, and the tiles of one.

    A causal workgroup takes a tile and its mirror, even if that is the same tile. Only the last
    tile is partly filled, and every other pair is equally long.
    """
    last = (queries - 1) // TILE_ROWS
    paired = call.causal and last > 0

    def tile(index: int) -> Run:
        seen = keys - paired * max(0, queries - (index + 1) * TILE_ROWS)
        blocks = ceil_div(max(1, seen), BLOCK_KEYS[call.chip.arch])
        return Run(1, min(TILE_ROWS, queries - index * TILE_ROWS), blocks)

    if paired:
        return [(1, [tile(0), tile(last)]), (last // 2, [tile(1), tile(last - 1)])]
    return [(last, [tile(0)]), (1, [tile(last)])] if queries else []
