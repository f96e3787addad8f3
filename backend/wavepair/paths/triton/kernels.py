"""Aligns a call's tensors, and gives it to the kernel that suits it."""

from collections.abc import Callable
from functools import lru_cache, partial

from torch import Tensor

from wavepair.core import memory, stats
from wavepair.core.call import FP8_DTYPES, Call, Feature, Operands, Result, empty_output
from wavepair.paths.triton import portable
from wavepair.paths.triton.launch import CompileError, Strides
from wavepair.paths.triton.numerics import INTERPRETED

_NOT_HOPPER = "using the portable Triton kernel, not the Hopper one"

_hopper_failed = False


def run(call: Call, operands: Operands) -> Result:
    q, k, v = operands[:3]
    out = empty_output(call, operands)
    unrotated = False
    if call.precision.reduced and call.kv_dtype not in FP8_DTYPES:  # the keys get quantized
        unrotated = not call.precision.rotate
        if call.precision.smooth_k:
            stats.warn_once("the Triton path ignores WAVEPAIR_FP8_MEAN_KEY=remove")
    plan = _plan(call, unrotated, q.stride(), k.stride(), v.stride(), out.stride())
    addresses = q.data_ptr() | k.data_ptr() | v.data_ptr() | out.data_ptr()
    if plan is None or addresses % memory.ALIGNMENT:
        q, k, v = map(memory.aligned, (q, k, v))
        kept = out if memory.is_aligned(out) else out.new_empty(out.shape)
        return run(call, Operands(q, k, v, kept, *operands[4:]))
    try:
        return plan(operands, out)
    except CompileError as error:
        if unrotated or not _suits_hopper(call):
            raise
        _give_up_hopper(error)
        return run(call, operands)


@lru_cache(maxsize=4096)
def _plan(
    call: Call, unrotated: bool, *strides: Strides
) -> Callable[[Operands, Tensor], Result] | None:
    """For the strides of q, k, v and out. None if any leaves a row unaligned."""
    sizes = call.dtype.itemsize, call.kv_dtype.itemsize, call.kv_dtype.itemsize, 2
    if not all(map(memory.keeps_alignment, strides, sizes)):
        return None
    if _suits_hopper(call) and unrotated:
        stats.warn_once(f"{_NOT_HOPPER}: it has no WAVEPAIR_FP8_ROTATE=off")
    elif _suits_hopper(call):
        try:
            from wavepair.paths.triton import hopper
        except (ImportError, AttributeError) as error:
            _give_up_hopper(error)
        else:
            return hopper.Plan(call, *strides)
    return partial(portable.run, call)


def _suits_hopper(call: Call) -> bool:
    return (
        call.chip.arch == "sm_90"
        and call.head_dim == call.head_dim_v == 128
        and call.lacks(Feature.CAUSAL, Feature.GQA, Feature.FP8) is None
        and not (INTERPRETED or _hopper_failed)
    )


def _give_up_hopper(error: Exception) -> None:
    """Gluon is experimental, and a later Triton may change it."""
    global _hopper_failed
    _hopper_failed = True
    _plan.cache_clear()
    stats.warn_once(f"{_NOT_HOPPER}: {error}")
