"""Instructions that work on a pair of 32-bit values in each lane."""

import operator

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import Cohort
from cdnasim.instruction import Instruction, Kind
from cdnasim.semantics.lanewise import Function, in_float_mode
from cdnasim.semantics.numbers import fma
from cdnasim.semantics.registry import opcode

_FUNCTIONS: dict[str, Function] = {
    "v_pk_add_f32": operator.add,
    "v_pk_mul_f32": operator.mul,
    "v_pk_fma_f32": fma,
}


@opcode(*_FUNCTIONS, modifiers=["op_sel", "op_sel_hi", "neg_lo", "neg_hi"])
def _packed_arithmetic(cohort: Cohort, instruction: Instruction) -> None:
    modifiers, halves = instruction.modifiers, []
    for select, default, negate in (("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi")):
        sources = []
        for n in range(len(instruction.sources)):
            word = _word(cohort, instruction, n, modifiers.get(select, [default] * 3)[n])
            value = in_float_mode(cohort, word.view(np.float32))
            sources.append(-value if modifiers.get(negate, [0] * 3)[n] else value)
        halves.append(in_float_mode(cohort, _FUNCTIONS[instruction.opcode](*sources)))
    _write_pair(cohort, instruction, halves)


@opcode("v_pk_mov_b32", modifiers=["op_sel", "op_sel_hi"])
def _packed_move(cohort: Cohort, instruction: Instruction) -> None:
    select = instruction.modifiers.get("op_sel", (0, 0))
    _write_pair(cohort, instruction, [_word(cohort, instruction, n, select[n]) for n in range(2)])


def _word(cohort: Cohort, instruction: Instruction, source: int, half: int) -> NDArray[np.uint32]:
    operand = instruction.sources[source]
    if operand.kind is Kind.VECTOR:
        return cohort.vector[operand.index + half]
    if isinstance(operand.value, float):  # an inline float fills only the low half
        return cohort.read(operand, np.uint32) * np.uint32(1 - half)
    return (cohort.read(operand, np.uint64) >> np.uint64(32 * half)).astype(np.uint32)


def _write_pair(cohort: Cohort, instruction: Instruction, halves: list[NDArray]) -> None:
    pair = np.stack(np.broadcast_arrays(*halves))
    cohort.write_registers(instruction.operands[0], pair.view(np.uint32))
