"""The public functions. They follow flash-attn's conventions; docs/api.md is the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wavepair.api import eager_cache, execution, gradients, ops, validation
from wavepair.api.options import flag
from wavepair.api.request import Request
from wavepair.core import spelling
from wavepair.dispatch import dispatcher

_OPTIONS = frozenset({*Request._fields[3:], "out", "return_attn_probs"})
_PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "block_table")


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
    if not _OPTIONS.issuperset(options):
        name = min(options.keys() - _OPTIONS)
        raise TypeError(f"unknown option {name!r}; {spelling.hint(name, sorted(_OPTIONS))}")
    out = options.pop("out", None)
    _refuse_probabilities(options.pop("return_attn_probs", None))
    varlen = any(options.get(name) is not None for name in _PACKING)
    for name in ("max_seqlen_q", "max_seqlen_k"):  # routing reads them, so varlen has no default
        if options.get(name) is None:
            options[name] = None if varlen else 0
    request = Request(q, k, v, **options)
    call = eager_cache.describe(request, out, varlen)
    return dispatcher.recall(call or validation.check(request, out, varlen=varlen).describe())


def _attend(request: Request, out: Tensor | None, return_attn_probs: bool, varlen: bool) -> Any:
    if return_attn_probs is not False:
        _refuse_probabilities(return_attn_probs)
    if call := eager_cache.describe(request, out, varlen):
        out, lse = execution.run(request, call, out)
        return out if lse is None else (out, lse)

    checked = validation.check(request, out, varlen=varlen)
    if inputs := gradients.tracked(request, out):
        if out is not None:
            gradients.tie_in_place(out, inputs)
        with torch.no_grad():
            results = _through_operator(checked, out)
        results = [x if x is out else gradients.tie(x, inputs) for x in results]
    else:
        results = _through_operator(checked, out)
    return tuple(results) if checked.return_lse else results[0]


def _through_operator(request: Request, out: Tensor | None) -> list[Tensor]:
    return ops.attention(*request) if out is None else [out, ops.attention_into(out, *request)]


def _refuse_probabilities(return_attn_probs: bool) -> None:
    if flag("return_attn_probs", return_attn_probs):
        raise ValueError("return_attn_probs is not supported; return_lse=True gives the LSE")
