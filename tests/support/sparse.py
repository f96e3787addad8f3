"""Inputs on which sparse attention must do well. Each is q, k, v as [1, S, H, D]."""

import torch


def _normal(generator, *shape, dim=128):
    return torch.randn(1, *shape, dim, generator=generator)


def needles(seqlen_q, seqlen_k, heads=1, count=36, dtype=torch.bfloat16, dim=128, seed=0):
    """Each query matches one of `count` scattered keys, which look like any other."""
    generator = torch.Generator().manual_seed(seed)
    q, k, v = (_normal(generator, n, heads, dim=dim) for n in (seqlen_q, seqlen_k, seqlen_k))
    places = torch.randperm(seqlen_k, generator=generator)[:count]
    q = q / 2 + 2 * k[:, places[torch.randint(count, (seqlen_q,), generator=generator)]]
    return q.to(dtype), k.to(dtype), v.to(dtype)


def by_position(grid, heads=1, dtype=torch.bfloat16):
    """Each token of a video attends to its neighbours, through rotary embeddings alone."""
    generator = torch.Generator().manual_seed(0)
    places = torch.cartesian_prod(*map(torch.arange, grid)).float()
    angles = (places[..., None] * 100 ** -torch.linspace(0, 1, 21)).flatten(1)
    rotated = torch.cat([angles.cos(), angles.sin(), 0 * angles[:, :2]], 1)[None, :, None]
    q, k, v = (_normal(generator, len(places), heads) for _ in range(3))
    return (3 * rotated + q / 8).to(dtype), (3 * rotated + k / 8).to(dtype), v.to(dtype)


def clustered(seqlen_q, seqlen_k, heads=1, kv_heads=1, dtype=torch.bfloat16):
    """Tokens lie near a few dozen topics, and each head is less selective than the one before."""
    generator = torch.Generator().manual_seed(0)
    topics = _normal(generator, 40, 1)
    q, k, v = (
        topics[:, torch.randint(40, (tokens,), generator=generator)]
        + _normal(generator, tokens, count) / 2
        for tokens, count in ((seqlen_q, heads), (seqlen_k, kv_heads), (seqlen_k, kv_heads))
    )
    q *= torch.linspace(1, 0.1, heads)[:, None]
    return q.to(dtype), k.to(dtype), v.to(dtype)
