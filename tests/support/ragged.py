"""Packed and paged batches, and their reference."""

import torch

from tests.support.reference import attention


def starts(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def paged(k, v, lengths, page_size, seed=0):
    """Packed k and v scattered over a pool whose other slots hold NaN, and the block table."""
    width = max(1, -(-max(lengths) // page_size))
    pages = len(lengths) * width
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(seed))
    table = order.view(len(lengths), width)
    slots = [
        table[sequence, torch.arange(length) // page_size] * page_size
        + torch.arange(length) % page_size
        for sequence, length in enumerate(lengths)
    ]
    pools = []
    for x in (k, v):
        pool = x.new_full((pages * page_size, *x.shape[1:]), torch.nan)
        pool[torch.cat(slots)] = x
        pools.append(pool.unflatten(0, (pages, page_size)))
    return *pools, table.int()


def packed_attention(q, k, v, q_lengths, k_lengths, **options):
    """The float64 output [T, H, D] and LSE [H, T] of packed sequences."""
    sequences = zip(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths), strict=True)
    results = [attention(*(x[None] for x in sequence), **options) for sequence in sequences]
    return torch.cat([out[0] for out, _ in results]), torch.cat([lse[0] for _, lse in results], 1)
