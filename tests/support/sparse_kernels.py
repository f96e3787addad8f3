"""Runs a sparse call on the HIP kernels, and reads back the order and the lists that it chose."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_launches import Workspace
from wavepair.core.sparse_method import Selection, Tiling

POISON = 0x7FFF7FFF  # NaN in fp32, bf16 and fp16
SIGN = -(1 << 31)  # set in the rank key of a positive float


class Outcome(NamedTuple):
    out: Tensor
    lse: Tensor
    tiling: Tiling
    selections: list[Selection]  # of each sequence
    errors: Tensor  # [batch, heads, tiles, blocks], as the kernels estimated them
    executed: dict  # the instructions of each kernel that ran


def run(chip, q, k, v, **options):
    space = Workspace(chip, q, k, v, **options)
    space.words.fill_(POISON)
    choosing = [launch.kernel for launch in space.launches].index("floors")
    space.run(space.launches[:choosing])
    errors = (space.rank_keys ^ SIGN).view(torch.float32).nan_to_num(torch.inf)
    space.run(space.launches[choosing:])
    return Outcome(*space.result, space.geometry.tiling, space.selections(), errors, space.executed)


def choose(chip, errors, density):
    """Only the passes after the errors: what is exact, the jobs in order, and what was executed."""
    batch, heads, tiles, blocks = errors.shape
    one = torch.empty(1, 1, 1, 128, dtype=torch.bfloat16)
    tiling = Workspace(chip, one, one, one, density=density).geometry.tiling
    q = one.new_empty(batch, tiles * tiling.rows, heads, 128)
    k = one.new_empty(batch, blocks * tiling.keys, 1, 128)
    space = Workspace(chip, q, k, k, density=density)
    space.lists.fill_(POISON)
    space.rank_keys[:] = errors.view(torch.int32) | SIGN
    names = [launch.kernel for launch in space.launches]
    space.run(space.launches[names.index("floors") : names.index("jobs") + 1])
    return space.exact(), space.jobs(), space.executed
