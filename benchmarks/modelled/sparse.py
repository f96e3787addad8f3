"""wavepair's sparse kernels as a contender.

A large call cannot be simulated whole, so each pass is timed on made-up results of those before it:
a random order, which no cache helps, normal features and log-normal errors.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from modelled import ours
from modelled.problem import WHOLE, Inputs, Job, Problem, Step, Tile
from wavepair.core import sparse_method
from wavepair.paths.hip.runtime import Launch
from wavepair.paths.hip.sparse import SparsePlan
from wavepair.paths.hip.sparse.geometry import RADIX_STEPS, TREE_FEATURES, Geometry

name = "wavepair, sparse"
why_not = ours.why_not

# Over the heads of Wan2.1-14B, percentiles of the share of keys that holds 95% of the mass. The
# middle three are from the profiles of Mutual-Luo/SVOO, and the ends continue them.
_PERCENTILES, _SHARES = (0, 10, 50, 90, 100), (0.005, 0.01, 0.135, 0.73, 1)
_TILE_SPREAD = 0.5  # assumed: the deviation of log(length) among a head's tiles
_SAMPLED_WAVES = 48
_CHOOSING = ("floors", "count_errors", "narrow_search", "lists", "jobs")


def tile(problem: Problem) -> Tile:
    return ours.tile(problem)._replace(step=ours.tile(problem).queries, heads=1)


def steps(problem: Problem, inputs: Inputs) -> list[Step]:
    plan, launches = ours.launches(problem, inputs)
    assert isinstance(plan, SparsePlan)
    workspace = _Workspace(plan.geometry, launches[0].writes[-1], problem.density)
    if problem.compute_units == 1:
        return [_probe(problem, workspace, launches)]

    workspace.words("counts", plan.geometry.tiles)[:] = list_lengths(plan.geometry, problem.density)
    ours.step_of(next(x for x in launches if x.kernel == "jobs")).record()
    return [
        workspace.attention(launch)
        if launch.role == "attention"
        else workspace.pass_(launch, problem)
        for launch in launches
    ]


def list_lengths(geometry: Geometry, density: float) -> Tensor:
    """With their blocks of means. They add up to the budget, or just over it."""
    random, heads, blocks = np.random.default_rng(0), geometry.queries.heads, geometry.keys.units
    places = 100 * (random.permutation(heads) + 0.5) / heads
    of_head = np.interp(places, _PERCENTILES, np.log(_SHARES))[:, None]
    shares = random.lognormal(of_head, _TILE_SPREAD, (heads, geometry.queries.units)).flatten()
    low, high = 0.0, 1e6 * blocks

    def lengths(scale: float) -> np.ndarray:
        return (scale * shares).round().clip(sparse_method.floor(density, blocks), blocks)

    while high - low > 1e-3:
        middle = (low + high) / 2
        enough = lengths(middle).sum() >= sparse_method.budget(density, geometry.tiles * blocks)
        low, high = (low, middle) if enough else (middle, high)
    return torch.from_numpy(lengths(high)).int() + geometry.mean_blocks


def _probe(problem: Problem, workspace: "_Workspace", launches: list[Launch]) -> Step:
    """One tile, whose list is chosen at random and so has gaps."""
    workspace.fill_operands(problem)
    workspace.fill_errors()
    for launch in launches:
        if launch.role in ("smooth", "quantize") or launch.kernel in _CHOOSING:
            ours.step_of(launch).record()
    if problem.all_means:
        job = workspace.words("jobs", 8)
        job[3] = job[5] - 1
    return workspace.attention(next(x for x in launches if x.role == "attention"))


class _Workspace:
    def __init__(self, geometry: Geometry, memory: Tensor, density: float) -> None:
        self._geometry, self._words, self._density = geometry, memory.view(torch.int32), density
        self._random = torch.Generator().manual_seed(0)

    def words(self, array: str, *shape: int) -> Tensor:
        return self._words[self._geometry.offsets[array] // 4 :][: math.prod(shape)].view(shape)

    def attention(self, launch: Launch) -> Step:
        """No two tiles are taken to meet in an L2: each is at its own place in its own list."""
        queries = self._geometry.queries
        records = self.words("jobs", self._geometry.tiles, 8).tolist()
        jobs = [
            Job(
                WHOLE, min(queries.unit, queries.tokens - tile * queries.unit), entries, n, 0, means
            )
            for n, (_, _, tile, means, _, entries, *_) in enumerate(records)
        ]
        return replace(ours.step_of(launch), jobs=jobs)

    def pass_(self, launch: Launch, problem: Problem) -> Step:
        """Workgroups differ, so those that are timed are spread over the grid."""
        count = min(
            -(-launch.workgroups // problem.units), max(2, _SAMPLED_WAVES * 64 // launch.threads)
        )
        if launch.kernel.startswith("errors"):  # long and all alike, and a CU holds two
            count = min(count, 2)
        places = (np.arange(count) + np.random.default_rng(0).random(count)) / count
        sampled = tuple((places * launch.workgroups).astype(int).tolist())
        fill: Callable[[], None] = self._fill_orders
        if launch.kernel.startswith(("halve", "outliers")):
            fill = self._fill_features
        elif launch.kernel in _CHOOSING:
            fill = self._fill_search
        return replace(ours.step_of(launch), sampled=sampled, prepare=fill)

    def fill_operands(self, problem: Problem) -> None:
        geometry, words = self._geometry, problem.head_dims[0] // 2
        for array, rows in zip(
            "qkv", (geometry.queries.tokens, *[geometry.kv_rows] * 2), strict=True
        ):
            self.words(f"{array}_ordered", rows, words).view(problem.dtype).normal_(
                generator=self._random
            )

    def fill_errors(self) -> Tensor:
        """As rank keys. Returns those of one head."""
        geometry, queries = self._geometry, self._geometry.queries
        errors = torch.empty(queries.units, geometry.list_words).log_normal_(
            0, 6, generator=self._random
        )
        keys = errors.bfloat16().float().view(torch.int32) | -(1 << 31)
        keys[:, : geometry.mean_blocks] = 0
        self.words("blocks", queries.heads, *keys.shape)[:] = keys
        return keys[:, geometry.mean_blocks :]

    def _fill_orders(self) -> None:
        for side in self._geometry.queries, self._geometry.keys:
            order = torch.randperm(side.tokens, generator=self._random)
            self.words(f"{side.name}_order", side.heads, side.tokens)[:] = order

    def _fill_features(self) -> None:
        self._fill_orders()
        for side in self._geometry.queries, self._geometry.keys:
            features = torch.randn(side.tokens, TREE_FEATURES, generator=self._random)
            words = features.bfloat16().view(torch.int32)
            self.words(f"{side.name}_features", side.heads, *words.shape)[:] = words
            norms = features.square().sum(1, keepdim=True).view(torch.int32) | -(1 << 31)
            self.words(f"{side.name}_ranked", side.heads, side.tokens, 1)[:] = norms

    def _fill_search(self) -> None:
        geometry, keys = self._geometry, self.fill_errors().flatten()
        cut = keys.kthvalue(math.ceil((1 - self._density) * len(keys))).values
        prefixes = [(cut >> shift << shift, 1) for shift in (24, 16)]
        self.words("searches", RADIX_STEPS, 2)[:] = torch.tensor(prefixes)
        self.words("counts", geometry.tiles)[:] = list_lengths(geometry, self._density)
