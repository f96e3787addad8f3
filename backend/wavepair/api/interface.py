"""The public functions. They follow flash-attn's conventions; docs/api.md describes them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from wavepair.api import execution, gradients, ops, plan_cache, validation
from wavepair.api.options import flag
from wavepair.api.request import Request
from wavepair.dispatch import dispatcher

_EAGER_TYPES = frozenset({Tensor, Parameter, type(None)})  # any other subclass gets the operator


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    layout: str = "bshd",
    precision: str = "native",
    rounding: str = "rtne",
    return_lse: bool = False,
    out: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    density: float = 1.0,
) -> Any:
    """Attention over a batch: q is [B, Sq, H, D], k and v are [B, Sk, Hkv, D].

    With `layout="bhsd"` the two middle axes are swapped, in the output too. Causal masks align
    bottom-right. Returns the output, or with `return_lse` the output and the fp32 natural-log
    LSE, [B, H, Sq]. A row with no keys gives 0 and -inf. A `density` below 1 computes only that
    share of the scores exactly, and estimates the rest.
    """
    request = Request(
        q, k, v, dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal,
        window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes,
        deterministic=deterministic, layout=layout, precision=precision, rounding=rounding,
        return_lse=return_lse, out=out, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, sinks=sinks, key_mask=key_mask, density=density,
    )  # fmt: skip
    return _attend(request, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    layout: str = "bshd",
    precision: str = "native",
    rounding: str = "rtne",
    return_lse: bool = False,
    out: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sinks: Tensor | None = None,
    seqused_k: Tensor | None = None,
    density: float = 1.0,
) -> Any:
    """Attention over packed sequences: q is [total_q, H, D], k and v are [total_k, Hkv, D].

    With `block_table`, k and v are [pages, page_size, Hkv, D] and `cu_seqlens_k` gives only the
    lengths. The LSE is [H, total_q]. Otherwise as `flash_attn_func`.
    """
    if cu_seqlens_q is None:
        raise TypeError("cu_seqlens_q must be a tensor, not NoneType")
    request = Request(
        q, k, v, dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal,
        window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes,
        deterministic=deterministic, layout=layout, precision=precision, rounding=rounding,
        return_lse=return_lse, out=out, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, block_table=block_table, sinks=sinks,
        seqused_k=seqused_k, density=density,
    )  # fmt: skip
    return _attend(request, return_attn_probs)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dispatcher.Explanation:
    """Which path would serve this call, and why each better one would not. Launches nothing.

    Takes the options of either attention function, by name.
    """
    wants_lse = flag("return_attn_probs", options.pop("return_attn_probs", None))
    request = Request(q, k, v, **options)
    route = plan_cache.route(_for_probabilities(request) if wants_lse else request)
    if route.path is None and route.plan:  # an empty call, which is answered without routing
        route = dispatcher.decide(route.asked)
    return dispatcher.explanation(route)


def _attend(request: Request, return_attn_probs: bool) -> Any:
    if return_attn_probs is not False and flag("return_attn_probs", return_attn_probs):
        out, lse = _attend(_for_probabilities(request), False)
        return out, lse, out.new_empty(0)  # flash-attn too gives no probabilities without dropout
    if needs_operator(request) or torch.autograd._profiler_enabled():
        return through_operator(request)
    return execution.run(request, plan_cache.route(request))


def needs_operator(request: Request) -> bool:
    """Whether a tracer, a mode or autograd must see the call. PyTorch's dispatch is slow."""
    tensors = request.tensors
    return bool(
        torch.compiler.is_compiling()
        or not _EAGER_TYPES.issuperset(map(type, tensors))
        or tensors.q is None
        or tensors.q.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch.overrides.has_torch_function_unary(tensors.q)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or gradients.in_forward_mode()
        or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors if x is not None))
    )


def through_operator(request: Request) -> Any:
    request, out = validation.check_now(request), request.tensors.out
    if inputs := gradients.tracked(request):
        if out is not None:
            gradients.tie_in_place(out, inputs)
        with torch.no_grad():
            results = _call_operator(request)
        results = [x if x is out else gradients.tie(x, inputs) for x in results]
    else:
        results = _call_operator(request)
    return tuple(results) if request.options.return_lse else results[0]


def _call_operator(request: Request) -> list[Tensor]:
    out, values = request.tensors.out, ops.arguments(request)
    return ops.attention(*values) if out is None else [out, ops.attention_into(out, *values)]


def _for_probabilities(request: Request) -> Request:
    if validation.check_form(request).options.dropout_p:
        raise ValueError("return_attn_probs is not supported with dropout_p: no mask is kept")
    named = request.named()
    named["return_lse"] = True
    return Request(**named)
