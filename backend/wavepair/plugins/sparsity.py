"""Sparse joint attention: the text tokens stay exact, and only video attends sparsely to video.

A prompt is a few blocks among hundreds, so a budget spent by expected error could pass over it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import wavepair
from wavepair.api import guard, offer
from wavepair.core import stats
from wavepair.core.plan import Refusal
from wavepair.plugins import masks

RING_REFUSAL = (
    "a density below 1 does not work under ring attention, which would spend as much on every "
    "rank's keys wherever the attention falls; use Ulysses"
)
USUAL_TEXT_TOKENS = 512  # for a model that does not say: T5's longest prompt in FLUX and Wan


class Text(NamedTuple):
    """How many tokens at each end of a sequence may be text."""

    leading: int = 0
    trailing: int = 0
    shard: int = 0  # if ranks' shards lie end to end, each with text at its ends: their length


def is_joint(cross_layers: int, other_layers: int) -> bool:
    """Where the prompt comes by cross-attention, most blocks have that beside their own."""
    return 2 * cross_layers < other_layers


def density_under(key_mask: Tensor, given: Tensor | None, text: Text, density: float) -> float:
    """For a masked call, whose layer made `key_mask` from the mask that it was `given`."""
    if given is not None:
        is_of_text = given.numel() <= len(given) * max(text.leading, text.trailing)
        if is_of_text or masks.known(key_mask, _shows_video, text, source=given):
            return density
    if not torch.compiler.is_compiling():
        stats.warn_once("a masked call stays dense unless it is known to hide only text tokens")
    return 1.0


def _shows_video(key_mask: Tensor, text: Text) -> Tensor:
    shard = text.shard or key_mask.shape[1]
    place = torch.arange(key_mask.shape[1], device=key_mask.device) % shard
    return (key_mask | (place < text.leading) | (place >= shard - text.trailing)).all()


def attend(
    baseline: offer.Baseline,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    text: Sequence[int],
) -> Tensor | None:
    """None if the call had better be dense. A `key_mask` may hide only text."""
    leading, trailing, shard = text
    if any(
        x.shape[1] % (shard or 1) or (shard or x.shape[1]) <= leading + trailing for x in (q, k)
    ):
        stats.warn_once("a call stays dense if every one of its tokens may be text")
        return None

    def by_shard(x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, shard or x.shape[1]))

    def video(x: Tensor) -> Tensor:
        return by_shard(x)[:, :, leading : -trailing or None]

    def ends(x: Tensor) -> tuple[Tensor, Tensor]:
        return by_shard(x)[:, :, :leading], by_shard(x)[:, :, (shard or x.shape[1]) - trailing :]

    def words(x: Tensor) -> Tensor:
        return torch.cat(ends(x), 2).flatten(1, 2)

    key_mask = options.get("key_mask")
    dense: dict[str, Any] = options | {"density": 1.0, "out": None}
    sparse = options | {"key_mask": None, "out": None, "return_lse": True}
    video_q, video_k, video_v = (video(x).flatten(1, 2) for x in (q, k, v))
    if (route := wavepair.explain(video_q, video_k, video_v, **sparse)).density == 1:
        stats.warn_once(route.notice or str(route))
        return None
    result = offer.attend(baseline, video_q, video_k, video_v, **sparse)
    if isinstance(result, Refusal):
        return None
    if guard.has_demoted(options.get("precision")):
        dense["precision"] = "native"
    of_video, video_lse = result
    to_text: dict[str, Any] = dense | {
        "key_mask": None if key_mask is None else words(key_mask),
        "return_lse": True,
    }
    of_text, text_lse = wavepair.flash_attn_func(video_q, words(k), words(v), **to_text)
    share = (text_lse - video_lse).sigmoid().mT[..., None].to(of_text.dtype)

    out = options.get("out")
    out = of_video.new_empty((*q.shape[:-1], v.shape[-1])) if out is None else out
    shards = video(out).shape[1:3]
    torch.lerp(*(x.unflatten(1, shards) for x in (of_video, of_text, share)), out=video(out))
    rows = wavepair.flash_attn_func(words(q), k, v, **dense).unflatten(1, (shards[0], -1))
    for into, part in zip(ends(out), rows.split([leading, trailing], 2), strict=True):
        into.copy_(part)
    return out
