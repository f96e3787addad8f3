"""Dense matrix multiply-adds with one block, in the layouts of section 7.1 of the manuals.

Products are summed in fp32 in an unspecified order, as they are on the hardware.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import LANES, Cohort
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import Instruction, Kind, Operand
from cdnasim.matrix_shapes import addend_of, shape
from cdnasim.semantics import mode
from cdnasim.semantics.numbers import float_type, format_bits, saturated, unpacked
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
_INTEGER = [f"v_mfma_i32_{size}_i8" for size in ("16x16x32", "32x32x16", "16x16x64", "32x32x32")]


@opcode(*_SIXTEEN_BIT, *_EIGHT_BIT, *_INTEGER)
@opcode("v_mfma_f32_16x16x128_f8f6f4", "v_mfma_f32_32x32x64_f8f6f4", modifiers=["cbsz", "blgp"])
def _multiply_add(cohort: Cohort, instruction: Instruction) -> None:
    rows, columns = factors(cohort, instruction)
    product = rows.transpose(0, 2, 1) @ columns
    if cohort.saturates and not np.isfinite(product).all():  # to tell overflow from infinity
        product = rows.transpose(0, 2, 1).astype(np.float64) @ columns
    accumulate(cohort, instruction, product)


def factors(cohort: Cohort, instruction: Instruction) -> tuple[NDArray, NDArray]:
    """Both in A's order of k."""
    side, depth, a_format, b_format, _ = shape(instruction)
    a, b = instruction.operands[1:3]
    rows, columns = factor(cohort, a, a_format, side), factor(cohort, b, b_format, side)
    if a.count != b.count:
        a_order, b_order = (k_order(x.count, side, depth) for x in (a, b))
        columns = columns[:, b_order.argsort()[a_order]]
    return rows, columns


@cache
def k_order(registers: int, side: int, depth: int) -> NDArray:
    """The k at each place in `factor`'s order. A lane holds one run of k, or two in 8 registers."""
    groups = LANES // side
    run = depth // groups // (2 if registers == 8 else 1)
    item, group = np.divmod(np.arange(depth), groups)
    return (item // run * groups + group) * run + item % run


def factor(cohort: Cohort, operand: Operand, format_name: str, side: int) -> NDArray[np.float32]:
    """A or B as [wave, k, row or column]. Lane l holds row or column l % side.

    k is ordered by (register, item in the register, l // side). That is not the manuals' order,
    but factors of one width share it, so their product is the same.
    """
    waves = len(cohort.waves)
    words = cohort.registers(operand).transpose(1, 0, 2)
    if format_name == "bf16":
        items = np.empty((waves, operand.count, 2, LANES), np.uint32)
        np.left_shift(words, 16, out=items[:, :, 0])
        np.bitwise_and(words, 0xFFFF0000, out=items[:, :, 1])
        return items.view(np.float32).reshape(waves, -1, side)
    values = _values(cohort.machine.kernel.arch, format_name)
    if (bits := format_bits(format_name)) < 8:
        codes = unpacked(cohort.registers(operand), bits).swapaxes(0, 1)
        return values.take(codes).reshape(waves, -1, side)
    codes = words[..., None].view(np.min_scalar_type(len(values) - 1))
    return values.take(codes.transpose(0, 1, 3, 2)).reshape(waves, -1, side)


def accumulate(cohort: Cohort, instruction: Instruction, product: NDArray) -> None:
    """Writes product + addend to every lane: matrix instructions ignore EXEC.

    Under MODE.FP16_OVFL they saturate an fp32 or int32 overflow, despite the bit's name.

    Register r of lane l holds column l % side of row 4 * (r // 4 * 64 / side + l // side) + r % 4.
    """
    destination, addend = instruction.operands[0], addend_of(instruction)
    # The manuals omit this. LLVM's VOP3PInstructions.td states it, and that A and B may overlap.
    if destination.count > 4 and destination.mask & addend.mask not in (0, destination.mask):
        raise UnknownInstruction("a result this wide must cover all of its addend, or none")
    waves, side, _ = product.shape
    by_register = product.reshape(waves, -1, LANES // side, 4, side).transpose(1, 3, 0, 2, 4)
    dtype = np.int32 if "_i32_" in instruction.opcode else np.float32
    if addend.kind is Kind.VECTOR:
        old = cohort.registers(addend).view(dtype).reshape(by_register.shape)
    else:
        old = cohort.read_scalar(addend, dtype)
    new = cohort.registers(destination).view(dtype).reshape(by_register.shape)
    if dtype is np.int32:  # the product is under 2 ** 24, so fp32 held it exactly
        total = by_register.astype(np.int64) + old
        new[...] = saturated(total, dtype) if cohort.saturates else total.astype(dtype)
    elif cohort.saturates:
        total = (by_register + old).astype(np.float32, copy=False)
        new[...] = mode.saturated_overflow(total, [by_register, old])
    else:
        np.add(by_register, old, out=new)


@cache
def _values(arch: str, format_name: str) -> NDArray[np.float32]:
    """The value of every code of a narrow format."""
    dtype = np.int8 if format_name == "i8" else float_type(arch, format_name)
    size = np.dtype(dtype).itemsize
    return np.arange(1 << 8 * size).astype(f"u{size}").view(dtype).astype(np.float32)
