"""Dot products of two pairs of 16-bit floats, added to an fp32."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import Cohort
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import Instruction, Operand
from cdnasim.semantics.numbers import float_type, flush_denormals
from cdnasim.semantics.registry import opcode


@opcode(*(f"v_dot2{c}_f32_{name}" for c in ("", "c") for name in ("bf16", "f16")))
def _dot_product(cohort: Cohort, instruction: Instruction) -> None:
    """Denormal inputs and results are flushed, whatever the mode. An MFMA keeps them."""
    destination, a, b, *addend = instruction.operands
    if any(x.negate or x.absolute for x in instruction.operands):
        raise UnknownInstruction("input modifiers are not simulated on a dot product")
    dtype = float_type(cohort.machine.kernel.arch, instruction.opcode.split("_")[-1])
    low, high = (_half(cohort, a, n, dtype) * _half(cohort, b, n, dtype) for n in range(2))
    old = flush_denormals(cohort.read(addend[0] if addend else destination, np.float32))
    cohort.write(destination, flush_denormals((low + high + old).astype(np.float32)))


def _half(cohort: Cohort, operand: Operand, high: int, dtype: type) -> NDArray[np.float64]:
    if isinstance(operand.value, float):
        raise UnknownInstruction("which halves an inline float fills here is unspecified")
    codes = (cohort.read(operand, np.uint32) >> 16 * high).astype(np.uint16)
    value = codes.view(dtype).astype(np.float64)
    return value * ~(np.abs(value) < float(ml_dtypes.finfo(dtype).tiny))
