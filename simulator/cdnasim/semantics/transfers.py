"""How registers become the bytes of a memory access, and back."""

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import Cohort
from cdnasim.instruction import Operand
from cdnasim.memory import IDLE


def of_active_lanes(cohort: Cohort, addresses: NDArray) -> NDArray[np.int64]:
    return np.where(cohort.active, addresses.astype(np.int64, copy=False), IDLE)


def bytes_from(cohort: Cohort, operand: Operand, width: int, high_half: bool = False) -> NDArray:
    """[wave, lane, width]."""
    data = np.ascontiguousarray(cohort.registers(operand).transpose(1, 2, 0)).view(np.uint8)
    return data[..., 2 : 2 + width] if high_half else data[..., :width]


def bytes_into(cohort: Cohort, operand: Operand, data: NDArray, signed: bool = False) -> None:
    width = data.shape[-1]
    if width < 4:
        words = data.view(f"{'i' if signed else 'u'}{width}").astype(np.uint32)
    else:
        words = data.view(np.uint32)
    cohort.write_registers(operand, words.transpose(2, 0, 1))
