"""The MODE register, after section 3.5 of the manuals. A wave may change only its FP16_OVFL bit."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import Cohort
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import Instruction
from cdnasim.semantics.registry import opcode

_FP16_OVFL = 23
_FIELD = re.compile(r"hwreg\(HW_REG_MODE(?:, (\d+), (\d+))?\)")  # the whole register if bare


@opcode("s_setreg_b32", "s_setreg_imm32_b32")
def _set_register(cohort: Cohort, instruction: Instruction) -> None:
    target, source = instruction.operands
    if not (field := _FIELD.fullmatch(target.text)):
        raise UnknownInstruction("of the hardware registers, only MODE is simulated")
    first, size = int(field[1] or 0), int(field[2] or 32)
    if others := set(range(first, first + size)) - {_FP16_OVFL}:
        raise UnknownInstruction(f"writing bit {min(others)} of MODE is not simulated")
    bits = cohort.read_scalar(source, np.uint32) & 1
    if bits.min() != bits.max():
        raise UnknownInstruction("waves that set different modes here are not simulated")
    cohort.saturates = bool(bits[0])


def overflows(result: NDArray, sources: Sequence[NDArray]) -> NDArray[np.bool_]:
    """Where finite sources gave an infinite result."""
    lanes = np.isinf(result)
    for source in sources:
        lanes = lanes & np.isfinite(source)
    return lanes


def rounded(cohort: Cohort, value: NDArray, dtype: type, sources: Sequence[NDArray]) -> NDArray:
    """`value` as `dtype`. Under FP16_OVFL an fp16 overflow saturates, and a true infinity stays."""
    result: NDArray = value.astype(dtype, copy=False)
    if cohort.saturates and dtype is np.float16:
        return saturated_overflow(result, sources)
    return result


def saturated_overflow(result: NDArray, sources: Sequence[NDArray]) -> NDArray:
    largest = np.copysign(np.finfo(result.dtype).max, result)
    return np.where(overflows(result, sources), largest, result)
