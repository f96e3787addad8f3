"""gfx950's converts to and from FP6, BF6 and FP4, after section 7.3 of the CDNA4 manual.

Each divides or multiplies by the power of two that its last source's exponent names. Narrowing
rounds to nearest even and saturates.
"""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import Cohort
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import Instruction, Kind
from cdnasim.semantics import lanewise, mode
from cdnasim.semantics.numbers import float_type, format_bits, packed, power_of_two, unpacked
from cdnasim.semantics.registry import opcode

_WIDE = ("f32", "f16", "bf16")
_SIX_BIT = ("fp6", "bf6")


@opcode(*(f"v_cvt_scalef32_pk_fp4_{name}" for name in _WIDE), modifiers=["op_sel"])
def _pack_two(cohort: Cohort, instruction: Instruction) -> None:
    """Into the byte that the last two bits of `op_sel` number."""
    *of_sources, low, high = instruction.modifiers.get("op_sel", (0, 0))
    if any(of_sources):
        raise UnknownInstruction("op_sel is simulated only on the destination")
    first, second = _narrowed(cohort, instruction).astype(np.uint32)
    destination, shift = instruction.operands[0], 8 * (2 * high + low)
    old = cohort.read(destination, np.uint32) & ~np.uint32(0xFF << shift)
    cohort.write(destination, old | (first | second << 4) << shift)


@opcode(*(f"v_cvt_scalef32_2xpk16_{name}_f32" for name in _SIX_BIT))
@opcode(*(f"v_cvt_scalef32_pk32_{to}_{of}" for to in _SIX_BIT for of in ("f16", "bf16")))
def _pack_thirty_two(cohort: Cohort, instruction: Instruction) -> None:
    _require_apart(instruction)
    cohort.write_registers(instruction.operands[0], packed(_narrowed(cohort, instruction), 6))


@opcode(*(f"v_cvt_scalef32_pk_{name}_fp4" for name in _WIDE), modifiers=["op_sel"])
@opcode(*(f"v_cvt_scalef32_pk32_{to}_{of}" for to in _WIDE for of in _SIX_BIT))
def _unpack(cohort: Cohort, instruction: Instruction) -> None:
    """FP4 comes from the byte that the first two bits of `op_sel` number."""
    values, to = _values(cohort, instruction), instruction.opcode.split("_")[-2]
    if instruction.opcode.endswith("fp4"):
        low, high, *_ = instruction.modifiers.get("op_sel", (0, 0))
        values = values[2 * (2 * high + low) :][:2]
    else:
        _require_apart(instruction)
    values = values * _scale(cohort, instruction)
    if to == "f32":
        words = lanewise.in_float_mode(cohort, values.astype(np.float32)).view(np.uint32)
    else:
        dtype = float_type(cohort.machine.kernel.arch, to)
        words = packed(mode.rounded(cohort, values, dtype, [values]).view(np.uint16), 16)
    cohort.write_registers(instruction.operands[0], words)


def _narrowed(cohort: Cohort, instruction: Instruction) -> NDArray[np.uint8]:
    dtype = float_type(cohort.machine.kernel.arch, instruction.opcode.split("_")[-2])
    values = _values(cohort, instruction) / _scale(cohort, instruction)
    if (np.isnan(values) & cohort.active).any():
        raise UnknownInstruction("these formats have no NaN, and what it becomes is unspecified")
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(values, -largest, largest).astype(dtype).view(np.uint8)


def _values(cohort: Cohort, instruction: Instruction) -> NDArray[np.float64]:
    """[item, wave, lane]. The items of two sources alternate."""
    name, sources = instruction.opcode.split("_")[-1], instruction.sources[:-1]
    if any(source.kind is not Kind.VECTOR for source in sources):
        raise UnknownInstruction("only values in vector registers are simulated")
    if name == "f32":
        items = [lanewise.modified(cohort, x, cohort.registers(x).view("f4")) for x in sources]
        return np.stack(items, axis=1).reshape(-1, *items[0].shape[1:]).astype(np.float64)
    (source,) = sources
    if source.negate or source.absolute:
        raise UnknownInstruction("input modifiers are simulated only on fp32")
    codes = unpacked(cohort.registers(source), format_bits(name))
    return codes.view(float_type(cohort.machine.kernel.arch, name)).astype(np.float64)


def _scale(cohort: Cohort, instruction: Instruction) -> NDArray[np.float64]:
    return power_of_two(cohort.read(instruction.sources[-1], np.float32))


def _require_apart(instruction: Instruction) -> None:
    """clang 22 breaks this rule for the converts from fp32 (LLVM PR 188809)."""
    if instruction.writes & instruction.reads:
        raise UnknownInstruction("this convert takes several passes, so it must not overlap itself")
