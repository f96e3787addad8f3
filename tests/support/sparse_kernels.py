"""Runs a sparse call on the HIP kernels, and reads back the order and the lists that it chose."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from wavepair.api.request import Request
from wavepair.core.sparse_method import Selection, Tiling
from wavepair.paths import hip
from wavepair.paths.hip import simulated

POISON = 0x7FFF7FFF  # NaN in fp32, bf16 and fp16
SIGN = -(1 << 31)  # set in the rank key of a positive float


class Outcome(NamedTuple):
    out: Tensor
    lse: Tensor
    tiling: Tiling
    selections: list[Selection]  # of each sequence
    errors: Tensor  # [batch, heads, tiles, blocks], as the kernels estimated them
    executed: dict  # the instructions of each kernel that ran


class Workspace:
    def __init__(self, plan, launches):
        self.geometry, self.executed = plan.geometry, defaultdict(set)
        self._words = launches[0].writes[-1].view(torch.int32)
        self._tiles = plan.call.batch, plan.call.heads, self.geometry.queries.units
        self.lists = self.array("blocks", *self._tiles, self.geometry.list_words)
        self.rank_keys = self.lists[..., self.geometry.mean_blocks :]  # until the lists are written

    def array(self, name, *shape):
        return self._words[self.geometry.offsets[name] // 4 :][: math.prod(shape)].view(shape)

    def poison(self):
        self._words.fill_(POISON)

    def run(self, launches):
        for launch in launches:
            self.executed[launch.kernel].update(simulated.simulate(launch).executed)

    def exact(self):
        listed = torch.arange(self.geometry.list_words) < self.array("counts", *self._tiles, 1)
        times = torch.zeros_like(self.lists).scatter_add(
            3, (self.lists * listed).long(), listed.int()
        )
        assert times.max() == 1 and times[..., : self.geometry.mean_blocks].all()
        return times[..., self.geometry.mean_blocks :].bool()


def planned(chip, q, k, v, **options):
    """The plan, its launches and the result that they fill; or None if the call is refused."""
    request = Request(q, k, v, return_lse=True, **options)
    call = request.describe()._replace(chip=chip)
    plan = hip.plan(call)
    return None if isinstance(plan, str) else (plan, *plan.launches(request.operands(call, None)))


def run(chip, q, k, v, **options):
    plan, launches, (out, lse) = planned(chip, q, k, v, **options)
    call, space = plan.call, Workspace(plan, launches)
    space.poison()
    choosing = [launch.kernel for launch in launches].index("floors")
    space.run(launches[:choosing])
    errors = (space.rank_keys ^ SIGN).view(torch.float32).nan_to_num(torch.inf)
    space.run(launches[choosing:])
    q_order = space.array("q_order", call.batch, call.heads, call.seqlen_q).long()
    k_order = space.array("k_order", call.batch, call.kv_heads, call.seqlen_k).long()
    selections = list(map(Selection, q_order, k_order, space.exact()))
    return Outcome(out, lse, space.geometry.tiling, selections, errors, space.executed)


def choose(chip, errors, density):
    """Only the passes after the errors: what is exact, the jobs in order, and what was executed."""
    batch, heads, tiles, blocks = errors.shape
    one = torch.empty(1, 1, 1, 128, dtype=torch.bfloat16)
    tiling = planned(chip, one, one, one, density=density)[0].geometry.tiling
    q = one.new_empty(batch, tiles * tiling.rows, heads, 128)
    k = one.new_empty(batch, blocks * tiling.keys, 1, 128)
    plan, launches, _ = planned(chip, q, k, k, density=density)
    space, names = Workspace(plan, launches), [launch.kernel for launch in launches]
    space.lists.fill_(POISON)
    space.rank_keys[:] = errors.view(torch.int32) | SIGN
    space.run(launches[names.index("floors") : names.index("jobs") + 1])
    jobs = space.array("jobs", space.geometry.tiles, 8).long()
    return space.exact(), jobs, space.executed
