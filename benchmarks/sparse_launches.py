"""A sparse call on the HIP kernels, to be simulated launch by launch and looked into."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cdnasim.instruction import Instruction
from wavepair.api.request import Request
from wavepair.core.devices import Chip
from wavepair.core.sparse_method import Selection
from wavepair.paths import hip
from wavepair.paths.hip import simulated
from wavepair.paths.hip.runtime import Launch
from wavepair.paths.hip.sparse import SparsePlan


class Workspace:
    """Raises LookupError if the call is refused."""

    def __init__(self, chip: Chip, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> None:
        request = Request(q, k, v, return_lse=True, **options)
        self.call = call = request.describe()._replace(chip=chip)
        if not isinstance(plan := hip.plan(call), SparsePlan):
            raise LookupError(plan)
        self.launches, self.result = plan.launches(request.operands(call, None))
        self.geometry, self.words = plan.geometry, self.launches[0].writes[-1].view(torch.int32)
        self.executed: dict[str, set[Instruction]] = defaultdict(set)  # by kernel
        self._tiles = call.batch, call.heads, self.geometry.queries.units
        self.lists = self.array("blocks", *self._tiles, self.geometry.list_words)
        self.rank_keys = self.lists[..., self.geometry.mean_blocks :]  # until the lists are written

    def array(self, name: str, *shape: int) -> Tensor:
        return self.words[self.geometry.offsets[name] // 4 :][: math.prod(shape)].view(shape)

    def run(self, launches: Sequence[Launch], **options: Any) -> None:
        for launch in launches:
            self.executed[launch.kernel].update(simulated.simulate(launch, **options).executed)

    def jobs(self) -> Tensor:
        """In the order in which they run, with the fields of `ListedJob`."""
        return self.array("jobs", self.geometry.tiles, 8).long()

    def exact(self) -> Tensor:
        """[batch, heads, tiles, blocks]."""
        listed = torch.arange(self.geometry.list_words) < self.array("counts", *self._tiles, 1)
        entries = (self.lists * listed).long()
        times = torch.zeros_like(self.lists).scatter_add(3, entries, listed.int())
        assert times.max() == 1 and times[..., : self.geometry.mean_blocks].all()
        return times[..., self.geometry.mean_blocks :].bool()

    def selections(self) -> list[Selection]:
        call = self.call
        q_order = self.array("q_order", call.batch, call.heads, call.seqlen_q).long()
        k_order = self.array("k_order", call.batch, call.kv_heads, call.seqlen_k).long()
        return list(map(Selection, q_order, k_order, self.exact()))
