"""The `torch.library` operators, through which tracers, modes and autograd see a call.

Dispatch happens inside them, at run time, so a compiled graph routes and counts as eager code does.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from wavepair.api import execution, plan_cache
from wavepair.api.options import KINDS, Options
from wavepair.api.request import Request
from wavepair.core.call import INPUTS, empty_lse, output_dtype

# Saved graphs pass these by position, so their order is fixed. Any other argument follows them,
# with a default.
_POSITIONAL = (
    *("q", "k", "v", "dropout_p", "softmax_scale", "causal", "window_size", "softcap"),
    *("alibi_slopes", "deterministic", "layout", "precision", "rounding", "return_lse"),
    *("q_descale", "k_descale", "v_descale", "cu_seqlens_q", "cu_seqlens_k"),
    *("max_seqlen_q", "max_seqlen_k", "block_table"),
)
_NAMES = (*_POSITIONAL, *(name for name in (*INPUTS, *KINDS) if name not in _POSITIONAL))


def arguments(request: Request) -> list[Any]:
    """Those of `attention`, for a request whose options are plain."""
    named = request.named()
    for name in ("max_seqlen_q", "max_seqlen_k"):
        if named[name] is None:  # a batched call
            named[name] = 0
    return [named[name] for name in _NAMES]


def _declaration(name: str) -> str:
    kind = KINDS[name].schema if name in KINDS else "Tensor?" if name in INPUTS else "Tensor"
    default = "" if name in _POSITIONAL else f"={Options._field_defaults.get(name)!r}"
    return f"{kind} {name}{default}"


def _request(values: tuple[Any, ...], out: Tensor | None = None) -> Request:
    """PyTorch leaves out the last arguments where they have their defaults."""
    return Request(out=out, **dict(zip(_NAMES, values, strict=False)))


def _run(request: Request) -> list[Any]:
    result = execution.run(request, plan_cache.route(request))
    return list(result) if isinstance(result, tuple) else [result]


def _attention(*values: Any) -> list[Tensor]:
    return _run(_request(values))


def _attention_into(out: Tensor, *values: Any) -> Tensor:
    _, *lse = _run(_request(values, out))
    return lse[0] if lse else out.new_empty(0)


def _attention_shapes(*values: Any) -> list[Tensor]:
    request = _request(values)
    q, v = request.tensors.q, request.tensors.v
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=output_dtype(q.dtype))
    return [out, _attention_into_shapes(out, *values)] if request.options.return_lse else [out]


def _attention_into_shapes(out: Tensor, *values: Any) -> Tensor:
    request = _request(values)
    q, options = request.tensors.q, request.options
    if not options.return_lse:
        return out.new_empty(0)
    return empty_lse(q.transpose(1, 2) if options.layout == "bhsd" else q)


def _refuse_backward(gradient: Tensor) -> NoReturn:
    """An operator, since `torch.compile` traces the backward pass even if it will never run."""
    raise RuntimeError(
        "wavepair has no backward pass, but q, k, v or another input requires grad; "
        "run under torch.no_grad(), or train with another backend"
    )


_SCHEMA = ", ".join(map(_declaration, _NAMES))
# The low-level registration has less host overhead than `torch.library.custom_op`.
_library = torch.library.Library("wavepair", "DEF")
_library.define(f"attention({_SCHEMA}) -> Tensor[]")
_library.define(f"attention_into(Tensor(a!) out, {_SCHEMA}) -> Tensor")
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
