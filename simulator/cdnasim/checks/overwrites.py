"""How soon a kernel overwrites a matrix instruction's inputs, along every path through its listing.

The manuals ask for no wait states here, so this measures and does not judge: compare the result
with that of a binary that has run on hardware.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from cdnasim.code_object import Kernel
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import VECTOR_MASK, Instruction, Unit


class Overwrite(NamedTuple):
    wait_states: int  # between the two, on the shortest path; 0 is the very next instruction
    operand: str  # "A", "B", "scale", or "index" for a sparse instruction
    matrix: Instruction
    writer: Instruction  # a load counts where it issues, though its data comes much later


def overwrites(kernel: Kernel, within: int) -> list[Overwrite]:
    """All that have fewer than `within` wait states, the nearest first."""
    found = [
        Overwrite(distance, operand, matrix, writer)
        for matrix in _reachable(kernel)
        if matrix.unit is Unit.MATRIX
        for distance, writer in _following(kernel, matrix, within)
        for operand, registers in _inputs(matrix).items()
        if writer.writes & registers & VECTOR_MASK
    ]
    return sorted(found, key=lambda x: (x.wait_states, x.matrix.address))


def _inputs(matrix: Instruction) -> dict[str, int]:
    _, a, b, addend, *scales = (operand.mask for operand in matrix.operands)
    if matrix.opcode.startswith("v_smfmac"):
        return {"A": a, "B": b, "index": addend}
    return {"A": a, "B": b, "scale": scales[0] | scales[1] if scales else 0}


def _following(
    kernel: Kernel, first: Instruction, within: int
) -> Iterator[tuple[int, Instruction]]:
    queue, seen = [(0, first.address + first.size)], set()
    while queue and queue[0][0] < within:
        distance, address = heapq.heappop(queue)
        if address not in seen:
            seen.add(address)
            instruction = kernel.instruction_at(address)
            yield distance, instruction
            for successor in _successors(instruction):
                heapq.heappush(queue, (distance + instruction.wait_states, successor))


def _reachable(kernel: Kernel) -> Iterator[Instruction]:
    pending, seen = [kernel.entry], set()
    while pending:
        if (address := pending.pop()) not in seen:
            seen.add(address)
            yield (instruction := kernel.instruction_at(address))
            pending += _successors(instruction)


def _successors(instruction: Instruction) -> list[int]:
    following = instruction.address + instruction.size
    if instruction.opcode.startswith(("s_setpc", "s_swappc")):
        raise UnknownInstruction(f"the listing does not say where {instruction} leads")
    if instruction.opcode == "s_branch":
        return [instruction.branch_target]
    if instruction.opcode.startswith("s_cbranch"):
        return [following, instruction.branch_target]
    return [] if instruction.opcode == "s_endpgm" else [following]
