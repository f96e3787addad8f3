"""Finds the padding in the masks that models make for PyTorch's SDPA."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from wavepair.plugins import integration

REFUSAL = "no support for an attn_mask that is not known to hide only padding"
_HIDES = -9984.0  # the usual -10000, as bf16 rounds it

_answers = WeakIdKeyDictionary()  # by a mask's storage, then by its view and the question
_unshared: Counter[Hashable] = Counter()  # by kind of mask: the syncs since one came twice
_MOST_UNSHARED = 4


class Seen(NamedTuple):
    keys: Tensor  # bool [B, Sk]
    queries: Tensor | None = None  # bool [B, Sq], if some see no key. SDPA gives those zeros

    def applied_to(self, out: Tensor) -> Tensor:
        return out if self.queries is None else out.where(self.queries[..., None, None], 0)


def padding(mask: Tensor, batch: int) -> Seen | None:
    """For a boolean or additive mask that broadcasts to [B, H, Sq, Sk], if that is all it does."""
    if mask.dim() > 4 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        return None
    mask = mask[(None,) * (4 - mask.dim())]
    if mask.shape[0] not in (1, batch) or mask.requires_grad or mask.numel() == 0:
        return None
    for axis in (1, 2):
        if mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, 1)
    if mask.dtype == torch.bool and mask.shape[1] == mask.shape[2] == 1:
        return Seen(mask[:, 0, 0].expand(batch, -1))
    form = known(mask, _form)
    if form == _BY_KEY:
        return Seen(_shown(mask[:, 0, 0]).expand(batch, -1))
    return square(mask, batch) if form == _SQUARE else None


def square(mask: Tensor, batch: int) -> Seen:
    """For a [B, 1, S, S] mask that is known to be `seen[i] & seen[j]`."""
    seen = mask[:, 0].diagonal(dim1=1, dim2=2).expand(batch, -1)
    return Seen(seen, seen)


def with_square_bias(q: Tensor, k: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Half as wide again, to add a [B, 1, S, S] bias known to be `m[i] * m[j]`, with m >= 0."""
    m = bias[:, 0].diagonal(dim1=1, dim2=2).float().sqrt()[..., None, None]

    def widened(x: Tensor, *channels: Tensor) -> Tensor:
        extra = pad(torch.cat(channels, -1), (0, x.shape[-1] // 2 - len(channels))).to(x.dtype)
        return torch.cat([x, extra.expand(*x.shape[:-1], -1)], -1)

    rounded = (m / scale).to(q.dtype).float()  # a second channel makes up for the rounding
    return widened(q, rounded, m / scale - rounded), widened(k, m, m)


def known(mask: Tensor, question: Callable[..., Tensor], *arguments: int) -> int | None:
    """`question(mask, *arguments)` on the host. None if that would take a sync in every layer.

    An answer lasts as long as its mask, which a model's layers normally share. After a few that
    each served a single call, a mask of that kind is read only when it comes a second time.
    """
    if torch.compiler.is_compiling() or integration.is_capturing():
        return None
    kind = question, arguments, mask.shape, mask.dtype
    version = None if mask.is_inference() else mask._version
    view = kind, mask.stride(), mask.storage_offset(), version
    answers = _answers.setdefault(mask.untyped_storage(), {})
    if view in answers:
        _unshared.pop(kind, None)
    elif _unshared[kind] >= _MOST_UNSHARED:
        answers[view] = None
        return None
    else:
        _unshared[kind] += 1
    if answers.get(view) is None:
        answers[view] = int(question(mask, *arguments))
    return answers[view]


_BY_KEY, _SQUARE = 1, 2


def _form(mask: Tensor) -> Tensor:
    shown = _shown(mask)
    by_key = (shown == shown[:, :1, :1]).all()
    if mask.is_floating_point():  # a finite bias on all of a row's keys hides none
        return _BY_KEY * (by_key & (shown | (mask <= _HIDES)).all() & shown.any(-1).all())
    if mask.shape[2] != mask.shape[3]:
        return _BY_KEY * by_key
    seen = square(mask, len(mask)).keys[:, None, None]
    return torch.where(by_key, _BY_KEY, _SQUARE * (mask == seen & seen.mT).all())


def _shown(mask: Tensor) -> Tensor:
    return mask == 0 if mask.is_floating_point() else mask
