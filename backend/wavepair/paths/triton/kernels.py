"""Aligns a call's tensors, and gives it to the kernel that suits it."""

from collections.abc import Callable
from functools import lru_cache

from torch import Tensor

from wavepair import ledger
from wavepair.call import Call, Operands, Result, empty_output
from wavepair.paths.triton import portable
from wavepair.paths.triton.launch import CompileError, aligned, is_aligned
from wavepair.paths.triton.numerics import INTERPRETED

_hopper_failed = False


def run(call: Call, operands: Operands) -> Result:
    q, k, v, out = operands[:4]
    if not (is_aligned(q) and is_aligned(k) and is_aligned(v) and (out is None or is_aligned(out))):
        out = out if out is not None and is_aligned(out) else None
        operands = Operands(aligned(q), aligned(k), aligned(v), out, *operands[4:])
    kernel, out = _choose(call), empty_output(call, operands)
    try:
        return kernel(call, operands, out)
    except CompileError as error:
        if kernel is portable.run:
            raise
        _give_up_hopper(error)
        return portable.run(call, operands, out)


@lru_cache(maxsize=4096)
def _choose(call: Call) -> Callable[[Call, Operands, Tensor], Result]:
    if (
        call.chip.arch == "sm_90"
        and call.head_dim == call.head_dim_v == 128
        and call.lacks("causal", "grouped KV heads", "precision='fp8'") is None
        and not (INTERPRETED or _hopper_failed)
    ):
        try:
            from wavepair.paths.triton import hopper
        except (ImportError, AttributeError) as error:
            _give_up_hopper(error)
        else:
            return hopper.run
    return portable.run


def _give_up_hopper(error: Exception) -> None:
    """Gluon is experimental, and a later Triton may change it."""
    global _hopper_failed
    _hopper_failed = True
    _choose.cache_clear()
    ledger.say_once(f"using the portable Triton kernel, not the Hopper one: {error}")
