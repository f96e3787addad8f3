"""Plain PyTorch: serves every 16- and 32-bit call on any device, as the last resort."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention

from wavepair.core import memory, sparse_method
from wavepair.core.call import Call, Feature, Operands, Result, empty_lse, empty_output
from wavepair.core.devices import Chip
from wavepair.core.plan import FunctionPlan, Plan, Refusal

_SCORES_PER_CHUNK = 1 << 26  # bounds the memory of the general form, whatever the lengths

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
        Feature.NONPOSITIVE_SCALE,
        Feature.SEQUSED_K,
        Feature.KEY_MASK,
        Feature.SINKS,
        Feature.SPARSE,
    }
)


def check_chip(chip: Chip) -> None:
    return None


def plan(call: Call) -> Plan | Refusal:
    kernel = "sparse" if call.sparse else "sdpa" if _is_fused(call) else "chunked"
    return FunctionPlan(kernel, partial(run, call))


def run(call: Call, operands: Operands) -> Result:
    device_type = operands.q.device.type
    if torch.is_autocast_enabled(device_type):  # the other paths compute in the inputs' type
        with torch.autocast(device_type, enabled=False):
            return run(call, operands)
    if _is_fused(call):
        # cuDNN returns wrong values, and no error, for rows that are not aligned.
        q, k, v = (memory.aligned(x).transpose(1, 2) for x in operands[:3])
        grouped = call.kv_heads != call.heads
        out = scaled_dot_product_attention(
            q, k, v, is_causal=call.causal, scale=call.scale, enable_gqa=grouped
        )
        return Result(out.transpose(1, 2), None)

    out, lse = empty_output(call, operands), empty_lse(operands.q)
    for index, (rows, k, v) in enumerate(_sequences(call, operands)):
        q = _widen(operands.q[rows], operands.q_descale, index)
        k, v = _widen(k, operands.k_descale, index), _widen(v, operands.v_descale, index)
        own = Result(out[rows], lse[:, rows] if call.varlen else lse[rows])
        _attend(call, operands, index, q, k, v, own)
    return Result(out, lse)


def sdpa_serves(call: Call) -> bool:
    """Whether one fused SDPA call computes this. Its causal mask aligns top-left."""
    return (
        call.lacks(Feature.CAUSAL, Feature.GQA) is None
        and not call.return_lse
        and call.head_dim == call.head_dim_v
        and (call.seqlen_q == call.seqlen_k or not call.causal)
    )


def _is_fused(call: Call) -> bool:
    """With less than one vector of keys, SDPA on a CPU turns a row of NaN scores into zeros."""
    on_cpu = call.chip.arch == "cpu" or call.chip.simulated
    return sdpa_serves(call) and not (on_cpu and call.seqlen_k < 16)


def _sequences(call: Call, operands: Operands) -> Iterator[tuple[int | slice, Tensor, Tensor]]:
    """Each sequence's index into q, and its keys and values. Varlen reads lengths on the host."""
    k, v, table = operands.k, operands.v, operands.block_table
    if operands.cu_seqlens_q is None or operands.cu_seqlens_k is None:
        yield from zip(range(call.batch), k, v, strict=True)
        return
    q_spans = _spans("cu_seqlens_q", operands.cu_seqlens_q, len(operands.q))
    k_spans = _key_spans(operands.cu_seqlens_k, operands)
    for index, (q_span, (start, end)) in enumerate(zip(q_spans, k_spans, strict=True)):
        if table is None:
            yield slice(*q_span), k[start:end], v[start:end]
        else:
            pages = _pages(table[index], -(-(end - start) // call.page_size), len(k))
            keys, values = (x[pages].flatten(0, 1)[: end - start] for x in (k, v))
            yield slice(*q_span), keys, values


def _key_spans(cu_seqlens_k: Tensor, operands: Operands) -> Iterable[tuple[int, int]]:
    paged = operands.block_table is not None
    rows = math.inf if paged else len(operands.k)
    if operands.seqused_k is None:
        return _spans("cu_seqlens_k", cu_seqlens_k, rows)
    used = operands.seqused_k.tolist()
    starts = [0] * len(used) if paged else cu_seqlens_k[:-1].tolist()
    spans = [(start, start + keys) for start, keys in zip(starts, used, strict=True)]
    if not all(0 <= start <= end <= rows for start, end in spans):
        raise ValueError("seqused_k must not be negative, and must stay within the tensor's rows")
    return spans


def _spans(name: str, cu_seqlens: Tensor, rows: float) -> Iterator[tuple[int, int]]:
    starts = cu_seqlens.tolist()
    if starts != sorted(starts) or starts[0] < 0 or starts[-1] > rows:
        raise ValueError(f"{name} must never fall, and must stay within the tensor's rows")
    return pairwise(starts)


def _pages(table_row: Tensor, count: int, pool_pages: int) -> Tensor:
    pages = table_row[:count].long()
    if len(pages) < count or ((pages < 0) | (pages >= pool_pages)).any():
        raise ValueError("block_table does not name a page of the pool for every key")
    return pages


def _widen(x: Tensor, descale: Tensor | None, sequence: int) -> Tensor:
    """[S, H, D] as [H, S, D] in at least fp32, with any descale applied."""
    wide = (x if x.dtype == torch.float64 else x.float()).transpose(0, 1)
    return wide if descale is None else wide * descale[sequence, :, None, None]


def _attend(
    call: Call, operands: Operands, sequence: int, q: Tensor, k: Tensor, v: Tensor, result: Result
) -> None:
    """One sequence, a few rows at a time. q, k and v are [heads, tokens, head dim]."""
    out, lse = result
    assert lse is not None
    if call.sparse and q.numel() and k.numel():
        tiling = sparse_method.Tiling()
        selection = sparse_method.select(q, k, v, call.scale, call.density, tiling)
        sparse_out, lse[:] = sparse_method.attend(q, k, v, call.scale, selection, tiling)
        out[:] = sparse_out.transpose(0, 1)
        return
    slopes = operands.alibi_slopes
    if slopes is not None:
        slopes = slopes.expand(call.batch, call.heads)[sequence]
    hidden = None if operands.key_mask is None else ~operands.key_mask[sequence]
    if hidden is not None:
        v = v.masked_fill(hidden[:, None], 0)  # a weight of 0 would not cancel a NaN
    seqlen_q, seqlen_k = q.shape[1], k.shape[1]
    k, v = (x.repeat_interleave(call.group, dim=0) for x in (k, v))
    step = max(1, _SCORES_PER_CHUNK // (call.heads * max(1, seqlen_k)))
    diagonal = torch.arange(seqlen_q, device=q.device)[:, None] + (seqlen_k - seqlen_q)
    for start in range(0, seqlen_q, step):
        rows = slice(start, start + step)
        ahead = torch.arange(seqlen_k, device=q.device) - diagonal[rows]
        scores = _shape_scores(call, q[:, rows] @ k.mT * call.scale, ahead, slopes)
        if hidden is not None:
            scores = scores.masked_fill(hidden, -math.inf)
        if operands.sinks is not None:
            sinks = operands.sinks[:, None, None].expand(-1, scores.shape[1], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        row_lse = scores.logsumexp(dim=-1)
        weights = scores.softmax(dim=-1).masked_fill(row_lse[..., None] == -math.inf, 0)
        out[rows] = (dropout(weights[..., :seqlen_k], call.dropout_p) @ v).transpose(0, 1)
        lse[:, rows] = row_lse


def _shape_scores(call: Call, scores: Tensor, ahead: Tensor, slopes: Tensor | None) -> Tensor:
    """Caps, biases and masks scores; `ahead` is each key's distance right of the diagonal."""
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    left, right = call.window[0], 0 if call.causal else call.window[1]
    if left >= 0:
        scores = scores.masked_fill(ahead < -left, -math.inf)
    if right >= 0:
        scores = scores.masked_fill(ahead > right, -math.inf)
    return scores
