"""The `torch.library` operators through which a call travels, unless `shortcut` knows it.

Dispatch happens inside them, at run time, so a compiled graph routes and counts as eager code does.
"""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from wavepair import dispatcher, memory
from wavepair.call import Call, Operands, Result, empty_lse, empty_output, output_dtype
from wavepair.request import Request

_REQUEST_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, float dropout_p, float? softmax_scale, bool causal, "
    "SymInt[] window_size, float softcap, Tensor? alibi_slopes, bool deterministic, str layout, "
    "str precision, str rounding, bool return_lse, Tensor? q_descale, Tensor? k_descale, "
    "Tensor? v_descale, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, "
    "SymInt max_seqlen_k, Tensor? block_table"
)


def results(request: Request, call: Call) -> list[Tensor]:
    """What the `attention` operator returns."""
    out, lse = _serve(request, call, None)
    return [out.contiguous()] if lse is None else [out.contiguous(), lse]


def _attention(*arguments: Any) -> list[Tensor]:
    request = Request(*arguments)
    return results(request, request.describe())


def _attention_into(out: Tensor, *arguments: Any) -> Tensor:
    request = Request(*arguments)
    _check_writable(out, request)
    result, lse = _serve(request, request.describe(), out)
    if result.data_ptr() != out.data_ptr():
        out.copy_(result)
    return out.new_empty(0) if lse is None else lse


def _serve(request: Request, call: Call, out: Tensor | None) -> tuple[Tensor, Tensor | None]:
    operands = request.operands(call, out)
    empty = 0 in (operands.q.numel(), operands.k.numel(), call.batch, call.len_q, call.len_k)
    result, lse = _no_keys(call, operands) if empty else dispatcher.dispatch(call, operands)
    wanted = lse.contiguous() if call.return_lse and lse is not None else None
    return request.token_major(result), wanted


def _no_keys(call: Call, operands: Operands) -> Result:
    return Result(empty_output(call, operands).zero_(), empty_lse(operands.q).fill_(-math.inf))


def _check_writable(out: Tensor, request: Request) -> None:
    """Addresses exist only at run time, so this is not part of `validation`."""
    if not out.is_contiguous() and memory.may_overlap_itself(out):
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory")
    for name, x in (("q", request.q), ("k", request.k), ("v", request.v)):
        if memory.may_overlap(out, x):
            raise ValueError(f"out overlaps {name} in memory")


def _attention_shapes(*arguments: Any) -> list[Tensor]:
    request = Request(*arguments)
    q, v = request.q, request.v
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=output_dtype(q.dtype))
    return [out, _attention_into_shapes(out, *arguments)] if request.return_lse else [out]


def _attention_into_shapes(out: Tensor, *arguments: Any) -> Tensor:
    request = Request(*arguments)
    return empty_lse(request.token_major(request.q)) if request.return_lse else out.new_empty(0)


def _refuse_backward(gradient: Tensor) -> NoReturn:
    """An operator, since `torch.compile` traces the backward pass even if it will never run."""
    raise RuntimeError(
        "wavepair has no backward pass, but q, k or v requires grad; "
        "run under torch.no_grad(), or train with another backend"
    )


# The low-level registration has less host overhead than `torch.library.custom_op`.
_library = torch.library.Library("wavepair", "DEF")
_library.define(f"attention({_REQUEST_SCHEMA}) -> Tensor[]")
_library.define(f"attention_into(Tensor(a!) out, {_REQUEST_SCHEMA}) -> Tensor")
_library.define("refuse_backward(Tensor gradient) -> Tensor")
_library.impl("attention", _attention, "CompositeExplicitAutograd")
_library.impl("attention_into", _attention_into, "CompositeExplicitAutograd")
_library.impl("refuse_backward", _refuse_backward, "CompositeExplicitAutograd")
torch.library.register_fake("wavepair::attention", _attention_shapes, lib=_library)
torch.library.register_fake("wavepair::attention_into", _attention_into_shapes, lib=_library)
torch.library.register_fake("wavepair::refuse_backward", lambda x: x.new_empty(()), lib=_library)

attention = torch.ops.wavepair.attention.default  # -> [out] or [out, lse]
attention_into = torch.ops.wavepair.attention_into.default  # -> lse, empty unless asked for
refuse_backward = torch.ops.wavepair.refuse_backward.default
