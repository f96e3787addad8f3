"""Names a paged cache's tokens by slot, as SGLang does for AITER, so that any page size works."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from wavepair.core import memory
from wavepair.core.call import Call

# The host knows only the longest sequence, so a list has that many places for each one. A list
# stops at this many places, or at one sequence, which bounds its memory on a ragged batch.
_MOST_PLACES = 1 << 21
_SPARE_PLACES = 256  # some CK releases read a tile past the last slot


class Pools(NamedTuple):
    k: Tensor  # [slots, Hkv, D], as is v. Slots between two pages belong to no token
    v: Tensor
    page_step: int  # in slots
    pages: int

    def head_groups(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """AITER wants a slot's heads side by side, so it takes other pools a head at a time."""
        if _has_whole_slots(self.k) and _has_whole_slots(self.v):
            yield slice(0, self.k.shape[1]), self.k, self.v
            return
        for head in range(self.k.shape[1]):
            yield slice(head, head + 1), self.k[:, head, None], self.v[:, head, None]


class SlotList(NamedTuple):
    sequences: slice
    starts: Tensor  # int32: where each of those sequences begins in `slots`, and the last ends
    slots: Tensor  # int32


def pools(k: Tensor, v: Tensor) -> Pools:
    """Views of k and v, or of copies if no single numbering of slots fits both."""
    if not (step := _page_step(k)) or step != _page_step(v):
        k, v, step = memory.fresh_copy(k), memory.fresh_copy(v), k.shape[1]
    return Pools(_by_slot(k, step), _by_slot(v, step), step, len(k))


def lists(call: Call, pools: Pools, table: Tensor, cu_seqlens_k: Tensor) -> Iterator[SlotList]:
    """For a few sequences at a time, in order. Reads nothing on the host."""
    longest = min(call.seqlen_k, table.shape[1] * call.page_size)
    lengths = cu_seqlens_k.diff().clamp(0, longest)
    together = max(1, _MOST_PLACES // longest)
    for first in range(0, call.batch, together):
        last = min(first + together, call.batch)
        starts = pad(lengths[first:last].cumsum(0, dtype=torch.int32), (1, 0))
        places = (last - first) * longest + _SPARE_PLACES
        tokens = torch.arange(places, dtype=torch.int32, device=table.device)
        # The places past the last token repeat it.
        sequence, position = locate(tokens.minimum(starts[-1] - 1), starts)
        position.clamp_(min=0)
        page = table[first:last][sequence, position // call.page_size].clamp(0, pools.pages - 1)
        yield SlotList(
            slice(first, last), starts, page * pools.page_step + position % call.page_size
        )


def locate(tokens: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its position there."""
    sequence = torch.bucketize(tokens, starts[1:-1], out_int32=True, right=True)
    return sequence, tokens - starts[sequence]


def _slot_stride(pool: Tensor) -> int:
    return pool.stride(0 if pool.shape[1] == 1 else 1)


def _page_step(pool: Tensor) -> int | None:
    slot = _slot_stride(pool)
    usable = slot >= pool.shape[-1] and pool.stride(0) % slot == 0 and memory.is_aligned(pool)
    return pool.stride(0) // slot if usable else None


def _by_slot(pool: Tensor, page_step: int) -> Tensor:
    pages, page_size, heads, dim = pool.shape
    shape = (pages - 1) * page_step + page_size, heads, dim
    return pool.as_strided(shape, (_slot_stride(pool), pool.stride(2), 1))


def _has_whole_slots(pool: Tensor) -> bool:
    _, heads, dim = pool.shape
    return pool.stride(0) >= heads * pool.stride(1) >= heads * dim
