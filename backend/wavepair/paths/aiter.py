"""AMD's AITER library, for the calls that our kernels lack or would serve more slowly.

AITER picks between hand-written assembly and Composable Kernel (CK) code by itself, and the two
honour different arguments without saying so. This file follows its source as of August 2026.
"""

import inspect
import math
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from wavepair import memory
from wavepair.call import FP8_DTYPES, Call, Operands, Result

_FP8_DTYPE = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}
BF16_CONVERSION = {"rtne": 0, "rtna": 1, "rtz": 2}  # the values of `how_v3_bf16_cvt`
_OFFSET_LIMIT_BYTES = 1 << 32
# Each function that we call, and the argument that its older releases lack.
_FUNCTIONS = {
    "flash_attn_func": "how_v3_bf16_cvt",
    "flash_attn_varlen_func": "how_v3_bf16_cvt",
    "flash_attn_fp8_pertensor_func": "q_descale",
    "flash_attn_varlen_fp8_pertensor_func": "q_descale",
    "mha_batch_prefill_func": "out",
}


def why_not(call: Call) -> str | None:
    if call.chip.simulated:
        return "AITER cannot run in the simulator"
    if call.chip.arch not in _FP8_DTYPE:
        return f"needs a gfx942 or gfx950 GPU, not {call.chip.arch}"
    return _unsupported(call) or _known_fault(call) or why_unavailable()


def run(call: Call, operands: Operands) -> Result:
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


def why_absent() -> str | None:
    """Why AMD's AITER is not installed, if it is not. Imports nothing, so touches no GPU."""
    spec = find_spec("aiter")
    if spec is None:
        return "AITER is not installed"
    folders = spec.submodule_search_locations or []
    if not any(Path(folder, "ops", "mha.py").is_file() for folder in folders):
        return "the installed `aiter` is an unrelated package of the same name"
    return None


@cache
def why_unavailable() -> str | None:
    """Why this process cannot use AITER's attention functions, or None if it can."""
    if reason := why_absent():
        return reason
    try:
        mha = _mha()
    except Exception as error:  # its import builds extensions, and fails in many ways
        return f"importing AITER failed: {error!r}"
    if not getattr(mha, "ENABLE_CK", True):
        return "AITER was built without CK, and then drops the soft cap and the rounding"
    for name, argument in _FUNCTIONS.items():
        function = getattr(mha, name, None)
        if function is None or argument not in inspect.signature(function).parameters:
            return f"the installed AITER is too old: it has no {name}({argument}=...)"
    return None


def _mha() -> ModuleType:
    return import_module("aiter.ops.mha")


def _uses_assembly(call: Call) -> bool:
    return (
        call.dtype in (torch.bfloat16, *FP8_DTYPES)
        and (call.head_dim, call.head_dim_v) in ((128, 128), (192, 128))
        and call.lacks("causal", "grouped KV heads", "varlen", "FP8 inputs") is None
        and (call.varlen or call.len_q > 128)
    )


def _unsupported(call: Call) -> str | None:
    for feature in ("precision='fp8'", "softmax_scale <= 0"):
        if feature in call.features:
            return f"no support for {feature}"
    if call.dtype in FP8_DTYPES:
        return _unsupported_fp8(call)
    if call.dtype not in (torch.bfloat16, torch.float16):
        return f"no support for {call.dtype}"
    if call.kv_dtype != call.dtype:
        return "no support for FP8 keys and values under 16-bit queries"
    if call.head_dim % 8 or call.head_dim_v % 8 or max(call.head_dim, call.head_dim_v) > 256:
        return "head dims must be multiples of 8, up to 256"
    if call.head_dim != call.head_dim_v and not _uses_assembly(call):
        return "unequal head dims are supported only as 192/128, by the assembly kernels"
    rounds_in_software = call.chip.arch == "gfx942" and call.dtype == torch.bfloat16
    if call.rounding != "rtne" and rounds_in_software and not _uses_assembly(call):
        return f"rounding={call.rounding!r} would be ignored by the CK kernel for this call"
    return None


