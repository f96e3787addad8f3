"""AMD's AITER library, for the calls that our kernels lack or would serve more slowly.

AITER picks between hand-written assembly and Composable Kernel (CK) code by itself, and the two
honour different arguments without saying so. This package follows its source as of August 2026.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from wavepair.core import memory
from wavepair.core.call import (
    FP8_DTYPES,
    Call,
    Feature,
    Operands,
    Result,
    dtype_name,
    empty_lse,
    empty_output,
)
from wavepair.core.plan import BuildError, FunctionPlan, Plan, Refusal
from wavepair.paths.aiter import limits, slots
from wavepair.paths.aiter.installed import functions
from wavepair.paths.aiter.installed import why_absent as why_absent
from wavepair.paths.aiter.installed import why_unavailable as why_unavailable
from wavepair.paths.aiter.limits import check_chip as check_chip

BF16_CONVERSION = {"rtne": 0, "rtna": 1, "rtz": 2}  # the values of `how_v3_bf16_cvt`

features = frozenset(
    {
        Feature.CAUSAL,
        Feature.GQA,
        Feature.VARLEN,
        Feature.PAGED,
        Feature.WINDOW,
        Feature.SOFTCAP,
        Feature.DROPOUT,
        Feature.ALIBI,
        Feature.FP8_INPUTS,
        Feature.SINKS,
        Feature.SEQUSED_K,
    }
)


def plan(call: Call) -> Plan | Refusal:
    refusal = limits.why_not(call) or why_unavailable() or limits.why_not_this_release(call)
    return refusal or FunctionPlan(kernel_name(call), partial(run, call))


def kernel_name(call: Call) -> str:
    """AITER builds a module for each set of types and features, on its first use."""
    shape = f"{dtype_name(call.dtype)} {call.head_dim}/{call.head_dim_v}"
    words = [shape, *sorted(call.features), *["return_lse"] * call.return_lse]
    return f"{'assembly' if limits.uses_assembly(call) else 'ck'} [{', '.join(words)}]"


def trials(sample: Call) -> list[Call]:
    """With dropout there is no one right result."""
    return [] if sample.dropout_p else [sample]


def run(call: Call, operands: Operands) -> Result:
    try:
        result = _attend(call._replace(return_lse=limits.needs_lse(call)), operands)
    # Releases up to 0.1.11 exit when a build fails. A process that only waited for that build
    # finds no module.
    except (RuntimeError, SystemExit, ImportError) as error:
        if isinstance(error, RuntimeError) and "[aiter] build" not in str(error):
            raise
        raise BuildError(str(error)) from error
    return result if operands.sinks is None else _with_sinks(result, operands.sinks)


def _with_sinks(result: Result, sinks: Tensor) -> Result:
    """Adds exp(sink) to each row's denominator, exp(LSE).

    AITER's own `sink_ptr` is no use: its assembly kernels drop it without a word.
    """
    assert result.lse is not None
    lse = result.lse.logaddexp(sinks[:, None])
    kept = (result.lse - lse).exp().masked_fill(lse == -math.inf, 0)
    return Result(result.out.mul_(kept.mT[..., None]), lse)


def _attend(call: Call, operands: Operands) -> Result:
    if operands.seqused_k is not None:  # the cache is paged, so only the lengths are read
        starts_k = pad(operands.seqused_k.cumsum(0, dtype=torch.int32), (1, 0))
        operands = operands._replace(cu_seqlens_k=starts_k)
    q, k, v = operands[:3]
    if not call.page_size:
        k, v = _addressable(k), _addressable(v)
    operands = operands._replace(q=_addressable(q), k=k, v=v)
    if call.dtype in FP8_DTYPES:
        result = _fp8(call, operands)
    elif call.page_size:
        result = _paged(call, operands)
    elif call.varlen:
        result = _varlen(call, operands)
    else:
        result = _dense_as_varlen(call, operands) if call.softcap else _dense(call, operands)
    if call.varlen:
        _clear_rows_without_keys(call, operands, result)
    return result


def _addressable(x: Tensor) -> Tensor:
    """`x`, or a copy if 16-byte loads with 32-bit offsets could not reach all of it.

    The assembly bounds its loads by length times row stride, and reads zeros past that. So rows
    that overlap, as those of an expanded tensor do, must be copied too.
    """
    row_bytes = x.stride(-3) * x.itemsize
    in_reach = x.is_contiguous() or memory.span_bytes(x) + row_bytes < limits.offset_limit()
    return memory.aligned(x) if in_reach and x.stride(-3) >= x.shape[-1] else memory.fresh_copy(x)


def _options(call: Call, operands: Operands) -> dict[str, Any]:
    """What all the 16-bit functions take."""
    return {
        "dropout_p": call.dropout_p,
        "softmax_scale": call.scale,
        "causal": call.causal,
        # Its paged function would build a masked kernel for a wider window, and then not find it.
        "window_size": tuple(-1 if side >= call.seqlen_k else side for side in call.window),
        "alibi_slopes": operands.alibi_slopes,
        "deterministic": call.deterministic,
        "return_lse": call.return_lse,
    }


def _lengths(call: Call, operands: Operands) -> dict[str, Any]:
    return {
        "cu_seqlens_q": operands.cu_seqlens_q,
        "max_seqlen_q": call.seqlen_q,
        "max_seqlen_k": call.seqlen_k,
    }


def _direct_out(operands: Operands) -> Tensor | None:
    out = operands.out
    return out if out is not None and out.is_contiguous() and memory.is_aligned(out) else None


def _result(returned: Tensor | tuple[Tensor, Tensor]) -> Result:
    return Result(*returned) if isinstance(returned, tuple) else Result(returned, None)


def _dense(call: Call, operands: Operands) -> Result:
    conversion = BF16_CONVERSION[call.rounding]
    options = _options(call, operands)
    return _result(
        functions().flash_attn_func(*operands[:3], how_v3_bf16_cvt=conversion, **options)
    )


def _varlen(call: Call, operands: Operands) -> Result:
    returned = functions().flash_attn_varlen_func(
        *operands[:3],
        cu_seqlens_k=operands.cu_seqlens_k,
        logits_soft_cap=call.softcap,
        how_v3_bf16_cvt=BF16_CONVERSION[call.rounding],
        out=_direct_out(operands),
        **_lengths(call, operands),
        **_options(call, operands),
    )
    return _result(returned)


def _dense_as_varlen(call: Call, operands: Operands) -> Result:
    """Only the varlen function has a soft cap."""
    q, k, v = (x.flatten(0, 1) for x in operands[:3])
    starts = torch.arange(call.batch + 1, dtype=torch.int32, device=q.device)
    packed = Operands(
        q,
        k,
        v,
        None,
        starts * call.seqlen_q,
        starts * call.seqlen_k,
        alibi_slopes=operands.alibi_slopes,
    )
    out, lse = _varlen(call, packed)
    rows = call.batch, call.seqlen_q
    return Result(
        out.unflatten(0, rows), None if lse is None else lse.unflatten(1, rows).transpose(0, 1)
    )


def _paged(call: Call, operands: Operands) -> Result:
    """`flash_attn_varlen_func(block_table=...)` is no use: it faults the GPU (ROCm/aiter#4455)."""
    q, k, v = operands[:3]
    starts_q, starts_k = operands.cu_seqlens_q, operands.cu_seqlens_k
    table, slopes = operands.block_table, operands.alibi_slopes
    assert table is not None and starts_q is not None and starts_k is not None
    out = empty_output(call, operands._replace(out=_direct_out(operands)))
    lse = empty_lse(q) if call.return_lse else None
    pools, group = slots.pools(k, v), call.group
    options = _lengths(call, operands) | _options(call, operands)
    for sequences, starts, indices in slots.lists(call, pools, table, starts_k):
        options["cu_seqlens_q"] = starts_q[sequences.start : sequences.stop + 1]
        for kv_heads, keys, values in pools.head_groups():
            heads = slice(kv_heads.start * group, kv_heads.stop * group)
            if slopes is not None:
                options["alibi_slopes"] = slopes.expand(call.batch, -1)[sequences, heads]
            returned = functions().mha_batch_prefill_func(
                q[:, heads],
                keys,
                values,
                kv_indptr=starts,
                kv_page_indices=indices,
                logits_soft_cap=call.softcap,
                out=out[:, heads],
                **options,
            )
            if lse is not None:  # a later list overwrites the rows past this one's
                earlier = torch.arange(len(q), device=q.device) < starts_q[sequences.start]
                lse[heads] = lse[heads].where(earlier, returned[1])
    return Result(out, lse)


def _fp8(call: Call, operands: Operands) -> Result:
    q, k, v = operands[:3]
    q_descale, k_descale, v_descale = operands.q_descale, operands.k_descale, operands.v_descale
    assert q_descale is not None and k_descale is not None and v_descale is not None
    # The assembly takes one q_descale per KV head, and only groups that are powers of two.
    group = call.group
    if group == 1 or (group in (2, 4, 8, 16) and q_descale.stride(1) == 0):
        q_descale = q_descale[:, ::group]
    else:
        k, v = (x.view(torch.uint8).repeat_interleave(group, -2).view(x.dtype) for x in (k, v))
        k_descale, v_descale = (x.repeat_interleave(group, 1) for x in (k_descale, v_descale))
    tensors = q, k, v, q_descale, k_descale, v_descale
    options = {"causal": call.causal, "softmax_scale": call.scale}
    if not call.varlen:
        return _result(functions().flash_attn_fp8_pertensor_func(*tensors, **options))
    lengths = _lengths(call, operands) | {"cu_seqlens_k": operands.cu_seqlens_k}
    return _result(functions().flash_attn_varlen_fp8_pertensor_func(*tensors, **lengths, **options))


def _clear_rows_without_keys(call: Call, operands: Operands, result: Result) -> None:
    """AITER leaves such rows undefined, and only the device knows which they are."""
    starts_q, starts_k = operands.cu_seqlens_q, operands.cu_seqlens_k
    assert starts_q is not None and starts_k is not None
    rows = torch.arange(len(operands.q), device=starts_q.device)
    sequence, position = slots.locate(rows, starts_q)
    keys = starts_k.diff()[sequence]
    empty = keys == 0
    if (ahead := 0 if call.causal else call.window[1]) >= 0:
        empty |= position + keys - starts_q.diff()[sequence] + ahead < 0
    result.out.masked_fill_(empty[:, None, None], 0)
    if result.lse is not None:
        result.lse.masked_fill_(empty, -math.inf)
