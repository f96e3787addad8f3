"""The calls that AITER would refuse, abort on or answer wrongly."""

from functools import cache

import torch
from torch.torch_version import TorchVersion

from wavepair.core.call import FP8_DTYPES, Call, Feature
from wavepair.core.devices import Chip
from wavepair.paths.aiter import installed

_OFFSET_LIMIT_BYTES = 1 << 32
_OLD_OFFSET_LIMIT_BYTES = 1 << 31
_TRUSTED_FROM = "0.1.14"
_SOFTCAPS = 2**-10, 2**10  # a tanh made of exponentials errs by about cap * 2^-23 in each logit
_FLOAT32 = torch.finfo(torch.float32)
_FP8_DTYPE = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}
_ASSEMBLY_FEATURES = Feature.CAUSAL, Feature.GQA, Feature.VARLEN, Feature.FP8_INPUTS, Feature.SINKS


def check_chip(chip: Chip) -> str | None:
    if chip.simulated:
        return "AITER cannot run in the simulator"
    if chip.arch not in _FP8_DTYPE:
        return f"needs a gfx942 or gfx950 GPU, not {chip.arch}"
    return None


def why_not(call: Call) -> str | None:
    return _unsupported(call) or _known_fault(call)


def why_not_this_release(call: Call) -> str | None:
    """A call does not tell how large its pool is, or whether its descales differ by head."""
    if not _is_old():
        return None
    release = f"AITER {installed.version() or 'of unknown version'}"
    if call.dtype in FP8_DTYPES:  # up to 0.1.10
        fault = "may read one descale for all heads"
    elif call.page_size:  # ROCm/aiter#2893, fixed in 0.1.13; ROCm/aiter#3032, fixed in 0.1.14
        fault = "may overflow its offsets into a paged cache, or read past the page list"
    elif _largest_tensor_bytes(call) >= _OLD_OFFSET_LIMIT_BYTES:  # ROCm/aiter#1957
        fault = "may overflow its offsets into a tensor of 2 GiB or more"
    else:
        return None
    return f"{release} {fault}; install {_TRUSTED_FROM} or later"


def offset_limit() -> int:
    """The bytes that a strided view may span."""
    return _OLD_OFFSET_LIMIT_BYTES if _is_old() else _OFFSET_LIMIT_BYTES


@cache
def _is_old() -> bool:
    return TorchVersion(installed.version() or "0") < _TRUSTED_FROM


def _largest_tensor_bytes(call: Call) -> int:
    rows = max(call.all_queries * call.heads, call.batch * call.seqlen_k * call.kv_heads)
    return rows * call.head_dim * call.dtype.itemsize


def needs_lse(call: Call) -> bool:
    """Sinks are applied afterwards, by way of the LSE."""
    return call.return_lse or Feature.SINKS in call.extras


def uses_assembly(call: Call) -> bool:
    return (
        call.dtype in (torch.bfloat16, *FP8_DTYPES)
        and (call.head_dim, call.head_dim_v) in ((128, 128), (192, 128))
        and call.lacks(*_ASSEMBLY_FEATURES) is None
        and (call.varlen or call.seqlen_q > 128)
    )


def _unsupported(call: Call) -> str | None:
    if Feature.SEQUSED_K in call.extras and not call.page_size:
        return "no support for seqused_k without a block_table"
    if call.scale > _FLOAT32.max / 2:  # it is multiplied by log2(e)
        return "softmax_scale is outside the range of fp32"
    if call.softcap and not _SOFTCAPS[0] <= call.softcap <= _SOFTCAPS[1]:
        return "softcap must be from 2^-10 to 2^10"
    if call.dtype in FP8_DTYPES:
        return _unsupported_fp8(call)
    if call.dtype not in (torch.bfloat16, torch.float16):
        return f"no support for {call.dtype}"
    if call.kv_dtype != call.dtype:
        return "no support for FP8 keys and values under 16-bit queries"
    if call.head_dim % 8 or call.head_dim_v % 8 or max(call.head_dim, call.head_dim_v) > 256:
        return "head dims must be multiples of 8, up to 256"
    if call.head_dim != call.head_dim_v and not uses_assembly(call):
        return "unequal head dims are supported only as 192/128, by the assembly kernels"
    if call.softcap and call.alibi:
        return "it has no kernel for softcap together with alibi_slopes"
    rounds_in_software = call.chip.arch == "gfx942" and call.dtype == torch.bfloat16
    if call.rounding != "rtne" and rounds_in_software and not uses_assembly(call):
        return f"rounding={call.rounding!r} would be ignored by the CK kernel for this call"
    return None


def _unsupported_fp8(call: Call) -> str | None:
    if call.dtype != _FP8_DTYPE[call.chip.arch]:
        return f"FP8 on {call.chip.arch} is {_FP8_DTYPE[call.chip.arch]}, not {call.dtype}"
    if needs_lse(call):
        return "no support for return_lse or sinks with FP8 inputs"
    if call.rounding != "rtne":
        return f"no support for rounding={call.rounding!r} with FP8 inputs"
    if call.head_dim != 128 or not uses_assembly(call):
        return call.lacks(*_ASSEMBLY_FEATURES) or (
            "FP8 inputs of this shape would go to CK, which reads one descale for all heads"
        )
    return None


def _known_fault(call: Call) -> str | None:
    packed = call.varlen or call.softcap > 0
    if packed and call.seqlen_q == 1 and not (uses_assembly(call) and call.head_dim == 128):
        return "its CK kernels are wrong for max_seqlen_q=1 (ROCm/aiter#2229)"
    left, right = call.window
    if left == 0:
        return "it mistakes a window_size of 0 for no window"
    if call.seqlen_k <= right < call.seqlen_q:
        return "it drops a window_size that is wider than the keys but narrower than the queries"
    if not call.varlen and call.seqlen_q > call.seqlen_k and (call.causal or right > 0):
        return "its kernels disagree on rows that see no keys"
    if (
        call.chip.arch == "gfx942"
        and call.dtype in FP8_DTYPES
        and call.causal
        and call.seqlen_q > 256
    ):
        return "its causal FP8 kernel applies the descales twice to every second tile of queries"
    if call.alibi and call.causal and needs_lse(call):
        return "its causal alibi_slopes shift each row's scores, and so the LSE"
    # FP8 keys may be repeated for every query head, and FP8 queries have a 16-bit output.
    key_bytes = call.heads if call.dtype in FP8_DTYPES else 2 * call.kv_heads
    if (
        max(call.seqlen_q * 2 * call.heads, call.seqlen_k * key_bytes) * call.head_dim
        >= _OFFSET_LIMIT_BYTES
    ):
        return "a sequence of 4 GB or more overflows its 32-bit offsets"
    return None
