"""The structures in which the kernels take a call's sizes and tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from wavepair.core.call import TOKEN_LIMIT, Call, Feature, Operands

_LOCATORS = {Feature.VARLEN, Feature.PAGED, Feature.SEQUSED_K, Feature.KEY_MASK}


class Problem(NamedTuple):
    batch: Any
    heads: Any
    group: Any  # query heads for each KV head
    seqlen_q: Any  # varlen: the rows of q
    seqlen_k: Any  # varlen: the rows of k, or the keys that a row of the block table can name
    left: Any  # keys seen on that side of the diagonal; -1 is unbounded
    right: Any
    scale: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    seqused_k: Any


class Rows(NamedTuple):
    """A tensor whose rows are aligned, with its strides in elements."""

    base: Any
    batch: Any  # for a paged cache, from one page to the next
    token: Any
    head: Any


class Table(NamedTuple):
    """A small tensor of up to three axes, with any alignment."""

    base: Any
    batch: Any
    head: Any
    entry: Any


class Pages(NamedTuple):
    """A block table."""

    base: Any
    stride: Any
    pool: Any  # pages in the cache
    size: Any  # tokens in a page


def locators(call: Call) -> str:
    """Which of the tensors that locate keys a call has. They are part of a kernel's signature."""
    return " ".join(sorted(call.features & _LOCATORS))


def problem(call: Call, operands: Operands) -> Problem:
    table = operands.block_table
    keys = operands.k.shape[-3] if table is None else table.shape[1] * call.page_size
    left, right, most = call.window[0], 0 if call.causal else call.window[1], TOKEN_LIMIT - 1
    return Problem(
        call.batch, call.heads, call.group, operands.q.shape[-3], min(keys, most), min(left, most),
        min(right, most), float(call.scale), operands.cu_seqlens_q, operands.cu_seqlens_k,
        operands.seqused_k,
    )  # fmt: skip


def rows(x: Tensor) -> Rows:
    """Of an aligned [B, S, H, D] or [T, H, D] tensor."""
    s = x.stride()
    fields = (x, s[0], s[1], s[2]) if len(s) == 4 else (x, 0, s[0], s[1])
    return tuple.__new__(Rows, fields)  # `Rows(...)` takes twice the host time


def table(x: Tensor | None) -> Table | None:
    """Of a [B, H] tensor."""
    return None if x is None else Table(x, x.stride(0), x.stride(1), 0)


def lse(x: Tensor | None) -> Table | None:
    """Of a [B, H, S] or [H, T] tensor."""
    return None if x is None else Table(x, *(0, *x.stride())[-3:])


def sinks(operands: Operands) -> Table | None:
    x = operands.sinks
    return None if x is None else Table(x, 0, x.stride(0), 0)


def key_mask(operands: Operands) -> Table | None:
    x = operands.key_mask
    return None if x is None else Table(x.view(torch.uint8), x.stride(0), 0, x.stride(1))


def pages(operands: Operands) -> Pages | None:
    x = operands.block_table
    return None if x is None else Pages(x, x.stride(0), *operands.k.shape[:2])
