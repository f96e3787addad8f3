"""What every per-lane instruction shares: operand modifiers, SDWA, DPP and denormal flushing."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import Cohort
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import Instruction, Operand
from cdnasim.semantics import dpp, mode
from cdnasim.semantics.numbers import TYPES, flush_denormals, saturated
from cdnasim.semantics.registry import opcode

Function = Callable[..., NDArray]

SDWA_MODIFIERS = ("src0_sel", "src1_sel", "dst_sel", "dst_unused")
MODIFIERS = (*SDWA_MODIFIERS, *dpp.MODIFIERS)
_SATURATES = re.compile(r"v_(add|sub|subrev)_[iu]\d+")
_FIELDS = {f"BYTE_{n}": (8 * n, 8) for n in range(4)} | {"WORD_0": (0, 16), "WORD_1": (16, 16)}


def define(name: str, signature: str, function: Function) -> None:
    """`signature` gives the result's type, then the sources'."""
    result_type, *source_types = (TYPES[word] for word in signature.split())

    can_clamp = signature.startswith("f") or _SATURATES.fullmatch(name)

    @opcode(name, modifiers=(*MODIFIERS, "clamp") if can_clamp else MODIFIERS)
    def execute(cohort: Cohort, instruction: Instruction) -> None:
        values = read_sources(cohort, instruction, source_types)
        if "clamp" in instruction.modifiers and np.issubdtype(result_type, np.integer):
            exact = function(*(value.astype(np.int64) for value in values))
            write_result(cohort, instruction, saturated(exact, result_type))
            return
        result = mode.rounded(cohort, function(*values), result_type, values)
        write_result(cohort, instruction, result)


def read_sources(cohort: Cohort, instruction: Instruction, types: Sequence[type]) -> list[NDArray]:
    values = []
    for position, (operand, dtype) in enumerate(zip(instruction.sources, types, strict=False)):
        field = instruction.modifiers.get(f"src{position}_sel", "DWORD")
        if field == "DWORD":
            value = cohort.read(operand, dtype)
        else:
            value = _read_field(cohort.read(operand, np.uint32), field, operand.sign_extend, dtype)
        if position == 0 and instruction.encoding == "dpp":
            value = dpp.gather(cohort, instruction, value)
        values.append(modified(cohort, operand, value))
    return values


def modified(cohort: Cohort, operand: Operand, value: NDArray) -> NDArray:
    if operand.absolute or operand.negate:
        bits = value.view(f"u{value.itemsize}")
        sign = bits.dtype.type(1 << (8 * value.itemsize - 1))
        bits = bits & ~sign if operand.absolute else bits
        value = (bits ^ sign if operand.negate else bits).view(value.dtype)
    return in_float_mode(cohort, value)


def in_float_mode(cohort: Cohort, value: NDArray) -> NDArray:
    flush = cohort.machine.kernel.flushes_denormals and value.dtype == np.float32
    return flush_denormals(value) if flush else value


def write_result(cohort: Cohort, instruction: Instruction, result: NDArray) -> None:
    destination, result = instruction.operands[0], in_float_mode(cohort, result)
    if "clamp" in instruction.modifiers and result.dtype.kind == "f":
        nan = 0 if cohort.machine.kernel.clamps_nan_to_zero else result
        result = np.where(result != result, nan, np.clip(result, 0, 1))
    if instruction.modifiers.get("dst_sel", "DWORD") != "DWORD":
        result = _placed_in_field(result, cohort.read(destination, np.uint32), instruction)
    only = dpp.written_lanes(cohort, instruction) if instruction.encoding == "dpp" else None
    cohort.write(destination, result, only)


def write_half(cohort: Cohort, destination: Operand, value: NDArray, high: bool) -> None:
    """Writes a 16-bit value to one half of a register, and keeps the other."""
    new, old = (
        value.view(f"u{value.itemsize}").astype(np.uint32),
        cohort.read(destination, np.uint32),
    )
    cohort.write(destination, old & 0xFFFF | new << 16 if high else old & 0xFFFF0000 | new)


def _read_field(word: NDArray, field: str, signed: bool, dtype: type) -> NDArray:
    offset, bits = _FIELDS[field]
    narrow = (word >> offset).astype(f"{'i' if signed else 'u'}{bits // 8}")
    return narrow.astype(f"u{np.dtype(dtype).itemsize}").view(dtype)


def _placed_in_field(result: NDArray, old: NDArray, instruction: Instruction) -> NDArray:
    offset, bits = _FIELDS[instruction.modifiers["dst_sel"]]
    mask = np.uint32(((1 << bits) - 1) << offset)
    placed = result.view(f"u{result.itemsize}").astype(np.uint32) << offset & mask
    unused = instruction.modifiers["dst_unused"]
    if unused not in ("UNUSED_PAD", "UNUSED_PRESERVE"):
        raise UnknownInstruction(f"dst_unused:{unused} is not simulated")
    return placed if unused == "UNUSED_PAD" else placed | old & ~mask
