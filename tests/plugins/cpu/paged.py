"""Stands in for the Triton kernel with which both servers decode and verify drafts."""

import os

import torch

from tests.support import reference


def fp8_dtype():
    """Of the simulated chip."""
    is_mi300 = os.environ.get("WAVEPAIR_SIMULATE") == "gfx942"
    return torch.float8_e4m3fnuz if is_mi300 else torch.float8_e4m3fn


def paged_attention(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **options):
    sinks = options.get("sinks")
    for request, rows in rows_of(range(len(seqused_k)), cu_seqlens_q):
        position = torch.arange(seqused_k[request])
        where = block_table[request, position // k.shape[1]], position % k.shape[1]
        tensors = q[None, rows], k[where][None], v[where][None]
        mask = options["causal"], options["window_size"], options.get("softcap") or 0.0
        out[rows] = reference.attention(*tensors, softmax_scale, *mask, sinks=sinks)[0][0]


def rows_of(requests, starts):
    """Each request's index into the runner's state, and its rows in the batch."""
    return [(int(state), slice(*starts[i : i + 2].tolist())) for i, state in enumerate(requests)]
