"""Says a boolean attention mask in our arguments, once that is proved to be the same mask.

Models get SDPA's own masks, which some of them edit. So a mask is read, not taken on trust.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pattern(NamedTuple):
    keys: int  # that are in use. A static cache has room for more
    window: tuple[int, int] = (-1, -1)  # about the bottom-right diagonal of those keys
    key_mask: Tensor | None = None  # [B, keys]
    cu_seqlens: Tensor | None = None  # of packed documents, over all rows of the batch
    longest: int = 0  # of those

    def options(self) -> dict[str, Any]:
        if self.cu_seqlens is None:
            return {"window_size": self.window, "key_mask": self.key_mask}
        starts = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), self.cu_seqlens)
        bounds = dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), self.longest)
        return {"window_size": self.window, **starts, **bounds}


def find(mask: Tensor) -> Pattern | None:
    """For [B, Sq, Sk]. It waits for the device a few times."""
    return next((each for each in _guesses(mask) if _is_exactly(each, mask)), None)


def documents(starts: Tensor) -> Tensor:
    """[B, S, S], from bool [B, S] that is true at each document's first token."""
    number = starts.cumsum(1)
    return number[:, :, None] == number[:, None]


def _guesses(mask: Tensor) -> Iterator[Pattern]:
    """The cheapest to run first."""
    batch, queries, room = mask.shape
    rows, sees, seen = torch.arange(queries, device=mask.device), mask.any(2), mask.any(1)
    first = mask.view(torch.uint8).argmax(2)
    last = room - 1 - mask.flip(2).view(torch.uint8).argmax(2)
    # How far any row reaches before and after the key that has its own number.
    reach = torch.stack([rows - first, last - rows]).where(sees, -room).flatten(1).amax(1)
    before, after = reach.tolist()
    yield Pattern(room, key_mask=None if seen.all() else seen)

    keys = max(1, min(room, queries + after))
    key_mask = None if seen[:, :keys].all() else seen[:, :keys]
    left, right = max(0, before + keys - queries), max(0, after - keys + queries)
    for window in ((-1, right), (left, right)):
        yield Pattern(keys, window, key_mask)

    if queries == room and key_mask is None and (first[:, 0] == 0).all():
        starts = (first == rows).flatten().nonzero()[:, 0]
        cu_seqlens = torch.cat([starts, starts.new_full((1,), batch * queries)]).int()
        longest = int(cu_seqlens.diff().max())
        for window in ((-1, -1), (-1, right), (left, right)):
            yield Pattern(room, window, None, cu_seqlens, longest)


def _is_exactly(pattern: Pattern, mask: Tensor) -> bool:
    batch, queries, _ = mask.shape
    (left, right), diagonal = pattern.window, pattern.keys - queries
    meant = mask.new_ones(queries, pattern.keys)
    meant = meant.triu(diagonal - left) if left >= 0 else meant
    meant = meant.tril(diagonal + right) if right >= 0 else meant
    if pattern.key_mask is not None:
        meant = meant & pattern.key_mask[:, None]
    if pattern.cu_seqlens is not None:
        starts = mask.new_zeros(batch * queries).index_fill(0, pattern.cu_seqlens[:-1].long(), True)
        meant = meant & documents(starts.view(batch, queries))
    used, unused = mask.split([pattern.keys, mask.shape[2] - pattern.keys], 2)
    return bool((used == meant).all() & ~unused.any())
