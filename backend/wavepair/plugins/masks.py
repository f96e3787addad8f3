"""Finds the padding in the masks that models make for PyTorch's SDPA."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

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


def padding(
    mask: Tensor, batch: int, source: Tensor | None = None, group: Any = None
) -> Seen | None:
    """For a boolean or additive mask that broadcasts to [B, H, Sq, Sk], if that is all it does.

    `source` is as for `known`. The ranks of a process `group`, which each have a part of the mask,
    all get the same answer.
    """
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
    question = (_form,) if group is None else (_form_on_all_ranks, group)
    form = known(mask, *question, source=source)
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


def known(
    mask: Tensor, question: Callable[..., Tensor], *arguments: Any, source: Tensor | None = None
) -> int | None:
    """`question(mask, *arguments)` on the host. None if that would take a sync in every layer.

    An answer lasts as long as its mask, which a model's layers normally share, or as long as the
    `source` from which each layer makes it. After a few that each served a single call, a mask of
    that kind is read only when it comes a second time.
    """
    if torch.compiler.is_compiling() or integration.is_capturing():
        return None
    source = mask if source is None else source
    kind = question, arguments, mask.shape, mask.dtype
    view = kind, source.shape, source.stride(), source.storage_offset()
    version = None if source.is_inference() else source._version
    answers = _answers.setdefault(source.untyped_storage(), {})
    if view in answers and answers[view][0] == version:
        _unshared.pop(kind, None)
    else:
        answers[view] = version, None
        if _unshared[kind] >= _MOST_UNSHARED:
            return None
        _unshared[kind] += 1
    if answers[view][1] is None:
        answers[view] = version, int(question(mask, *arguments))
    return answers[view][1]


_BY_KEY, _SQUARE = 1, 2


def _form(mask: Tensor) -> Tensor:
    by_key = _by_key(mask)
    if mask.is_floating_point() or mask.shape[2] != mask.shape[3]:
        return _BY_KEY * (~by_key[0] & by_key[1:].all())
    seen = square(mask, len(mask)).keys[:, None, None]
    return torch.where(by_key[0], _SQUARE * (mask == seen & seen.mT).all(), _BY_KEY)


def _form_on_all_ranks(mask: Tensor, group: Any) -> Tensor:
    """One rank's part is often all padding. If it alone went to PyTorch, the others would hang."""
    by_key = _by_key(mask).int()
    torch.distributed.all_reduce(by_key, torch.distributed.ReduceOp.MAX, group)
    return _BY_KEY * ((by_key[0] == 0) & by_key[1:].all())


def _by_key(mask: Tensor) -> Tensor:
    """[whether it does more than hide keys, whether each sequence's are truly hidden]."""
    shown = _shown(mask)
    does_more = (shown != shown[:, :1, :1]).any()
    hides = shown.new_ones(len(mask))
    if mask.is_floating_point():  # a finite bias on all of a row's keys hides none
        does_more, hides = does_more | ~(shown | (mask <= _HIDES)).all(), shown[:, 0, 0].any(-1)
    return torch.cat([does_more[None], hides])


def _shown(mask: Tensor) -> Tensor:
    return mask == 0 if mask.is_floating_point() else mask
