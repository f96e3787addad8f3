"""What an instruction asks of the hardware, and the causes that a wave's time is put down to."""

import math
import re
from enum import IntEnum
from typing import NamedTuple

from cdnasim import matrix_shapes
from cdnasim.instruction import EXEC_MASK, SCALAR_MASK, Instruction, Kind, Unit
from cdnasim.timing.parameters import Parameters

SLOT = 4  # cycles from one issue opportunity of a SIMD to the next


class Cause(IntEnum):
    # Issuing an instruction of that kind.
    MATRIX = 0
    VECTOR = 1
    SCALAR = 2
    LDS = 3
    MEMORY = 4
    BRANCH = 5
    NOP = 6  # also the slot that a satisfied wait or a change of priority takes
    BARRIER = 7  # until the wave is released
    # Held back.
    MATRIX_PIPE = 8
    VECTOR_PORT = 9
    PACKED_AFTER_MATRIX = 10
    OTHER_PORT = 11  # the scalar or the memory issue port
    VECTOR_RESULT = 12
    FETCH = 13
    LDS_QUEUE = 14
    MEMORY_QUEUE = 15
    LGKMCNT = 16
    VMCNT = 17
    REGISTER_RETURN = 18
    OUTSIDE = 19  # before a SIMD's first instruction or after its last

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


# The branches of the issue loop. Plain integers, because that loop is the model's hot spot.
MATRIX, VECTOR, PACKED, SCALAR, LDS, VMEM, SMEM, BRANCH, WAIT, PRIORITY, BARRIER, NOP, END = range(
    13
)

_INTEGER_MULTIPLY = re.compile(r"v_(mul_(lo|hi)_[iu]32$|mad_[iu]64)")
_NARROW_CONVERT = re.compile(r"v_cvt_\w*(fp8|bf8|fp6|bf6|fp4)")
_CYCLES_PER_SLEEP = 64


class Operation(NamedTuple):
    kind: int
    hold: int  # cycles until the wave's next instruction
    port: int  # cycles for which its issue port is taken
    detail: (
        int | tuple[int | None, int | None]
    )  # matrix cycles, registers loaded, priority or counts
    scalars: int  # scalar registers: those a vector instruction writes, or any other reads
    straddles: bool
    fetch: int  # the number of the fetch that holds its first byte
    cause: Cause


def whole_slots(cycles: float) -> int:
    return math.ceil(cycles / SLOT) * SLOT


def operation(instruction: Instruction, chip: Parameters) -> Operation:
    opcode, unit = instruction.opcode, instruction.unit
    hold, port, scalars = float(SLOT), float(SLOT), instruction.reads & SCALAR_MASK
    detail: int | tuple[int | None, int | None] = 0
    if unit is Unit.MATRIX:
        kind, cause, detail = MATRIX, Cause.MATRIX, SLOT * matrix_shapes.passes(instruction)
        wide = detail > matrix_shapes.shape(instruction).side  # half the usual rate
        port = chip.wide_matrix_port_cycles if wide else chip.matrix_port_cycles
        if opcode.startswith("v_mfma_scale"):
            hold, port = hold + chip.scale_prefix_cycles, port + chip.scale_port_cycles
    elif unit is Unit.VALU:
        kind, cause = PACKED if opcode.startswith(("v_pk_", "v_dot")) else VECTOR, Cause.VECTOR
        port, scalars = _vector_cycles(instruction, chip), instruction.writes & SCALAR_MASK
    elif unit is Unit.LDS:
        kind, cause, detail = LDS, Cause.LDS, instruction.writes.bit_count()
        sent = sum(x.count for x in instruction.sources if x.kind is Kind.VECTOR)
        hold += chip.register_send_cycles * (sent - 1)  # the first is the address
    elif unit is Unit.VMEM:
        kind, cause, hold = VMEM, Cause.MEMORY, chip.memory_issue_cycles
        detail = instruction.writes.bit_count()
        if "_store_" in opcode:
            data = instruction.operands[0 if opcode.startswith("buffer") else 1]
            hold += chip.register_send_cycles * data.count
    elif unit is not Unit.CONTROL:
        kind, cause = SMEM if unit is Unit.SMEM else SCALAR, Cause.SCALAR
    elif "branch" in opcode or opcode == "s_setpc_b64":
        kind, cause = BRANCH, Cause.BRANCH
        scalars |= EXEC_MASK if "exec" in opcode else 0
    elif opcode == "s_waitcnt":
        kind, cause = WAIT, Cause.NOP
        detail = instruction.modifiers.get("vmcnt"), instruction.modifiers.get("lgkmcnt")
    elif opcode == "s_setprio":
        kind, cause, detail = PRIORITY, Cause.NOP, int(instruction.operands[0].value) & 3
    elif opcode == "s_barrier":
        kind, cause = BARRIER, Cause.BARRIER
    elif opcode == "s_endpgm":
        kind, cause = END, Cause.NOP
    else:
        kind, cause, count = NOP, Cause.NOP, int(instruction.operands[0].value)
        hold += SLOT * (count & 15) if opcode == "s_nop" else _CYCLES_PER_SLEEP * count

    fetch, offset = divmod(instruction.address, int(chip.fetch_bytes))
    # A scaled matrix instruction is two of 8 bytes, which may lie on either side of the boundary.
    straddles = offset + instruction.size > chip.fetch_bytes and offset % 8 != 0
    return Operation(
        kind, whole_slots(hold), whole_slots(port), detail, scalars, straddles, fetch, cause
    )


def _vector_cycles(instruction: Instruction, chip: Parameters) -> float:
    if instruction.is_transcendental:
        return chip.transcendental_cycles
    if _INTEGER_MULTIPLY.match(instruction.opcode):
        return chip.integer_multiply_cycles
    if _NARROW_CONVERT.match(instruction.opcode):
        pairs = 16 if re.search("pk32|2xpk16", instruction.opcode) else 1
        return chip.narrow_convert_cycles * pairs
    if instruction.opcode.startswith("v_cvt_pknorm"):
        return chip.norm_convert_cycles
    return chip.lane_swap_cycles if "_swap" in instruction.opcode else chip.vector_cycles
