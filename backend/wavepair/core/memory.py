"""Where a strided tensor lies in memory."""

from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor

ALIGNMENT = 16  # bytes, of a vector load and of a tensor descriptor


def keeps_alignment(strides: tuple[int, ...], itemsize: int) -> bool:
    return not any(stride * itemsize % ALIGNMENT for stride in strides[:-1])


def is_aligned(x: Tensor) -> bool:
    """Whether every row begins on a multiple of `ALIGNMENT`."""
    return x.data_ptr() % ALIGNMENT == 0 and keeps_alignment(x.stride(), x.itemsize)


def aligned(x: Tensor) -> Tensor:
    return x if is_aligned(x) else fresh_copy(x)


def fresh_copy(x: Tensor) -> Tensor:
    """Unlike `contiguous`, this also moves a dense tensor that begins at an odd address."""
    return x.clone(memory_format=torch.contiguous_format)


def span_bytes(x: Tensor) -> int:
    """From the first byte of a tensor that is not empty to just past its last."""
    if x.is_contiguous():
        return x.nbytes
    return _span(x.shape, x.stride()) * x.itemsize


@lru_cache(maxsize=1024)
def _span(shape: torch.Size, strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def may_overlap_itself(x: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def first_overlap(a: Tensor, others: Iterable[Tensor | None]) -> int | None:
    """The index of the first that may share a byte with `a`."""
    start, span = a.data_ptr(), span_bytes(a)
    for index, b in enumerate(others):
        if b is not None:
            gap = b.data_ptr() - start
            if (gap < span if gap > 0 else -gap < span_bytes(b)) and _may_collide(a, b, gap):
                return index
    return None


def _may_collide(a: Tensor, b: Tensor, gap: int) -> bool:
    """For tensors whose spans meet. Slices of one fused buffer are told apart."""
    if 0 in (a.numel(), b.numel()):
        return False
    periods = {stride * x.element_size() for x in (a, b) for stride in x.stride() if stride}
    return not any(
        _span_within(a, period) <= gap % period <= period - _span_within(b, period)
        for period in periods
    )


def _span_within(x: Tensor, period: int) -> int:
    """The tensor's span in bytes when addresses are taken modulo `period`."""
    item = x.element_size()
    steps = zip(x.shape, x.stride(), strict=True)
    return item + sum((size - 1) * (stride * item % period) for size, stride in steps)
