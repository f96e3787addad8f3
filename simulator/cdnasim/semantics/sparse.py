"""Matrix multiply-adds whose A keeps two of every four values, after section 7.5 of the manuals.

The manuals give A's layout only for its indices. AITER's v4 binaries are the evidence for
16x16x128 in FP8, and the other shapes follow the same rule.
"""

import numpy as np

from cdnasim.cohort import LANES, Cohort
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import Instruction
from cdnasim.matrix_shapes import shape
from cdnasim.semantics.matrix import accumulate, factor, k_order
from cdnasim.semantics.registry import opcode

_SIXTEEN_BIT = [
    f"v_smfmac_f32_{size}_{name}"
    for size in ("16x16x32", "32x32x16", "16x16x64", "32x32x32")
    for name in ("bf16", "f16")
]
_EIGHT_BIT = [
    f"v_smfmac_{name}".format(size)
    for size in ("16x16x64", "32x32x32", "16x16x128", "32x32x64")
    for name in (
        "i32_{}_i8",
        *(f"f32_{{}}_{a}_{b}" for a in ("fp8", "bf8") for b in ("fp8", "bf8")),
    )
]


@opcode(*_SIXTEEN_BIT, *_EIGHT_BIT, modifiers=["abid"])
def _sparse_multiply_add(cohort: Cohort, instruction: Instruction) -> None:
    """Each lane covers one run of k, and has a 2-bit index for each value that it keeps.

    Where that leaves room for several sets of indices in the register, `abid` picks one.
    """
    side, depth, a_format, b_format, _ = shape(instruction)
    _, a, b, indices = instruction.operands
    waves, groups = len(cohort.waves), LANES // side
    run = depth // groups
    kept = factor(cohort, a, a_format, side)
    item, group = np.divmod(np.arange(kept.shape[1]), groups)
    words = cohort.read(indices, np.uint32).reshape(waves, groups, side)[:, group]
    first_bit = instruction.modifiers.get("abid", 0) * run % 32
    places = words >> (first_bit + 2 * item[:, None]).astype(np.uint32) & 3
    pairs = places.reshape(waves, -1, 2, groups, side)
    if (pairs[:, :, 0] >= pairs[:, :, 1]).any():
        raise UnknownInstruction("each pair of sparse indices must be in ascending order")
    rows = np.zeros((waves, depth, side), np.float32)
    np.put_along_axis(rows, (run * group + item // 2 * 4)[:, None] + places, kept, 1)
    rows = rows[:, k_order(b.count, side, depth)]
    accumulate(cohort, instruction, rows.transpose(0, 2, 1) @ factor(cohort, b, b_format, side))
