"""Instructions whose `op_sel` picks 16-bit halves of registers."""

import operator

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import Cohort
from cdnasim.instruction import Instruction, Operand
from cdnasim.semantics import lanewise, mode, numbers
from cdnasim.semantics.lanewise import Function
from cdnasim.semantics.numbers import TYPES, float_extreme, fma, fma_to_odd, shift_left, shift_right
from cdnasim.semantics.registry import opcode

_PACKED: dict[str, Function] = {
    "v_pk_add_f16": operator.add,
    "v_pk_mul_f16": operator.mul,
    "v_pk_fma_f16": fma_to_odd,
    "v_pk_add_u16": operator.add,
    "v_pk_sub_i16": operator.sub,
    "v_pk_mul_lo_u16": operator.mul,
    "v_pk_mad_u16": lambda a, b, c: a * b + c,
    "v_pk_lshlrev_b16": lambda n, x: shift_left(x, n),
    "v_pk_lshrrev_b16": lambda n, x: shift_right(x, n),
    "v_pk_ashrrev_i16": lambda n, x: shift_right(x, n),
    **{f"v_pk_min_{sign}16": np.minimum for sign in "iu"},
    **{f"v_pk_max_{sign}16": np.maximum for sign in "iu"},
}
_SINGLE: dict[str, Function] = {
    "v_fma_f16": fma_to_odd,
    "v_mad_u16": lambda a, b, c: a * b + c,
    **{f"v_{name}_{s}16": pick for name, pick in numbers.PICKS_OF_THREE.items() for s in "iu"},
}
_SELECTS = ("op_sel", "op_sel_hi")


@opcode(*(name for name in _PACKED if "f16" not in name), modifiers=_SELECTS)
@opcode(
    *(name for name in _PACKED if "f16" in name),
    "v_pk_min_f16",
    "v_pk_max_f16",
    modifiers=(*_SELECTS, "neg_lo", "neg_hi"),
)
def _packed(cohort: Cohort, instruction: Instruction) -> None:
    name, modifiers, halves = instruction.opcode, instruction.modifiers, []
    dtype = TYPES[name[-3:]]
    for select, default, negate in (("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi")):
        values = []
        for n, operand in enumerate(instruction.sources):
            value = _half(cohort, operand, modifiers.get(select, [default] * 3)[n], dtype)
            values.append(-value if modifiers.get(negate, [0] * 3)[n] else value)
        if name in _PACKED:
            result = _PACKED[name](*values)
        else:
            signalling = cohort.machine.kernel.propagates_signalling_nans
            result = float_extreme(values[0], values[1], "max" in name, signalling)
        halves.append(mode.rounded(cohort, result, dtype, values).view(np.uint16).astype(np.uint32))
    cohort.write(instruction.operands[0], halves[0] | halves[1] << 16)


@opcode(*_SINGLE, modifiers=["op_sel"])
@opcode("v_add_i16", "v_sub_i16", modifiers=["op_sel", "clamp"])
@opcode("v_bitop3_b16", modifiers=["op_sel", "bitop3"])
def _into_one_half(cohort: Cohort, instruction: Instruction) -> None:
    """Unlike the older 16-bit opcodes, these keep the other half of the destination."""
    name, modifiers = instruction.opcode, instruction.modifiers
    dtype, select = TYPES[name[-3:]], modifiers.get("op_sel", [0] * 4)
    a, b, *c = (
        lanewise.modified(cohort, operand, _half(cohort, operand, high, dtype))
        for operand, high in zip(instruction.sources, select, strict=False)
    )
    if name in _SINGLE:
        result = _SINGLE[name](a, b, *c)
    elif name == "v_bitop3_b16":
        result = numbers.truth_table(modifiers.get("bitop3", 0), a, b, *c)
    else:
        exact = (np.add if name == "v_add_i16" else np.subtract)(a, b, dtype=np.int32)
        result = numbers.saturated(exact, dtype) if "clamp" in modifiers else exact
    result = mode.rounded(cohort, result, dtype, [a, b, *c])
    lanewise.write_half(cohort, instruction.operands[0], result, select[-1])


@opcode("v_fma_mix_f32", "v_fma_mixlo_f16", "v_fma_mixhi_f16", modifiers=_SELECTS)
def _mixed_multiply_add(cohort: Cohort, instruction: Instruction) -> None:
    """`op_sel_hi` marks the sources that are fp16."""
    highs, narrows = (instruction.modifiers.get(name, [0] * 3) for name in _SELECTS)
    values = []
    for operand, high, narrow in zip(instruction.sources, highs, narrows, strict=True):
        value = (
            _half(cohort, operand, high, np.float16) if narrow else cohort.read(operand, np.float32)
        )
        values.append(lanewise.modified(cohort, operand, value))
    result = fma(*values)
    if instruction.opcode == "v_fma_mix_f32":
        lanewise.write_result(cohort, instruction, result)
    else:
        high = instruction.opcode == "v_fma_mixhi_f16"
        result = mode.rounded(cohort, result, np.float16, values)
        lanewise.write_half(cohort, instruction.operands[0], result, high)


def _half(cohort: Cohort, operand: Operand, high: int, dtype: type) -> NDArray:
    if isinstance(operand.value, float) and dtype is np.float16:  # it fills only the low half
        return (cohort.read(operand, dtype).view(np.uint16) * np.uint16(1 - high)).view(dtype)
    return (cohort.read(operand, np.uint32) >> 16 * high).astype(np.uint16).view(dtype)
