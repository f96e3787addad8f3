"""LDS reads, writes and atomic additions."""

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import LANES, Cohort
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import Instruction, Operand
from cdnasim.memory import IDLE, Access
from cdnasim.semantics.cross_lane import require_all_lanes
from cdnasim.semantics.registry import opcode
from cdnasim.semantics.transfers import bytes_from, bytes_into, of_active_lanes

_WIDE = ("b32", "b64", "b96", "b128")
_PAIRED = ("2_b32", "2_b64", "2st64_b32", "2st64_b64")


@opcode(*(f"ds_read_{name}" for name in (*_WIDE, "u8", "i8", "u16", "i16")), modifiers=["offset"])
@opcode(*(f"ds_read{name}" for name in _PAIRED), modifiers=["offset0", "offset1"])
def _read(cohort: Cohort, instruction: Instruction) -> list[Access]:
    accesses = _accesses(cohort, instruction, instruction.operands[1], is_write=False)
    data = np.concatenate([_load(cohort, access) for access in accesses], axis=-1)
    bytes_into(cohort, instruction.operands[0], data, signed="_i" in instruction.opcode)
    return accesses


@opcode("ds_read_b64_tr_b16", "ds_read_b64_tr_b8", modifiers=["offset"])
def _read_transposed(cohort: Cohort, instruction: Instruction) -> list[Access]:
    """End to end, the bytes that 16 lanes read are a matrix of 16 columns; lane c gets column c."""
    require_all_lanes(cohort)
    (access,) = _accesses(cohort, instruction, instruction.operands[1], is_write=False)
    if (access.addresses % access.width).any():
        raise UnknownInstruction("a transposed read must be aligned to 8 bytes")
    items = _load(cohort, access).view(np.uint16 if instruction.opcode.endswith("16") else np.uint8)
    columns = items.reshape(len(cohort.waves), LANES // 16, -1, 16).swapaxes(2, 3)
    data = np.ascontiguousarray(columns).reshape(items.shape).view(np.uint8)
    bytes_into(cohort, instruction.operands[0], data)
    return [access]


@opcode(
    *(f"ds_write_{name}" for name in (*_WIDE, "b8", "b16", "b8_d16_hi", "b16_d16_hi")),
    modifiers=["offset"],
)
@opcode(*(f"ds_write{name}" for name in _PAIRED), modifiers=["offset0", "offset1"])
def _write(cohort: Cohort, instruction: Instruction) -> list[Access]:
    address, *sources = instruction.operands
    accesses = _accesses(cohort, instruction, address, is_write=True)
    if instruction.modifiers.get("offset0", 0) == instruction.modifiers.get("offset1", 0):
        sources = sources[:1] * len(sources)  # equal offsets write only the first value
    for n, (access, source) in enumerate(zip(accesses, sources, strict=True)):
        data = bytes_from(cohort, source, access.width, instruction.opcode.endswith("_hi"))
        cohort.machine.lds.store(cohort.workgroups, access.addresses, data)
        accesses[n] = access._replace(data=data)
    return accesses


@opcode("ds_add_u32", modifiers=["offset"])
def _add(cohort: Cohort, instruction: Instruction) -> list[Access]:
    address, source = instruction.operands
    (access,) = _accesses(cohort, instruction, address, is_write=True)
    if (access.addresses[access.addresses != IDLE] % 4).any():
        raise UnknownInstruction("an atomic must be aligned to 4 bytes")
    cohort.machine.lds.add(cohort.workgroups, access.addresses, cohort.read(source, np.uint32))
    return [access._replace(is_atomic=True)]


def _load(cohort: Cohort, access: Access) -> NDArray:
    return cohort.machine.lds.load(cohort.workgroups, access.addresses, access.width)


def _accesses(
    cohort: Cohort, instruction: Instruction, address: Operand, is_write: bool
) -> list[Access]:
    _, verb, size, *_ = instruction.opcode.split("_")
    width, modifiers = int(size[1:]) // 8, instruction.modifiers
    if "2" in verb:
        unit = width * (64 if verb.endswith("st64") else 1)
        offsets = [modifiers.get("offset0", 0) * unit, modifiers.get("offset1", 0) * unit]
    else:
        offsets = [modifiers.get("offset", 0)]
    base = cohort.read(address, np.uint32)
    return [Access("lds", of_active_lanes(cohort, base + n), width, is_write) for n in offsets]
