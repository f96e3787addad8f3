"""The public functions. They follow flash-attn's conventions; docs/api.md is the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wavepair import dispatcher, ops, settings, shortcut, validation
from wavepair.call import Call
from wavepair.request import Request


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    *,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    layout: str = "bshd",
    precision: str = "native",
    rounding: str = "rtne",
    return_lse: bool = False,
    out: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """Attention over a batch: q is [B, Sq, H, D], k and v are [B, Sk, Hkv, D].

    With `layout="bhsd"` the two middle axes are swapped, in the output too. Causal masks align
    bottom-right. Returns the output, or with `return_lse` the output and the fp32 natural-log
    LSE, [B, H, Sq]. A row with no keys gives 0 and -inf.
    """
    request = Request(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, layout, precision, rounding, return_lse, q_descale, k_descale, v_descale,
    )  # fmt: skip
    return _attend(request, out, return_attn_probs, varlen=False)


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
    *,
    block_table: Tensor | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    layout: str = "bshd",
    precision: str = "native",
    rounding: str = "rtne",
    return_lse: bool = False,
    out: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """Attention over packed sequences: q is [total_q, H, D], k and v are [total_k, Hkv, D].

    With `block_table`, k and v are [pages, page_size, Hkv, D] and `cu_seqlens_k` gives only the
    lengths. The LSE is [H, total_q]. Otherwise as `flash_attn_func`.
    """
    request = Request(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, layout, precision, rounding, return_lse, q_descale, k_descale, v_descale,
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table,
    )  # fmt: skip
    return _attend(request, out, return_attn_probs, varlen=True)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dispatcher.Explanation:
    """Which path would serve this call, and why each better one would not. Launches nothing.

    Takes the options of either attention function, by name.
    """
    out = options.pop("out", None)
    _refuse_probabilities(options.pop("return_attn_probs", False))
    request = Request(q, k, v, **options)
    packing = request.cu_seqlens_q, request.cu_seqlens_k, request.block_table
    varlen = any(x is not None for x in packing)
    validation.check(request, out, varlen=varlen)
    return dispatcher.explain(request.describe(), settings.forced_path())


def _attend(request: Request, out: Tensor | None, return_attn_probs: bool, varlen: bool) -> Any:
    _refuse_probabilities(return_attn_probs)
    key = shortcut.key(request, varlen) if out is None else None
    known = None if key is None else shortcut.recall(key)
    if known is None:
        validation.check(request, out, varlen=varlen)
    q, k, v = request.q, request.k, request.v
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        with torch.no_grad():
            results = _launch(request, out, known)
        inputs = [x.view_as(x) for x in (q, k, v)]  # `torch.compile` refuses one tensor twice
        results = [_ForwardOnly.apply(x, *inputs) for x in results]
    else:
        results = _launch(request, out, known)
    if known is None and key is not None:
        shortcut.remember(key, request)
    return tuple(results) if request.return_lse else results[0]


def _launch(request: Request, out: Tensor | None, known: Call | None) -> list[Tensor]:
    if known is not None:
        return ops.results(request, known)
    return ops.attention(*request) if out is None else [out, ops.attention_into(out, *request)]


def _refuse_probabilities(return_attn_probs: bool) -> None:
    if return_attn_probs:
        raise ValueError("return_attn_probs is not supported; return_lse=True gives the LSE")


class _ForwardOnly(torch.autograd.Function):
    """Ties a result to q, k and v, so that a backward pass fails instead of skipping attention."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.shapes = [x.shape for x in inputs]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refusal = ops.refuse_backward(gradient)
        return None, *(refusal.expand(shape) for shape in ctx.shapes)
