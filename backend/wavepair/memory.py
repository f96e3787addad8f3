"""Where a strided tensor lies in memory."""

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
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size()


def may_overlap_itself(x: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """False only if no byte is shared. Slices of one fused buffer are told apart."""
    gap = b.data_ptr() - a.data_ptr()
    if abs(gap) >= span_bytes(a if gap > 0 else b) or 0 in (a.numel(), b.numel()):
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
