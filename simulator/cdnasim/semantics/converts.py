"""Conversions between number formats."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import Cohort
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import Instruction
from cdnasim.semantics import lanewise, mode
from cdnasim.semantics.lanewise import define
from cdnasim.semantics.numbers import float_type, saturated
from cdnasim.semantics.registry import opcode


def _half_toward_zero(x: NDArray) -> NDArray[np.float16]:
    nearest = x.astype(np.float16)
    return (nearest.view(np.uint16) - (np.abs(nearest) > np.abs(x))).view(np.float16)


def _pair(low: NDArray, high: NDArray, dtype: type) -> NDArray:
    size = np.dtype(dtype).itemsize
    low, high = (x.astype(dtype).view(f"u{size}").astype(np.uint32) for x in (low, high))
    return low | high << 8 * size


define("v_cvt_f32_u32", "f32 u32", np.asarray)
define("v_cvt_f32_i32", "f32 i32", np.asarray)
define("v_cvt_f32_f16", "f32 f16", np.asarray)
define("v_cvt_f16_f32", "f16 f32", np.asarray)
define("v_cvt_u32_f32", "u32 f32", lambda x: saturated(x, np.uint32))
define("v_cvt_i32_f32", "i32 f32", lambda x: saturated(x, np.int32))
define("v_cvt_f16_u16", "f16 u16", np.asarray)
define("v_cvt_f16_i16", "f16 i16", np.asarray)
define("v_cvt_u16_f16", "u16 f16", lambda x: saturated(x, np.uint16))
define("v_cvt_i16_f16", "i16 f16", lambda x: saturated(x, np.int16))
define(
    "v_cvt_pkrtz_f16_f32",
    "b32 f32 f32",
    lambda a, b: _pair(_half_toward_zero(a), _half_toward_zero(b), np.float16),
)
define("v_pack_b32_f16", "b32 f16 f16", lambda a, b: _pair(a, b, np.float16))
for _byte in range(4):
    define(f"v_cvt_f32_ubyte{_byte}", "f32 u32", lambda x, n=_byte: x >> 8 * n & 0xFF)


@opcode("v_cvt_pk_bf16_f32", "v_cvt_pk_f16_f32")
def _pack_sixteen_bit_floats(cohort: Cohort, instruction: Instruction) -> None:
    values = lanewise.read_sources(cohort, instruction, [np.float32] * 2)
    write_sixteen_bit_floats(cohort, instruction, values)


def write_sixteen_bit_floats(
    cohort: Cohort, instruction: Instruction, values: list[NDArray]
) -> None:
    dtype = float_type(cohort.machine.kernel.arch, instruction.opcode.split("_")[-2])
    results = [mode.rounded(cohort, x, dtype, [x]) for x in values]
    for result, x in zip(results, values, strict=True):
        if cohort.saturates and (mode.overflows(result, [x]) & cohort.active).any():
            raise UnknownInstruction("whether MODE.FP16_OVFL saturates bf16 is unspecified")
    cohort.write(instruction.operands[0], _pair(results[0], results[1], dtype))


@opcode("v_cvt_pk_fp8_f32", "v_cvt_pk_bf8_f32", modifiers=["op_sel"])
def _pack_eight_bit_floats(cohort: Cohort, instruction: Instruction) -> None:
    values = lanewise.read_sources(cohort, instruction, [np.float32] * 2)
    write_eight_bit_floats(cohort, instruction, values)


def write_eight_bit_floats(cohort: Cohort, instruction: Instruction, values: list[NDArray]) -> None:
    kernel, destination = cohort.machine.kernel, instruction.operands[0]
    dtype = float_type(kernel.arch, instruction.opcode.split("_")[-2])
    if cohort.saturates:
        largest = float(ml_dtypes.finfo(dtype).max)
        values = [np.clip(x, -largest, largest) for x in values]
    high_half = instruction.modifiers.get("op_sel", (0,))[-1]
    lanewise.write_half(cohort, destination, _pair(values[0], values[1], dtype), high_half)


@opcode(
    *(f"v_cvt_{packed}f32_{name}" for packed in ("", "pk_") for name in ("fp8", "bf8")),
    modifiers=["src0_sel"],
)
def _unpack_eight_bit_floats(cohort: Cohort, instruction: Instruction) -> None:
    dtype = float_type(cohort.machine.kernel.arch, instruction.opcode[-3:])
    (word,) = lanewise.read_sources(cohort, instruction, [np.uint32])
    destination = instruction.operands[0]
    codes = np.stack([(word >> 8 * n).astype(np.uint8) for n in range(destination.count)])
    cohort.write_registers(destination, codes.view(dtype).astype(np.float32).view(np.uint32))
