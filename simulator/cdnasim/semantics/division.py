"""The steps that the compiler puts around Newton's iteration to divide fp32 exactly.

The manuals' pseudocode, followed to the letter, misses quotients near the ends of the range: it
has one direction for each scaling where two are needed. These steps take the direction that makes
the compiler's sequence give the IEEE quotient, as it does on hardware.
"""

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import Cohort
from cdnasim.instruction import VCC, Instruction, Kind, Operand
from cdnasim.semantics import lanewise
from cdnasim.semantics.numbers import SMALLEST_NORMAL, fma_to_odd
from cdnasim.semantics.registry import opcode


def _exponent(x: NDArray[np.float32]) -> NDArray[np.int32]:
    return x.view(np.int32) >> 23 & 0xFF


@opcode("v_div_scale_f32")
def _scale(cohort: Cohort, instruction: Instruction) -> None:
    x, denominator, numerator = lanewise.read_sources(cohort, instruction, [np.float32] * 3)
    size = np.abs(denominator.astype(np.float64))
    tiny_reciprocal = 1 / size < SMALLEST_NORMAL
    tiny_quotient = np.abs(numerator) / size < SMALLEST_NORMAL
    cases = [  # the first that holds: the power of two to apply, and whether the quotient changes
        (_exponent(numerator) - _exponent(denominator) >= 96, 64 * (x == denominator), True),
        (size < SMALLEST_NORMAL, 64, False),
        (tiny_reciprocal & tiny_quotient, -64 * (x == denominator), True),
        (tiny_reciprocal, -64, False),
        (tiny_quotient, 64 * (x == numerator), True),
        (_exponent(numerator) <= 23, 64, False),
    ]
    conditions, powers, changes = zip(*cases, strict=True)
    has_zero = (numerator == 0) | (denominator == 0)
    scaled = np.where(has_zero, np.float32(np.nan), np.ldexp(x, np.select(conditions, powers)))
    lanewise.write_result(cohort, instruction, scaled)
    cohort.write_mask(instruction.operands[1], np.select(conditions, changes, False) & ~has_zero)


@opcode("v_div_fmas_f32")
def _last_step(cohort: Cohort, instruction: Instruction) -> None:
    a, b, quotient = lanewise.read_sources(cohort, instruction, [np.float32] * 3)
    was_scaled = cohort.read_mask(Operand(Kind.SCALAR, "vcc", VCC, 2))
    power = np.where(_exponent(quotient) > 127, 64, -64) * was_scaled
    result = np.ldexp(fma_to_odd(a, b, quotient), power)
    lanewise.write_result(cohort, instruction, result.astype(np.float32))


@opcode("v_div_fixup_f32")
def _fix_up(cohort: Cohort, instruction: Instruction) -> None:
    quotient, denominator, numerator = lanewise.read_sources(cohort, instruction, [np.float32] * 3)
    ordinary = (
        np.isfinite(numerator) & np.isfinite(denominator) & (numerator != 0) & (denominator != 0)
    )
    size = np.where(np.isfinite(quotient), np.abs(quotient), np.float32(np.inf))
    size = np.where(_exponent(numerator) - _exponent(denominator) < -150, np.float32(0), size)
    signed = np.where(np.signbit(numerator) != np.signbit(denominator), -size, size)
    lanewise.write_result(cohort, instruction, np.where(ordinary, signed, numerator / denominator))
