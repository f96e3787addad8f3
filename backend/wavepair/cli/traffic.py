"""A recording's shapes as calls that can be run again."""

import math
from collections import defaultdict
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor

from wavepair.core.call import FP8_DTYPES, Call, Feature, Operands
from wavepair.core.devices import Chip
from wavepair.core.precision import NATIVE
from wavepair.core.recording import DTYPES, Kind, Place, Shape, Traffic

MOST_SHAPES = 24


def merged(traffic: Traffic) -> Traffic:
    """At most `MOST_SHAPES` if the kinds allow, the heaviest first, with all of the work.

    The heaviest shape of each range of sizes stands for the others, whose counts are scaled.
    """

    def weight(shape: Shape) -> float:
        return shape.work * shape.kind.heads * sum(traffic[shape].values())

    for halvings in count():
        groups = defaultdict(list)
        for shape in sorted(traffic, key=weight, reverse=True):
            groups[shape.bucket(8 / 2**halvings)].append(shape)
        if len(groups) <= max(MOST_SHAPES, len({shape.kind for shape in traffic})):
            break
    result: Traffic = {}
    for shapes in groups.values():
        counts: dict[Place, float] = result.setdefault(shapes[0], {})
        for shape in shapes:
            for place, calls in traffic[shape].items():
                counts[place] = counts.get(place, 0) + calls * shape.work / shapes[0].work
    return result


def call_of(shape: Shape, chip: Chip) -> Call:
    """Dense, and in 16 bits."""
    kind = shape.kind
    extras = {Feature.SINKS: kind.sinks, Feature.KEY_MASK: kind.key_mask}
    return Call(
        chip=chip,
        dtype=DTYPES[kind.dtype],
        kv_dtype=DTYPES[kind.kv_dtype],
        layout="bshd",
        batch=len(shape.seqlens_q),
        seqlen_q=max(shape.seqlens_q),
        seqlen_k=max(shape.seqlens_k),
        heads=kind.heads,
        kv_heads=kind.kv_heads,
        head_dim=kind.head_dim,
        head_dim_v=kind.head_dim_v,
        varlen=kind.varlen,
        page_size=kind.page_size,
        scale=kind.scale,
        causal=kind.causal,
        window=(kind.window_left, kind.window_right),
        softcap=kind.softcap,
        dropout_p=0.0,
        deterministic=False,
        precision=NATIVE,
        rounding="rtne",
        return_lse=kind.return_lse,
        packed_queries=sum(shape.seqlens_q) if kind.varlen else 0,
        extras=frozenset(feature for feature, given in extras.items() if given),
    ).with_precision("native")


def may_be_sparse(kind: Kind) -> bool:
    masked = kind.causal or kind.key_mask or (kind.window_left, kind.window_right) != (-1, -1)
    return not (masked or kind.softcap or kind.sinks or kind.page_size)


def name_of(shape: Shape) -> str:
    """Much as a shape is written on the command line, with the longest lengths."""
    kind, queries, keys = shape.kind, max(shape.seqlens_q), max(shape.seqlens_k)
    options = {
        f"len_k={keys}": keys != queries,
        f"kv_heads={kind.kv_heads}": kind.kv_heads != kind.heads,
        f"head_dim={kind.head_dim}": kind.head_dim != 128,
        "causal": kind.causal,
        f"window={kind.window_left}": kind.window_left >= 0,
        "varlen": kind.varlen and not kind.page_size,
        f"page_size={kind.page_size}": kind.page_size,
        "fp8_cache": DTYPES[kind.kv_dtype] in FP8_DTYPES,
        "key_mask": kind.key_mask,
    }
    sizes = f"{len(shape.seqlens_q)}x{kind.heads}x{queries}"
    return ",".join([sizes, *(option for option, given in options.items() if given)])


def operands(shape: Shape, device: torch.device, real: dict[str, Tensor] | None = None) -> Operands:
    """With the shape's own lengths, and its pages shuffled.

    The values are normal, or the `real` sample's, repeated: they set a GPU's power and, in a sparse
    call, how uneven the lists are.
    """
    kind, batch = shape.kind, len(shape.seqlens_q)
    generator = torch.Generator(device).manual_seed(0)
    extras: dict[str, Any] = {}
    queries: tuple[int, ...] = (batch, shape.seqlens_q[0])
    keys: tuple[int, ...] = (batch, shape.seqlens_k[0])
    if kind.varlen:
        queries, keys = (sum(shape.seqlens_q),), (sum(shape.seqlens_k),)
        for name, lengths in (("cu_seqlens_q", shape.seqlens_q), ("cu_seqlens_k", shape.seqlens_k)):
            extras[name] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    if kind.page_size:
        pages = [-(-n // kind.page_size) for n in shape.seqlens_k]
        keys = sum(pages), kind.page_size
        places = torch.randperm(sum(pages), generator=generator, device=device).int()
        extras["block_table"] = torch.nn.utils.rnn.pad_sequence(list(places.split(pages)), True)
    if kind.sinks:
        extras["sinks"] = torch.zeros(kind.heads, device=device)
    if kind.key_mask:
        extras["key_mask"] = torch.ones(keys, dtype=torch.bool, device=device)

    def tensor(name: str, tokens: tuple[int, ...], heads: int, dim: int, dtype: str) -> Tensor:
        if real and (given := real[name][0]).shape[-1] == dim:
            rows = torch.arange(math.prod(tokens), device=device) % len(given)
            own = torch.arange(heads, device=device) * given.shape[1] // heads
            x = given.to(device)[:, own][rows].view(*tokens, heads, dim)
        else:
            size = *tokens, heads, dim
            x = torch.randn(size, dtype=torch.bfloat16, generator=generator, device=device)
        if DTYPES[dtype] in FP8_DTYPES:
            extras[f"{name}_descale"] = torch.ones(batch, heads, device=device)
            x = x.clamp(-240, 240)  # e4m3fnuz's largest
        return x.to(DTYPES[dtype])

    q = tensor("q", queries, kind.heads, kind.head_dim, kind.dtype)
    k = tensor("k", keys, kind.kv_heads, kind.head_dim, kind.kv_dtype)
    v = tensor("v", keys, kind.kv_heads, kind.head_dim_v, kind.kv_dtype)
    return Operands(q, k, v, **extras)
