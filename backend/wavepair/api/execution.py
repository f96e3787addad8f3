"""Runs a valid request, and leaves the results in the form and place that the caller expects."""

import math

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from wavepair.api.request import TENSOR_NAMES, Request
from wavepair.core import memory
from wavepair.core.call import Call, Operands, Result, empty_lse, empty_output
from wavepair.dispatch import dispatcher


def run(request: Request, call: Call, out: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The output, which is `out` or else contiguous, and the LSE if the call asks for it."""
    if out is not None:
        _check_writable(out, request)
        increment_version(out)  # autograd cannot see a kernel's writes
    operands = request.operands(call, out)
    table_width = 1 if operands.block_table is None else operands.block_table.shape[1]
    lengths = call.batch, call.seqlen_q, call.seqlen_k
    sizes = operands.q.numel(), operands.k.numel(), *lengths, table_width
    result, lse = _no_keys(call, operands) if 0 in sizes else dispatcher.dispatch(call, operands)
    if out is None:
        out = request.token_major(result).contiguous()
    elif result is not out and result.data_ptr() != out.data_ptr():
        out.copy_(request.token_major(result))
    return out, lse.contiguous() if call.return_lse and lse is not None else None


def _no_keys(call: Call, operands: Operands) -> Result:
    return Result(empty_output(call, operands).zero_(), empty_lse(operands.q).fill_(-math.inf))


def _check_writable(out: Tensor, request: Request) -> None:
    """Addresses exist only at run time, so this is not part of `validation`."""
    if not out.is_contiguous() and memory.may_overlap_itself(out):
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made under torch.inference_mode(), and can be written only there")
    if (index := memory.first_overlap(out, request.tensors())) is not None:
        raise ValueError(f"out overlaps {TENSOR_NAMES[index]} in memory")
