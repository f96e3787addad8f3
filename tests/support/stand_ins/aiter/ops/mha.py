"""AITER's attention functions with their own signatures, computed in float64 on the CPU.

Where AITER would fault or read the wrong memory, these fail. Rows without keys come back as NaN.
"""

from itertools import pairwise
from types import SimpleNamespace

import torch

from tests.support import reference

ENABLE_CK = True
calls = []  # (function name, its arguments), oldest first

# fmt: off


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1, 0), bias=None,
    alibi_slopes=None, deterministic=True, return_lse=False, return_attn_probs=False,
    how_v3_bf16_cvt=1, cu_seqlens_q=None, cu_seqlens_kv=None, sink_ptr=None, num_splits=0,
):
    return _dense(_record("flash_attn_func", locals()))


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q=0, dropout_p=0.0,
    softmax_scale=None, logits_soft_cap=0.0, causal=False, window_size=(-1, -1, 0), bias=None,
    alibi_slopes=None, deterministic=False, return_lse=False, return_attn_probs=False,
    how_v3_bf16_cvt=1, block_table=None, out=None, cu_seqlens_q_padded=None,
    cu_seqlens_k_padded=None, sink_ptr=None,
):
    assert block_table is None, "AITER faults the GPU here"
    return _packed(_record("flash_attn_varlen_func", locals()), k, v, cu_seqlens_k)


def mha_batch_prefill_func(
    q, k, v, cu_seqlens_q, kv_indptr, kv_page_indices, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, logits_soft_cap=0.0, causal=False, window_size=(-1, -1), alibi_slopes=None,
    deterministic=False, return_lse=False, return_attn_probs=False, out=None,
    kv_last_page_lens=None, block_table=None, seqlen_k=None, q_descale=None, k_descale=None,
    v_descale=None, kv_block_descale=None, sink_ptr=None, sink_size=0,
):
    call = _record("mha_batch_prefill_func", locals())
    assert k.dim() == 3 and block_table is None, "only the one-slot-per-token form is stood in for"
    assert kv_indptr.dtype == kv_page_indices.dtype == torch.int32
    assert k.stride(0) >= k.shape[1] * k.stride(1) and k.stride(1) >= k.shape[2]
    assert v.stride(0) >= v.shape[1] * v.stride(1) and v.stride(1) >= v.shape[2]
    assert causal or max(window_size) < 0 or any(0 <= n < max_seqlen_k for n in window_size), (
        "AITER builds only masked kernels, and then looks for one without a mask"
    )
    slots = kv_page_indices[: kv_indptr[-1]].long()
    return _packed(call, k[slots], v[slots], kv_indptr)


def flash_attn_fp8_pertensor_func(
    q, k, v, q_descale, k_descale, v_descale, causal=False, window_size=(-1, -1, 0),
    softmax_scale=None, sink_ptr=None,
):
    return _dense(_record("flash_attn_fp8_pertensor_func", locals()))


def flash_attn_varlen_fp8_pertensor_func(
    q, k, v, q_descale, k_descale, v_descale, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
    max_seqlen_k, min_seqlen_q=0, logits_soft_cap=0.0, causal=False, window_size=(-1, -1, 0),
    softmax_scale=None, sink_ptr=None,
):
    return _packed(_record("flash_attn_varlen_fp8_pertensor_func", locals()), k, v, cu_seqlens_k)


# fmt: on


def _record(name, arguments):
    calls.append((name, dict(arguments)))
    for x in (arguments[tensor] for tensor in "qkv"):
        assert x.stride(-1) == 1 and x.data_ptr() % 16 == 0
        assert all(stride * x.element_size() % 16 == 0 for stride in x.stride()[:-1])
        assert x.stride(-3) >= x.shape[-1], "the assembly would read zeros"
    slopes = arguments.get("alibi_slopes")
    assert slopes is None or slopes.stride(-1) == 1
    absent = {"logits_soft_cap": 0.0, "return_lse": False}
    absent |= dict.fromkeys(["alibi_slopes", "out", "q_descale", "k_descale", "v_descale"])
    return SimpleNamespace(**absent | arguments)


def _dense(call):
    results = [
        _one(call, *each) for each in zip(range(len(call.q)), call.q, call.k, call.v, strict=True)
    ]
    outs, lses = zip(*results, strict=True)
    return _returned(call, torch.stack(outs), torch.stack(lses))


def _packed(call, k, v, starts_k):
    out = torch.full((*call.q.shape[:2], v.shape[-1]), torch.nan, dtype=torch.float64)
    lse = out[..., 0].T.clone()
    if call.out is not None:  # the rows outside every sequence are left alone
        out.copy_(call.out)
    spans = zip(pairwise(call.cu_seqlens_q.tolist()), pairwise(starts_k.tolist()), strict=True)
    for index, (q_span, k_span) in enumerate(spans):
        rows, keys = slice(*q_span), slice(*k_span)
        assert len(call.q[rows]) <= call.max_seqlen_q and len(k[keys]) <= call.max_seqlen_k
        out[rows], lse[:, rows] = _one(call, index, call.q[rows], k[keys], v[keys])
    return _returned(call, out, lse)


def _one(call, index, q, k, v):
    kv_heads, slopes = k.shape[1], call.alibi_slopes
    q, k, v = (
        _descaled(x, descale, index, kv_heads)
        for x, descale in ((q, call.q_descale), (k, call.k_descale), (v, call.v_descale))
    )
    if slopes is not None and slopes.dim() == 2:
        slopes = slopes[index]
    options = call.softmax_scale, call.causal, call.window_size, call.logits_soft_cap, slopes
    out, lse = reference.attention(q[None], k[None], v[None], *options)
    undefined = lse[0] == -torch.inf
    return out[0].masked_fill(undefined.T[..., None], torch.nan), lse[0].masked_fill(
        undefined, torch.nan
    )


def _descaled(x, descale, index, kv_heads):
    if descale is None:
        return x.double()
    if descale.numel() == 1:
        return x.double() * descale.item()
    group = x.shape[1] // kv_heads
    assert descale.shape[1] == kv_heads and group & (group - 1) == 0, "CK would read one descale"
    return x.double() * descale[index].repeat_interleave(group)[:, None]


def _returned(call, out, lse):
    out = out.to(torch.bfloat16 if call.q.element_size() == 1 else call.q.dtype)
    if call.out is not None:
        out = call.out.copy_(out)
    return (out, lse.float()) if call.return_lse else out
