"""Aligns a call's tensors, and gives it to the kernel that suits it."""

from wavepair.call import Call, Operands, Result, empty_output
from wavepair.paths.triton import portable
from wavepair.paths.triton.launch import aligned, is_aligned


def run(call: Call, operands: Operands) -> Result:
    q, k, v, out = operands[:4]
    if out is not None and not is_aligned(out):
        out = None
    operands = Operands(aligned(q), aligned(k), aligned(v), out, *operands[4:])
    return portable.run(call, operands, empty_output(call, operands))
