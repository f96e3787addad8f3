"""What FP8 kernels use on gfx950: scaled matrix products, and converts of bytes.

The layouts are those of section 7.2 of the CDNA4 manual. Where it gives only a figure,
AITER's v4 binaries are the evidence.
"""

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import Cohort
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import Instruction, Kind
from cdnasim.matrix_shapes import shape
from cdnasim.semantics import lanewise
from cdnasim.semantics.converts import write_eight_bit_floats, write_sixteen_bit_floats
from cdnasim.semantics.matrix import accumulate, factors, k_order
from cdnasim.semantics.numbers import block_scale, float_type, power_of_two, saturated
from cdnasim.semantics.registry import opcode

_SCALE_BLOCK = 32  # values of k that share a scale


@opcode(
    "v_mfma_scale_f32_16x16x128_f8f6f4",
    "v_mfma_scale_f32_32x32x64_f8f6f4",
    modifiers=["cbsz", "blgp", "op_sel", "op_sel_hi"],
)
def _scaled_multiply_add(cohort: Cohort, instruction: Instruction) -> None:
    rows, columns = factors(cohort, instruction)
    row_scales, column_scales = (_scales(cohort, instruction, n) for n in range(2))
    block_of = k_order(instruction.operands[1].count, *shape(instruction)[:2]) // _SCALE_BLOCK
    if all(np.array_equal(x, x[:, ::-1]) and x.shape[1] == 2 for x in (row_scales, column_scales)):
        block_of = np.zeros_like(block_of)  # the usual case, in half the time
    product = sum(
        (rows[:, block_of == block].transpose(0, 2, 1) @ columns[:, block_of == block])
        * (row_scales[:, block, :, None] * column_scales[:, block, None, :])
        for block in range(block_of.max() + 1)
    )
    accumulate(cohort, instruction, np.asarray(product))


def _scales(cohort: Cohort, instruction: Instruction, source: int) -> NDArray[np.float64]:
    """[wave, block of k, row or column]. Lane l gives the scale of block l // side."""
    operand = instruction.operands[4 + source]
    if operand.kind is not Kind.VECTOR:
        raise UnknownInstruction("only scales in vector registers are simulated")
    low, high = (instruction.modifiers.get(x, (0, 0))[source] for x in ("op_sel", "op_sel_hi"))
    codes = cohort.read(operand, np.uint32) >> 8 * (2 * high + low) & 0xFF
    return block_scale(codes).reshape(len(cohort.waves), -1, shape(instruction).side)


@opcode("v_cvt_pk_u8_f32")
def _insert_byte(cohort: Cohort, instruction: Instruction) -> None:
    """The manuals do not say how it rounds, so a launch chooses."""
    types = [np.float32, np.uint32, np.uint32]
    value, byte, old = lanewise.read_sources(cohort, instruction, types)
    code, shift = _whole(cohort, value, np.uint8), 8 * (byte & 3)
    cohort.write(instruction.operands[0], old & ~(np.uint32(0xFF) << shift) | code << shift)


@opcode("v_cvt_pknorm_u16_f32")
def _pack_fractions(cohort: Cohort, instruction: Instruction) -> None:
    """Nor do they for this one."""
    values = lanewise.read_sources(cohort, instruction, [np.float32] * 2)
    low, high = (_whole(cohort, x.astype(np.float64) * 0xFFFF, np.uint16) for x in values)
    cohort.write(instruction.operands[0], low | high << 16)


def _whole(cohort: Cohort, x: NDArray, dtype: type[np.generic]) -> NDArray[np.uint32]:
    return saturated(x if cohort.machine.converts_truncate else np.rint(x), dtype).astype(np.uint32)


@opcode("v_cvt_scalef32_pk_fp8_f32", "v_cvt_scalef32_pk_bf8_f32", modifiers=["op_sel"])
def _pack_scaled(cohort: Cohort, instruction: Instruction) -> None:
    """Divides by the power of two that the third source's exponent names."""
    *values, scale = lanewise.read_sources(cohort, instruction, [np.float32] * 3)
    divisor = power_of_two(scale)
    write_eight_bit_floats(cohort, instruction, [(x / divisor).astype(np.float32) for x in values])


@opcode(
    *(f"v_cvt_scalef32_pk_{to}_{of}" for to in ("f32", "f16", "bf16") for of in ("fp8", "bf8")),
    modifiers=["op_sel"],
)
def _unpack_scaled(cohort: Cohort, instruction: Instruction) -> None:
    """Multiplies by it."""
    word, scale = lanewise.read_sources(cohort, instruction, [np.uint32, np.float32])
    high_half, *others = instruction.modifiers.get("op_sel", (0,))
    if any(others):
        raise UnknownInstruction("op_sel is simulated only on the first source")
    dtype = float_type(cohort.machine.kernel.arch, instruction.opcode[-3:])
    codes = [(word >> 16 * high_half + 8 * n).astype(np.uint8) for n in range(2)]
    values = [x.view(dtype).astype(np.float64) * power_of_two(scale) for x in codes]
    if "16_" in instruction.opcode:
        write_sixteen_bit_floats(cohort, instruction, values)
    else:
        pair = lanewise.in_float_mode(cohort, np.stack(values).astype(np.float32))
        cohort.write_registers(instruction.operands[0], pair.view(np.uint32))
