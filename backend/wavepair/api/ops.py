"""The `torch.library` operators through which a call travels, unless it takes the `eager_cache`.

Dispatch happens inside them, at run time, so a compiled graph routes and counts as eager code does.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from wavepair.api import execution
from wavepair.api.request import Request
from wavepair.core.call import empty_lse, output_dtype

_REQUEST_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, float dropout_p, float? softmax_scale, bool causal, "
    "SymInt[] window_size, float softcap, Tensor? alibi_slopes, bool deterministic, str layout, "
    "str precision, str rounding, bool return_lse, Tensor? q_descale, Tensor? k_descale, "
    "Tensor? v_descale, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, "
    "SymInt max_seqlen_k, Tensor? block_table"
)


def _attention(*arguments: Any) -> list[Tensor]:
    request = Request(*arguments)
    out, lse = execution.run(request, request.describe(), None)
    return [out] if lse is None else [out, lse]


def _attention_into(out: Tensor, *arguments: Any) -> Tensor:
    request = Request(*arguments)
    _, lse = execution.run(request, request.describe(), out)
    return out.new_empty(0) if lse is None else lse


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
        "wavepair has no backward pass, but q, k, v or another input requires grad; "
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
