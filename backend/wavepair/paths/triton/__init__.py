"""Triton kernels, for every GPU and every call that the HIP kernels leave.

Triton is imported only when a call reaches this path.
"""

import math
import os
import re
from functools import cache

import torch

from wavepair.core.call import FP8_DTYPES, Call, Feature
from wavepair.core.devices import Chip
from wavepair.core.plan import Plan, Refusal
from wavepair.paths.triton import tiles

_OLDEST_TRITON = (3, 6)
_ONLY_HOPPER = "only the Hopper kernel, at head dim 128, takes a density below 1"
_SPARSE_TOKENS = 1 << 21  # a list names blocks in 16 bits

features = frozenset(
    {
        Feature.CAUSAL,
        Feature.GQA,
        Feature.VARLEN,
        Feature.PAGED,
        Feature.WINDOW,
        Feature.SOFTCAP,
        Feature.FP8,
        Feature.INT8,
        Feature.FP8_INPUTS,
        Feature.SINKS,
        Feature.KEY_MASK,
        Feature.SEQUSED_K,
        Feature.SPARSE,
    }
)


def plan(call: Call) -> Plan | Refusal:
    if refusal := _why_not_types(call) or _why_not_scalars(call) or _why_no_triton():
        return refusal
    from wavepair.paths.triton import kernels

    refusal = None if kernels.suits_hopper(call) else _why_not_grid(call)  # it is persistent
    if refusal := refusal or _why_not_sparse(call):
        return refusal
    found = kernels.Plan(call, kernel_name(call))
    return _ONLY_HOPPER if call.sparse and not found.kernel.startswith("hopper") else found


def kernel_name(call: Call) -> str:
    """Each set of types and features is compiled apart."""
    shape = f"{str(call.dtype).removeprefix('torch.')} {call.head_dim}/{call.head_dim_v}"
    return f"[{', '.join([shape, *sorted(call.features), *['return_lse'] * call.return_lse])}]"


def trials(sample: Call) -> list[Call]:
    """The Hopper kernel splits the long rows of a varlen call, which are then combined."""
    from wavepair.paths.triton import kernels

    if sample.sparse:
        # Under so small a scale means stand for their blocks, and dense is the answer. A lower
        # density would get the sample whose means are alike in all channels, and so round alike.
        return [sample, sample._replace(density=0.5, scale=sample.scale * 2**-20)]
    if sample.varlen and kernels.suits_hopper(sample):
        return [sample, sample._replace(batch=1, seqlen_q=13, seqlen_k=2099)]
    return [sample]


def check_chip(chip: Chip) -> Refusal | None:
    if chip.is_nvidia_gpu:
        return None if int(chip.arch[3:]) >= 80 else f"{chip.arch} is older than sm_80"
    if chip.is_amd_gpu:
        known = chip.arch in ("gfx90a", "gfx942", "gfx950") or re.match(r"gfx1[12]\d\d", chip.arch)
        return None if known else f"Triton has no matrix instructions for {chip.arch}"
    if (chip.simulated or chip.arch == "cpu") and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    return "needs a GPU, or TRITON_INTERPRET=1"


def _why_not_types(call: Call) -> str | None:
    if call.dtype not in (torch.bfloat16, torch.float16, *FP8_DTYPES):
        return f"no support for {call.dtype}"
    fp8_inputs = call.kv_dtype in FP8_DTYPES
    step = 32 if call.precision.reduced or call.dtype in FP8_DTYPES else 16
    if any(dim % step or dim > 256 for dim in (call.head_dim, call.head_dim_v)):
        return f"head dims must be multiples of {step}, up to 256"
    if fp8_inputs or call.precision.reduced:
        native = tiles.fp8_dtype(call.chip)
        if native is None:
            return f"no FP8 on {call.chip.arch}"
        if fp8_inputs and call.kv_dtype != native:
            return f"FP8 on {call.chip.arch} is {native}, not {call.kv_dtype}"
        asked = f"precision={call.precision.name!r}"
        if fp8_inputs and call.precision.qk == "int8":
            return f"{asked} does not quantize keys that are FP8 already"
        if call.page_size and not fp8_inputs:
            return f"{asked} does not quantize a paged cache"
        if Feature.SEQUSED_K in call.extras and not fp8_inputs:  # sequences may share rows
            return f"{asked} does not quantize a cache that is read by seqused_k"
    return None


def _why_not_scalars(call: Call) -> str | None:
    """The kernels form these two in fp32."""
    limits = torch.finfo(torch.float32)
    if call.scale * math.log2(math.e) >= limits.max:
        return "softmax_scale overflows fp32 in base 2"
    if call.softcap and not limits.tiny <= call.scale / call.softcap < limits.max:
        return "softmax_scale / softcap is beyond the range of fp32"
    return None


def _why_not_sparse(call: Call) -> str | None:
    if not call.sparse:
        return None
    if call.varlen or call.kv_dtype in FP8_DTYPES:
        return "a density below 1 needs a batched call with 16-bit inputs"
    if max(call.seqlen_q, call.seqlen_k) > _SPARSE_TOKENS:
        return f"a density below 1 needs sequences of at most {_SPARSE_TOKENS} tokens"
    return "softmax_scale is too small to weigh a mean key by" if call.scale < 1e-30 else None


def _why_not_grid(call: Call) -> str | None:
    """A varlen grid is sized by `max_seqlen_*`, so few tokens can ask for a huge one."""
    rows = tiles.portable(call.chip, max(call.head_dim, call.head_dim_v)).rows
    programs = call.all_heads * -(-call.seqlen_q // rows)
    if call.precision.reduced and call.kv_dtype not in FP8_DTYPES:
        programs += 2 * call.batch * call.kv_heads * -(-call.seqlen_k // tiles.BLOCK)
    # HIP counts a grid's threads in 32 bits, and a program has up to 512.
    limit = 1 << (31 if call.chip.is_nvidia_gpu else 23)
    if programs >= limit:
        return f"batch x heads x longest sequence needs {limit} or more programs in one launch"
    return None


@cache
def _why_no_triton() -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than {'.'.join(map(str, _OLDEST_TRITON))}"
    return None
