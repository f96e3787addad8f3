"""flash-attn's `flash_attn_with_kvcache`, as an update of the cache and then one paged call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from wavepair.api import validation
from wavepair.api.interface import flash_attn_varlen_func
from wavepair.api.options import KINDS, flag
from wavepair.api.request import Request


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    precision: str = "native",
    sinks: Tensor | None = None,
) -> Any:
    """Writes k and v, if given, after each sequence's `cache_seqlens` tokens, then attends.

    q is [B, Sq, H, D]. The caches are [rows, tokens, Hkv, D], or with `block_table` [pages,
    page_size, Hkv, D]. `num_splits` is a hint that the planner has no use for.
    """
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        validation.check_tensor(name, x, q)
        validation.check_rank(name, x, 4, "batch, tokens, heads, head dim")
    batch, seqlen_q = q.shape[:2]
    table = _page_table(q, k_cache, cache_batch_idx, cache_leftpad, block_table)
    room = table.shape[1] * k_cache.shape[1]
    added = _new_tokens(q, k_cache, v_cache, k, v)
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = KINDS["max_seqlen_k"].plain("cache_seqlens", cache_seqlens)
    if added and cache_seqlens is None:
        raise ValueError("k and v go after cache_seqlens, so it is required")
    cached = _cached_tokens(q, room if cache_seqlens is None else cache_seqlens, room - added)
    _check_rotary(q, rotary_cos, rotary_sin, k is not None)

    lengths, pools, pages = cached + added, [k_cache, v_cache], table
    if cache_leftpad is not None:  # pages of one token can start anywhere
        slots = cache_leftpad[:, None] + torch.arange(room, device=q.device)
        pages = table * room + slots.clamp(max=room - 1)
        lengths = (lengths - cache_leftpad).clamp(min=0)
    arguments: dict[str, Any] = {
        "cu_seqlens_q": torch.arange(batch + 1, dtype=torch.int32, device=q.device) * seqlen_q,
        "cu_seqlens_k": pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)),
        "max_seqlen_q": seqlen_q,
        "max_seqlen_k": cache_seqlens + added if isinstance(cache_seqlens, int) else room,
        "block_table": pages,
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": window_size,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "precision": precision,
        "sinks": sinks,
        "return_lse": flag("return_softmax_lse", return_softmax_lse),
    }
    # Before the cache is changed.
    options = validation.check_now(Request(q.flatten(0, 1), *pools, **arguments)).options

    if k is not None and v is not None:
        places = cached[:, None] + torch.arange(added, device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            # Where no mask tells the queries apart, flash-attn puts them all at the first's place.
            ordered = options.causal or tuple(options.window_size) != (-1, -1)
            own = cached[:, None] + torch.arange(seqlen_q, device=q.device) * ordered
            _check_range(
                "each position in rotary_cos", torch.cat([own, places], 1), len(rotary_cos) - 1
            )
            interleaved = flag("rotary_interleaved", rotary_interleaved)
            q = _rotated(q, rotary_cos[own], rotary_sin[own], interleaved)
            k = _rotated(k, rotary_cos[places], rotary_sin[places], interleaved)
        size = k_cache.shape[1]
        page = table.gather(1, places // size)
        _check_range("each page of block_table that k and v go to", page, len(k_cache) - 1)
        # Indexing would take -1 for the last page, which is another sequence's. Let a GPU fail.
        index = page.where(page >= 0, len(k_cache)), places % size
        k_cache[index], v_cache[index] = k, v
    if cache_leftpad is not None:
        pools = [x.flatten(0, 1)[:, None] for x in pools]
    result = flash_attn_varlen_func(q.flatten(0, 1), pools[0], pools[1], **arguments)
    if not options.return_lse:
        return result.unflatten(0, (batch, seqlen_q))
    out, lse = result
    lse = lse.unflatten(1, (batch, seqlen_q)).transpose(0, 1).contiguous()
    return out.unflatten(0, (batch, seqlen_q)), lse


def _page_table(
    q: Tensor, cache: Tensor, rows: Tensor | None, leftpad: Tensor | None, table: Tensor | None
) -> Tensor:
    """A cache without pages has one for each sequence: its row."""
    for name, x in (("cache_batch_idx", rows), ("cache_leftpad", leftpad)):
        if x is not None:
            if table is not None:
                raise ValueError(f"{name} is for a cache without pages, not with block_table")
            _check_per_sequence(name, x, q, len(cache) - 1 if x is rows else cache.shape[1])
    if table is not None:
        validation.check_tensor("block_table", table, q, torch.int32)
        validation.check_rank("block_table", table, 2, "batch, pages per sequence")
        return table
    if rows is None and len(cache) < len(q):
        raise ValueError(f"k_cache has batch size {len(cache)}, but q has {len(q)}")
    own = torch.arange(len(q), dtype=torch.int32, device=q.device) if rows is None else rows
    return own[:, None]


def _new_tokens(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any) -> int:
    if k is None and v is None:
        return 0
    for name, x, cache in (("k", k, k_cache), ("v", v, v_cache)):
        validation.check_tensor(name, x, q, cache.dtype)
        validation.check_rank(name, x, 4, "batch, new tokens, heads, head dim")
        validation.check_shape(name, x, (len(q), k.shape[1], *cache.shape[2:]))
    return k.shape[1]


def _cached_tokens(q: Tensor, given: int | Tensor, most: int) -> Tensor:
    if isinstance(given, int):
        if not 0 <= given <= most:
            raise ValueError(f"cache_seqlens must be from 0 to {most} to fit, not {given}")
        return torch.full((len(q),), given, device=q.device)
    _check_per_sequence("cache_seqlens", given, q, most)
    return given.long()


def _check_per_sequence(name: str, x: Tensor, q: Tensor, most: int) -> None:
    validation.check_tensor(name, x, q, torch.int32)
    validation.check_shape(name, x, (len(q),))
    _check_range(name, x, most)


def _check_range(name: str, x: Tensor, most: int) -> None:
    """Only on a CPU, since reading a GPU's would wait for it."""
    if x.is_cpu and not torch.compiler.is_compiling() and ((x < 0) | (x > most)).any():
        raise ValueError(f"{name} must be from 0 to {most} to fit, not {x.tolist()}")


def _check_rotary(q: Tensor, cos: Any, sin: Any, appends: bool) -> None:
    if cos is None and sin is None:
        return
    if not appends:
        raise ValueError("rotary_cos and rotary_sin are for a call that appends k and v")
    for name, x in (("rotary_cos", cos), ("rotary_sin", sin)):
        validation.check_tensor(name, x, q)
        validation.check_rank(name, x, 2, "positions, rotary dim / 2")
    validation.check_shape("rotary_sin", sin, tuple(cos.shape))
    if 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(f"rotary_cos turns {2 * cos.shape[1]} channels, but q has {q.shape[-1]}")


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """In fp32 or better. cos and sin are [B, S, pairs], and later channels are left as they are."""
    pairs, wide = cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    a, b = x[..., : 2 * pairs].to(wide).unflatten(-1, shape).unbind(axis)
    cos, sin = cos[:, :, None].to(wide), sin[:, :, None].to(wide)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], -1)
