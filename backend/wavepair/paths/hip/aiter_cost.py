"""The same estimate for AITER's v3 assembly, which routing compares ours with.

Which is ahead turns on how the two kernels' tiles fill the GPU, so no list of shapes could say.
"""

import torch

from wavepair.core.call import Call, Feature
from wavepair.paths.hip import cost, tiles
from wavepair.paths.hip.tiles import Run, ceil_div

TILE_ROWS = 256
BLOCK_KEYS = {"gfx942": 32, "gfx950": 64}
_MAX_CK_QUERIES = 128  # AITER gives a dense batch of so few to its CK kernels


def variant(arch: str, rounding: str, causal: bool) -> str:
    """Only gfx942 has a binary for each rounding."""
    return f"{arch} AITER bf16 {rounding if arch == 'gfx942' else 'rtne'}{' causal' * causal}"


def cycles(call: Call) -> float | None:
    """In the call's rounding. None where AITER would run a kernel that has not been modelled."""
    terms = cost.recorded(variant(call.chip.arch, call.rounding, call.causal))
    if not (terms and _runs_assembly(call)):
        return None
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


def _runs_assembly(call: Call) -> bool:
    return (
        (call.dtype, call.head_dim, call.head_dim_v) == (torch.bfloat16, 128, 128)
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
