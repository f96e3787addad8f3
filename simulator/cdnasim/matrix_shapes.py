"""What a matrix instruction's name and format fields say about its shape and duration."""

import re
from functools import cache
from typing import NamedTuple

from cdnasim.instruction import Instruction, Operand

_NAME = re.compile(r"v_(mfma|mfma_scale|smfmac)_[fi]32_(\d+)x\d+x(\d+)_(\w+)")
_MIXED_FORMATS = ("fp8", "bf8", "fp6", "bf6", "fp4")  # by the value of cbsz (A) or blgp (B)


class Shape(NamedTuple):
    side: int  # the result is side x side
    depth: int
    a_format: str
    b_format: str
    sparse: bool


@cache
def shape(instruction: Instruction) -> Shape:
    match = _NAME.fullmatch(instruction.opcode)
    assert match, "only opcodes with semantics get here"
    if match[4] == "f8f6f4":
        a, b = (_MIXED_FORMATS[instruction.modifiers.get(name, 0)] for name in ("cbsz", "blgp"))
    else:
        a, b = match[4].split("_")[0], match[4].split("_")[-1]
    return Shape(int(match[2]), int(match[3]), a, b, match[1] == "smfmac")


def addend_of(instruction: Instruction) -> Operand:
    """C. A sparse instruction adds to its destination, and has its indices in C's place."""
    return instruction.operands[0 if shape(instruction).sparse else 3]


def passes(instruction: Instruction) -> int:
    """How long the instruction holds the matrix pipe, in passes of 4 cycles."""
    side, _, *formats, _ = shape(instruction)
    eight_bit_at_full_depth = instruction.opcode.endswith("f8f6f4") and {"fp8", "bf8"} & {*formats}
    return side // 4 * (2 if eight_bit_at_full_depth else 1)
