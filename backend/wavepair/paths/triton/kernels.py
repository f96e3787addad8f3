"""Gives a call to the kernel that suits it, and aligns its tensors."""

from functools import lru_cache
from typing import Protocol

from torch import Tensor

from wavepair.core import memory, stats
from wavepair.core.call import FP8_DTYPES, Call, Operands, Result, empty_output
from wavepair.core.plan import BuildError
from wavepair.paths.triton import portable
from wavepair.paths.triton.launch import CompileError
from wavepair.paths.triton.numerics import INTERPRETED

_hopper_failed = False


class Launcher(Protocol):
    """One kernel's launches for one `Call`."""

    name: str
    workspace_bytes: int

    def __call__(self, operands: Operands, out: Tensor) -> Result:
        """Every row of q, k, v and out is aligned."""


class Plan:
    cycles = None

    def __init__(self, call: Call, variant: str) -> None:
        self._call, self._launch = call, _launcher(call)
        self.kernel = f"{self._launch.name} {variant}"
        self.workspace_bytes = self._launch.workspace_bytes
        self._itemsizes = call.dtype.itemsize, call.kv_dtype.itemsize, call.kv_dtype.itemsize, 2

    def run(self, operands: Operands) -> Result:
        if _hopper_failed and self._launch.name == "hopper":
            raise BuildError("Triton cannot compile it")  # so that the call is routed again
        (q, k, v), out = operands[:3], empty_output(self._call, operands)
        addresses = q.data_ptr() | k.data_ptr() | v.data_ptr() | out.data_ptr()
        strides = q.stride(), k.stride(), v.stride(), out.stride()
        if addresses % memory.ALIGNMENT or not _keep_alignment(strides, self._itemsizes):
            operands = operands._replace(
                q=memory.aligned(q), k=memory.aligned(k), v=memory.aligned(v)
            )
            out = out if memory.is_aligned(out) else out.new_empty(out.shape)
        try:
            return self._launch(operands, out)
        except CompileError as error:
            if self._launch.name != "hopper":
                raise
            _give_up_hopper(error)
            if self._call.sparse:  # which the portable kernel would compute densely
                raise BuildError("Triton cannot compile it") from error
            return portable.Launcher(self._call)(operands, out)


@lru_cache(maxsize=4096)
def _keep_alignment(strides: tuple[tuple[int, ...], ...], itemsizes: tuple[int, ...]) -> bool:
    return all(map(memory.keeps_alignment, strides, itemsizes))


def _launcher(call: Call) -> Launcher:
    if suits_hopper(call):
        try:
            from wavepair.paths.triton import hopper
        except (ImportError, AttributeError) as error:
            _give_up_hopper(error)
        else:
            return hopper.Launcher(call)
    return portable.Launcher(call)


def suits_hopper(call: Call) -> bool:
    """It multiplies an FP8 cache as it is, so only if the caller has asked for 8-bit products."""
    return (
        call.chip.arch == "sm_90"
        and call.head_dim == call.head_dim_v == 128
        and call.softcap == 0
        and call.dtype not in FP8_DTYPES
        and (call.precision.reduced or call.kv_dtype not in FP8_DTYPES)
        and not (INTERPRETED or _hopper_failed)
    )


def _give_up_hopper(error: Exception) -> None:
    """Gluon is experimental, and a later Triton may change it."""
    global _hopper_failed
    _hopper_failed = True
    stats.warn_once(f"using the portable Triton kernel, not the Hopper one: {error}")