def _unsupported_fp8(call: Call) -> str | None:
    if call.dtype != _FP8_DTYPE[call.chip.arch]:
        return f"FP8 on {call.chip.arch} is {_FP8_DTYPE[call.chip.arch]}, not {call.dtype}"
    if call.return_lse:
        return "no support for return_lse with FP8 inputs"
    if call.rounding != "rtne":
        return f"no support for rounding={call.rounding!r} with FP8 inputs"
    if call.head_dim != 128 or not _uses_assembly(call):
        return call.lacks("causal", "grouped KV heads", "varlen", "FP8 inputs") or (
            "FP8 inputs of this shape would go to CK, which reads one descale for all heads"
        )
    return None


def _known_fault(call: Call) -> str | None:
    packed = call.varlen or call.softcap > 0
    if packed and call.len_q == 1 and not (_uses_assembly(call) and call.head_dim == 128):
        return "its CK kernels are wrong for max_seqlen_q=1 (ROCm/aiter#2229)"
    left, right = call.window
    if left == 0:
        return "it mistakes a window_size of 0 for no window"
    if call.len_k <= right < call.len_q:
        return "it drops a window_size that is wider than the keys but narrower than the queries"
    if not call.varlen and call.len_q > call.len_k and (call.causal or right > 0):
        return "its kernels disagree on rows that see no keys"
    heads = call.heads if call.dtype in FP8_DTYPES else call.kv_heads  # see `_fp8`
    elements = max(call.len_q * call.heads, call.len_k * heads) * call.head_dim
    if elements * call.dtype.itemsize >= _OFFSET_LIMIT_BYTES:
        return "a sequence of 4 GB or more overflows its 32-bit offsets"
    return None


def _addressable(x: Tensor) -> Tensor:
    """`x`, or a copy if 16-byte loads with 32-bit offsets could not reach all of it."""
    in_reach = x.is_contiguous() or memory.span_bytes(x) < _OFFSET_LIMIT_BYTES
    return memory.aligned(x) if in_reach else memory.fresh_copy(x)


def _options(call: Call, operands: Operands) -> dict[str, Any]:
    """What all the 16-bit functions take."""
    return {
        "dropout_p": call.dropout_p,
        "softmax_scale": call.scale,
        "causal": call.causal,
        "window_size": call.window,
        "alibi_slopes": operands.alibi_slopes,
        "deterministic": call.deterministic,
        "return_lse": call.return_lse,
    }


def _lengths(call: Call, operands: Operands) -> dict[str, Any]:
    return {
        "cu_seqlens_q": operands.cu_seqlens_q,
        "max_seqlen_q": call.len_q,
        "max_seqlen_k": call.len_k,
    }


def _direct_out(operands: Operands) -> Tensor | None:
    out = operands.out
    return out if out is not None and out.is_contiguous() and memory.is_aligned(out) else None


def _result(returned: Tensor | tuple[Tensor, Tensor]) -> Result:
    return Result(*returned) if isinstance(returned, tuple) else Result(returned, None)


def _dense(call: Call, operands: Operands) -> Result:
    conversion = BF16_CONVERSION[call.rounding]
    options = _options(call, operands)
    return _result(_mha().flash_attn_func(*operands[:3], how_v3_bf16_cvt=conversion, **options))


def _varlen(call: Call, operands: Operands) -> Result:
    returned = _mha().flash_attn_varlen_func(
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
        q, k, v, None, starts * call.len_q, starts * call.len_k, alibi_slopes=operands.alibi_slopes
    )
    out, lse = _varlen(call, packed)
    rows = call.batch, call.len_q
    return Result(
        out.unflatten(0, rows), None if lse is None else lse.unflatten(1, rows).transpose(0, 1)
    )


