"""Runs a valid request, and leaves the results in the form and place that the caller expects."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from wavepair.api import recorder
from wavepair.api.request import Request
from wavepair.core import memory
from wavepair.core.call import Call, Operands, Result, empty_lse, empty_output
from wavepair.core.plan import FunctionPlan, Refusal
from wavepair.dispatch import dispatcher
from wavepair.dispatch.choice import Route


def run(request: Request, route: Route) -> Tensor | tuple[Tensor, Tensor] | Refusal:
    """The output, which is `out` or else contiguous, and the LSE too if the call asks for it."""
    call, out = route.asked, request.tensors.out
    if out is not None:
        _check_writable(out, request.tensors)
        increment_version(out)  # autograd cannot see a kernel's writes
    recorder.observe(request, route)
    outcome = dispatcher.dispatch(route, request.operands(call, out))
    if isinstance(outcome, Refusal):
        return outcome
    result, lse = outcome
    if call.layout == "bhsd":
        result = result.transpose(1, 2)
    if out is None:
        out = result.contiguous()
    elif result is not out and result.data_ptr() != out.data_ptr():
        out.copy_(result)
    return (out, lse.contiguous()) if call.return_lse and lse is not None else out


def empty_route(request: Request, call: Call) -> Route | None:
    """For a call with no queries or no keys, which no path ever runs."""
    q, k, table = request.tensors.q, request.tensors.k, request.tensors.block_table
    table_width = 1 if table is None else table.shape[1]
    if all((q.numel(), k.numel(), call.batch, call.seqlen_q, call.seqlen_k, table_width)):
        return None
    return Route(call, None, call, plan=FunctionPlan("empty", partial(_no_keys, call)), ready=True)


def _no_keys(call: Call, operands: Operands) -> Result:
    lse = empty_lse(operands.q).fill_(-math.inf)
    if operands.sinks is not None:
        lse.copy_(operands.sinks[:, None])
    return Result(empty_output(call, operands).zero_(), lse)


def _check_writable(out: Tensor, tensors: Operands) -> None:
    """Addresses exist only at run time, so this is not part of `validation`."""
    if not out.is_contiguous() and memory.may_overlap_itself(out):
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made under torch.inference_mode(), and can be written only there")
    if (index := memory.first_overlap(out, (*tensors[:3], None, *tensors[4:]))) is not None:
        raise ValueError(f"out overlaps {Operands._fields[index]} in memory")
