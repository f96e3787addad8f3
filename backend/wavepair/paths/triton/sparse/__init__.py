"""The passes before a sparse call's attention. `core.sparse_method` defines what they compute.

    features   what stands for each token while it is ordered
    order      the tree that orders them
    ranking    each block's means, and the error that they would cause in each tile
    lists      the blocks that each tile computes exactly, and the order of the tiles

The lengths alone decide the launches, and only integers are added atomically.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from wavepair.core import config, sparse_method
from wavepair.core.call import Call
from wavepair.paths.triton.arguments import Problem, rows
from wavepair.paths.triton.launch import Constants, Kernel
from wavepair.paths.triton.sparse import features, lists, order, ranking
from wavepair.paths.triton.sparse.lists import Lists
from wavepair.paths.triton.sparse.tokens import DIM, FEATURES, PART, UNIT

_DIM, _PART, _UNIT = DIM.value, PART.value, UNIT.value


@dataclass(frozen=True)
class _Variant(Constants):
    signature: str = ""  # the inputs' type, where a kernel reads them
    outliers: bool = False  # the level before the tree's first
    fused: bool = False  # one program takes a whole group through a level
    part: int = _PART  # the most tokens that one program takes
    copies: bool = False  # K and V are written in their order, after their means
    row_step: int = 1


class _Level(NamedTuple):
    variant: _Variant
    depth: int  # a head has 2^depth groups
    parts: int  # of the largest group


class Selected(NamedTuple):
    lists: Lists
    k: Tensor  # [B, S, Hkv, D]: whole blocks of means, and then any ordered copy
    v: Tensor

    def with_means(self, problem: Problem) -> Problem:
        return problem._replace(seqlen_k=self.lists.mean_blocks * _UNIT + problem.seqlen_k)


class Selector:
    def __init__(self, call: Call, copies: bool) -> None:
        self._call, row_step = call, config.table("tiles")["sparse"]["row_step"]
        self._typed = _Variant(str(call.dtype))
        self._pooling = _Variant(str(call.dtype), copies=copies)
        self._ranking = _Variant(str(call.dtype), row_step=row_step)
        self._tiles, self._blocks = -(-call.seqlen_q // _UNIT), -(-call.seqlen_k // _UNIT)
        self._rankers = -(-call.seqlen_q // (ranking.ROWS.value * row_step))  # for each head
        self.mean_keys = -(-self._blocks // _UNIT) * _UNIT
        self._keys = self.mean_keys + copies * self._blocks * _UNIT
        self._heads = call.batch * (call.heads + call.kv_heads)
        self._tokens = call.batch * (call.heads * call.seqlen_q + call.kv_heads * call.seqlen_k)
        self._levels = _levels(self._tiles, self._blocks)
        self._counts = 256 * self._heads * max(x.parts << x.depth for x in self._levels)
        self._lines = order.LINE.value * self._heads << self._levels[-1].depth

    def most_bytes(self, beside: int) -> int:
        """With what the caller allocates `beside` the result, by when the features are freed."""
        call, all_tiles = self._call, self._call.all_heads * self._tiles
        ordering = (2 * FEATURES.value + 9) * self._tokens + 4 * (self._counts + self._lines)
        ordering += 4 * self._heads * features.BASIS.value
        keys = 2 * _DIM * 2 * self._keys + (2 * _DIM + 4) * self.mean_keys
        tiles = all_tiles * (2 * self._blocks + self.mean_keys // 8 + 12)
        counters = 8 * lists.counters(call.batch, call.heads)
        result = call.batch * call.kv_heads * keys + tiles + counters
        return 4 * self._tokens + max(ordering, result + beside)

    def __call__(self, problem: Problem, q: Tensor, k: Tensor, v: Tensor) -> Selected:
        call, launch = self._call, self._launch
        places = self._order(problem, q, k)
        kv_heads, all_tiles = call.batch * call.kv_heads, call.all_heads * self._tiles
        both = k.new_empty((2, call.batch, call.kv_heads, self._keys, _DIM)).transpose(2, 3)
        means = rows(both[0]), rows(both[1])
        k_variance = k.new_empty(kv_heads * self.mean_keys * _DIM, dtype=torch.bfloat16)
        v_variance = k.new_empty(kv_heads * self.mean_keys, dtype=torch.float32)
        launch(
            ranking.pool, self._pooling, kv_heads * self.mean_keys, places, problem, rows(k),
            rows(v), *means, k_variance, v_variance,
        )  # fmt: skip
        table = k.new_empty(all_tiles * self._blocks, dtype=torch.int16)
        launch(
            ranking.rank, self._ranking, call.all_heads * self._rankers, places, problem, rows(q),
            means[0], k_variance, v_variance, table,
        )  # fmt: skip
        return Selected(self._list(problem, table, places), both[0], both[1])

    def _order(self, problem: Problem, q: Tensor, k: Tensor) -> Tensor:
        launch, inputs = self._launch, (problem, rows(q), rows(k))
        bases = q.new_empty(self._heads * features.BASIS.value, dtype=torch.float32)
        launch(features.find_basis, self._typed, self._heads, bases, *inputs)
        points = q.new_empty(self._tokens * FEATURES.value, dtype=torch.bfloat16)
        norms, parts = q.new_empty(self._tokens, dtype=torch.float32), self._levels[0].parts
        programs = self._heads * parts
        launch(features.project, self._typed, programs, points, norms, bases, *inputs, parts)

        old, new = (q.new_empty(self._tokens, dtype=torch.int32) for _ in range(2))
        codes = q.new_empty(self._tokens, dtype=torch.uint8)
        counts = q.new_empty(self._counts, dtype=torch.int32)
        lines = q.new_empty(self._lines, dtype=torch.float32)
        for variant, depth, parts in self._levels:
            programs, source = self._heads * parts << depth, norms if variant.outliers else points
            level = old, codes, counts, problem, depth, parts
            if variant.fused:
                launch(order.split, variant, programs, new, lines, source, *level)
            else:
                launch(order.aim, variant, self._heads << depth, lines, source, old, problem, depth)
                launch(order.measure, variant, programs, lines, source, *level)
                launch(order.partition, variant, programs, new, *level)
            old, new = new, old
        return old

    def _list(self, problem: Problem, table: Tensor, places: Tensor) -> Lists:
        call, launch, plain = self._call, self._launch, _Variant()
        all_tiles, mean_blocks = call.all_heads * self._tiles, self.mean_keys // _UNIT
        counters = table.new_zeros(lists.counters(call.batch, call.heads), dtype=torch.int64)
        ties, lengths, queue = (table.new_empty(all_tiles, dtype=torch.int32) for _ in range(3))
        seen = table.new_empty(all_tiles * mean_blocks * 4, dtype=torch.int32)
        found = Lists(places, table, lengths, seen, queue, counters, self._blocks, mean_blocks)
        pairs = call.heads * self._tiles * self._blocks
        budget = sparse_method.budget(call.density, pairs)
        limits = lists.Limits(
            sparse_method.floor(call.density, self._blocks), *divmod(budget, 2**30)
        )
        for function, programs in (
            (lists.take_floor, all_tiles),
            (lists.count_low_bytes, call.batch * -(-pairs // lists.COUNTED.value)),
            (lists.count_ties, all_tiles),
            (lists.write, all_tiles),
        ):
            launch(function, plain, programs, ties, problem, found, limits)
        programs = call.all_heads * -(-self._tiles // lists.QUEUED.value)
        launch(lists.enqueue, plain, programs, table, problem, found, call.chip.compute_units or 1)
        return found

    def _launch(
        self, function: Any, variant: _Variant, programs: int, first: Tensor, *rest: Any
    ) -> None:
        _kernel(function, variant).launch(first.device, programs, first, *rest)


def _levels(tiles: int, blocks: int) -> list[_Level]:
    """The first only sets aside a block of outliers. The others halve what is left."""
    levels = [_Level(_Variant(outliers=True), 0, -(-max(tiles, blocks) * _UNIT // _PART))]
    units = max(tiles, blocks - 1)
    for depth in range((units - 1).bit_length()):
        tokens = -(-units >> depth) * _UNIT
        part = min(triton.next_power_of_2(tokens), _PART)
        levels.append(_Level(_Variant(fused=tokens <= part, part=part), depth, -(-tokens // part)))
    return levels


@cache
def _kernel(function: Any, variant: _Variant) -> Kernel:
    options = config.table("tiles")["sparse"].get(function.fn.__name__, {"num_warps": 1})
    return Kernel(function, variant, launch_pdl=True, **options)