def _paged(call: Call, operands: Operands) -> Result:
    """Names every token by its slot, as SGLang does, so that any page size works.

    `flash_attn_varlen_func(block_table=...)` is no use: it faults the GPU (ROCm/aiter#4455).
    """
    k, v, table, starts = operands.k, operands.v, operands.block_table, operands.cu_seqlens_k
    assert table is not None and starts is not None
    starts = starts - starts[0]
    # Some CK releases read a tile past the last slot, so the list ends in repeats of it.
    tokens = torch.arange(call.batch * call.len_k + 256, device=k.device)
    sequence, position = _locate(tokens.minimum(starts[-1] - 1).clamp(min=0), starts)
    page = table[sequence, position // call.page_size].long().clamp(0, len(k) - 1)
    offset = position % call.page_size
    if _is_token_major(k) and _is_token_major(v):
        k, v, slots = k.flatten(0, 1), v.flatten(0, 1), page * call.page_size + offset
    else:
        k, v, slots = k[page, offset].contiguous(), v[page, offset].contiguous(), tokens
    returned = _mha().mha_batch_prefill_func(
        operands.q,
        k,
        v,
        kv_indptr=starts,
        kv_page_indices=slots.int(),
        logits_soft_cap=call.softcap,
        out=_direct_out(operands),
        **_lengths(call, operands),
        **_options(call, operands),
    )
    return _result(returned)


def _is_token_major(pool: Tensor) -> bool:
    _, page_size, heads, dim = pool.shape
    page, token, head, _ = pool.stride()
    evenly_spaced = page_size == 1 or page == page_size * token
    in_order = page // page_size >= heads * head >= heads * dim
    return evenly_spaced and in_order and memory.is_aligned(pool)


def _fp8(call: Call, operands: Operands) -> Result:
    q, k, v = operands[:3]
    q_descale, k_descale, v_descale = operands.q_descale, operands.k_descale, operands.v_descale
    assert q_descale is not None and k_descale is not None and v_descale is not None
    # The assembly takes one q_descale per KV head, and only groups that are powers of two.
    group = call.heads // call.kv_heads
    if group == 1 or (group in (2, 4, 8, 16) and q_descale.stride(1) == 0):
        q_descale = q_descale[:, ::group]
    else:
        k, v = (x.view(torch.uint8).repeat_interleave(group, -2).view(x.dtype) for x in (k, v))
        k_descale, v_descale = (x.repeat_interleave(group, 1) for x in (k_descale, v_descale))
    tensors = q, k, v, q_descale, k_descale, v_descale
    options = {"causal": call.causal, "softmax_scale": call.scale}
    if not call.varlen:
        return _result(_mha().flash_attn_fp8_pertensor_func(*tensors, **options))
    lengths = _lengths(call, operands) | {"cu_seqlens_k": operands.cu_seqlens_k}
    return _result(_mha().flash_attn_varlen_fp8_pertensor_func(*tensors, **lengths, **options))


def _locate(tokens: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its position there."""
    sequence = torch.bucketize(tokens, starts[1:-1], right=True)
    return sequence, tokens - starts[sequence]


def _clear_rows_without_keys(call: Call, operands: Operands, result: Result) -> None:
    """AITER leaves such rows undefined, and only the device knows which they are."""
    starts_q, starts_k = operands.cu_seqlens_q, operands.cu_seqlens_k
    assert starts_q is not None and starts_k is not None
    rows = torch.arange(len(operands.q), device=starts_q.device)
    sequence, position = _locate(rows, starts_q)
    keys = starts_k.diff()[sequence]
    empty = keys == 0
    if (ahead := 0 if call.causal else call.window[1]) >= 0:
        empty |= position + keys - starts_q.diff()[sequence] + ahead < 0
    result.out.masked_fill_(empty[:, None, None], 0)
    if result.lse is not None:
        result.lse.masked_fill_(empty, -math.inf)
