"""Dense matrix multiply-adds with one block, in the layouts of section 7.1 of the manuals.

Products are summed in fp32 in an unspecified order, as they are on the hardware.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import LANES, Cohort
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import Instruction, Kind, Operand
from cdnasim.matrix_shapes import shape
from cdnasim.semantics import mode
from cdnasim.semantics.numbers import float_type
from cdnasim.semantics.registry import opcode

_SIXTEEN_BIT = [
    f"v_mfma_f32_{size}_{name}"
    for size in ("16x16x16", "32x32x8", "16x16x32", "32x32x16")
    for name in ("bf16", "f16")
]
_EIGHT_BIT = [
    f"v_mfma_f32_{size}_{a}_{b}"
    for size in ("16x16x32", "32x32x16")
    for a in ("fp8", "bf8")
    for b in ("fp8", "bf8")
]


@opcode(*_SIXTEEN_BIT, *_EIGHT_BIT)
@opcode("v_mfma_f32_16x16x128_f8f6f4", "v_mfma_f32_32x32x64_f8f6f4", modifiers=["cbsz", "blgp"])
def _multiply_add(cohort: Cohort, instruction: Instruction) -> None:
    destination, _, _, addend = instruction.operands
    rows, columns = factors(cohort, instruction)
    product = rows.transpose(0, 2, 1) @ columns
    if cohort.saturates and not np.isfinite(product).all():  # to tell overflow from infinity
        product = rows.transpose(0, 2, 1).astype(np.float64) @ columns
    accumulate(cohort, destination, addend, product)


def factors(cohort: Cohort, instruction: Instruction) -> tuple[NDArray, NDArray]:
    side, _, a_format, b_format, _ = shape(instruction)
    a, b = instruction.operands[1:3]
    return factor(cohort, a, a_format, side), factor(cohort, b, b_format, side)


def factor(cohort: Cohort, operand: Operand, format_name: str, side: int) -> NDArray[np.float32]:
    """A or B as [wave, k, row or column]. Lane l holds row or column l % side.

    k is ordered by (register, item in the register, l // side). That is not the manuals' order,
    but A and B share it, so the product is the same.
    """
    waves = len(cohort.waves)
    words = cohort.registers(operand).transpose(1, 0, 2)
    if format_name == "bf16":
        items = np.empty((waves, operand.count, 2, LANES), np.uint32)
        np.left_shift(words, 16, out=items[:, :, 0])
        np.bitwise_and(words, 0xFFFF0000, out=items[:, :, 1])
        return items.view(np.float32).reshape(waves, -1, side)
    values = _values(cohort.machine.kernel.arch, format_name)
    codes = words[..., None].view(np.min_scalar_type(len(values) - 1))
    return values.take(codes.transpose(0, 1, 3, 2)).reshape(waves, -1, side)


def accumulate(cohort: Cohort, destination: Operand, addend: Operand, product: NDArray) -> None:
    """Writes product + addend to every lane: matrix instructions ignore EXEC.

    Under MODE.FP16_OVFL they saturate an fp32 overflow, despite the bit's name.

    Register r of lane l holds column l % side of row 4 * (r // 4 * 64 / side + l // side) + r % 4.
    """
    # The manuals omit this. LLVM's VOP3PInstructions.td states it, and that A and B may overlap.
    if destination.count > 4 and destination.mask & addend.mask not in (0, destination.mask):
        raise UnknownInstruction("a result this wide must cover all of its addend, or none")
    waves, side, _ = product.shape
    by_register = product.reshape(waves, -1, LANES // side, 4, side).transpose(1, 3, 0, 2, 4)
    if addend.kind is Kind.VECTOR:
        old = cohort.registers(addend).view(np.float32).reshape(by_register.shape)
    else:
        old = cohort.read_scalar(addend, np.float32)
    new = cohort.registers(destination).view(np.float32).reshape(by_register.shape)
    if cohort.saturates:
        total = (by_register + old).astype(np.float32, copy=False)
        new[...] = mode.saturated_overflow(total, [by_register, old])
    else:
        np.add(by_register, old, out=new)


@cache
def _values(arch: str, format_name: str) -> NDArray[np.float32]:
    """The value of every code of a narrow float."""
    dtype = float_type(arch, format_name)
    size = np.dtype(dtype).itemsize
    return np.arange(1 << 8 * size).astype(f"u{size}").view(dtype).astype(np.float32)
