"""A serving batch with a paged cache, for the tests of the LLM plugins."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch

from tests.support import reference


class Batch(NamedTuple):
    q: torch.Tensor  # the new tokens, packed, as are k and v
    k: torch.Tensor
    v: torch.Tensor
    pool_k: torch.Tensor  # [slots, Hkv, D], with every token of the batch and NaN elsewhere
    pool_v: torch.Tensor
    slots: list[torch.Tensor]  # each sequence's, cached and new
    new: list[int]

    @property
    def lengths(self):
        return [len(slots) for slots in self.slots]

    def freed_before(self, left, page_size=1):
        """With NaN in the pages that no query's window reaches."""
        pool_k, pool_v = self.pool_k.clone(), self.pool_v.clone()
        for slots, new in zip(self.slots, self.new, strict=True):
            freed = slots[: max(0, len(slots) - new - left) // page_size * page_size]
            pool_k[freed] = pool_v[freed] = math.nan
        return self._replace(pool_k=pool_k, pool_v=pool_v)

    def exact(self, scale, **options):
        outputs = [
            reference.attention(
                q[None], self.pool_k[slots][None], self.pool_v[slots][None], scale, True, **options
            )[0][0]
            for q, slots in zip(self.q.split(self.new), self.slots, strict=True)
        ]
        return torch.cat(outputs)


def batch(cached, new, page_size=1, dim=128, kv_heads=1):
    """It has two query heads. Pages are dealt out in a shuffled order."""
    lengths = [a + b for a, b in zip(cached, new, strict=True)]
    width = math.ceil(max(lengths) / page_size)
    q, k, v = (x[0] for x in reference.normal_inputs(sum(new), sum(lengths), 1, 2, kv_heads, dim))
    pages = torch.randperm(len(new) * width, generator=torch.Generator().manual_seed(0))
    table = (pages[:, None] * page_size + torch.arange(page_size)).view(len(new), -1)
    slots = [row[:length] for row, length in zip(table, lengths, strict=True)]
    pool_k, pool_v = (x.new_full((table.numel(), *x.shape[1:]), math.nan) for x in (k, v))
    pool_k[torch.cat(slots)], pool_v[torch.cat(slots)] = k, v
    fresh = torch.cat([row[count:] for row, count in zip(slots, cached, strict=True)])
    return Batch(q, pool_k[fresh], pool_v[fresh], pool_k, pool_v, slots, new)


def starts(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
