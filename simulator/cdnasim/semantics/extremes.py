"""The least, greatest and middle of floats."""

from functools import partial, reduce

import numpy as np

from cdnasim.cohort import Cohort
from cdnasim.instruction import Instruction
from cdnasim.semantics import lanewise
from cdnasim.semantics.numbers import TYPES, float_extreme
from cdnasim.semantics.registry import opcode

_MODIFIERS = (*lanewise.MODIFIERS, "clamp")


@opcode(*(f"v_{name}_f32" for name in ("min", "max", "min3", "max3")), modifiers=_MODIFIERS)
@opcode("v_min_f16", "v_max_f16", modifiers=_MODIFIERS)
def _ignoring_nans(cohort: Cohort, instruction: Instruction) -> None:
    values = lanewise.read_sources(cohort, instruction, [TYPES[instruction.opcode[-3:]]] * 3)
    signalling = cohort.machine.kernel.propagates_signalling_nans
    pick = partial(float_extreme, greatest="max" in instruction.opcode, signalling=signalling)
    lanewise.write_result(cohort, instruction, reduce(pick, values))


@opcode("v_minimum3_f32", "v_maximum3_f32")
def _keeping_nans(cohort: Cohort, instruction: Instruction) -> None:
    a, b, c = lanewise.read_sources(cohort, instruction, [np.float32] * 3)
    pick = partial(float_extreme, greatest="max" in instruction.opcode, signalling=False)
    any_nan = (a != a) | (b != b) | (c != c)
    lanewise.write_result(cohort, instruction, np.where(any_nan, a + b + c, pick(pick(a, b), c)))


@opcode("v_med3_f32", modifiers=["clamp"])
def _median(cohort: Cohort, instruction: Instruction) -> None:
    """The least, if any is NaN."""
    a, b, c = lanewise.read_sources(cohort, instruction, [np.float32] * 3)
    pick = partial(float_extreme, signalling=cohort.machine.kernel.propagates_signalling_nans)
    low, high = partial(pick, greatest=False), partial(pick, greatest=True)
    top = high(high(a, b), c)
    middle = np.where(top == a, high(b, c), np.where(top == b, high(a, c), high(a, b)))
    any_nan = (a != a) | (b != b) | (c != c)
    lanewise.write_result(cohort, instruction, np.where(any_nan, low(low(a, b), c), middle))
