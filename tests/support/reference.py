"""Attention in float64, and the error measure that every test uses."""

import math

import torch


def attention(
    q, k, v, scale=None, causal=False, window=(-1, -1), softcap=0.0, slopes=None, sinks=None,
    key_mask=None,
):  # fmt: skip
    """[B, S, H, D] in; the output and the LSE out."""
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    len_q, len_k = scores.shape[-2:]
    row = torch.arange(len_k - len_q, len_k, device=q.device)[:, None]
    key = torch.arange(len_k, device=q.device)
    if slopes is not None:
        scores -= slopes[..., None, None] * (key - row).abs()
    if causal:
        scores.masked_fill_(key > row, -math.inf)
    if window[0] >= 0:
        scores.masked_fill_(key < row - window[0], -math.inf)
    if window[1] >= 0:
        scores.masked_fill_(key > row + window[1], -math.inf)
    if key_mask is not None:
        scores.masked_fill_(~key_mask[:, None, None], -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).masked_fill(lse[..., None] == -math.inf, 0)
    return (weights[..., :len_k] @ v).transpose(1, 2), lse


def relative_error(result, exact):
    """Relative L2 error. An absolute tolerance would pass zeros on long inputs."""
    return ((result.double() - exact.double()).norm() / exact.double().norm()).item()


def normal_inputs(len_q, len_k, batch=1, heads=1, kv_heads=None, dim=128, seed=0, **to):
    """Seeded [B, S, H, D] tensors, in bf16 unless `to` says otherwise."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(batch, len_q, heads, dim)] + [(batch, len_k, kv_heads or heads, dim)] * 2
    to = {"dtype": torch.bfloat16, **to}
    return [torch.randn(shape, generator=generator).to(**to) for shape in shapes]
