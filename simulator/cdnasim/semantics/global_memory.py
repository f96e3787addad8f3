"""Scalar, buffer and global loads and stores, after chapters 8 to 10 of the manuals."""

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import LANE_IDS, Cohort
from cdnasim.faults import OutOfBounds, UnknownInstruction
from cdnasim.instruction import M0, Instruction, Kind, Operand
from cdnasim.memory import IDLE, Access
from cdnasim.semantics.registry import opcode
from cdnasim.semantics.transfers import bytes_from, bytes_into, of_active_lanes

_DWORDS = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_LOADS = _DWORDS | {"ubyte": 1, "sbyte": 1, "ushort": 2, "sshort": 2}
_STORES = _DWORDS | {"byte": 1, "short": 2, "byte_d16_hi": 1, "short_d16_hi": 2}
_GLOBAL_MODIFIERS = ("offset", "sc0", "sc1", "nt")  # cache policies change no value
_BUFFER_MODIFIERS = (*_GLOBAL_MODIFIERS, "offen", "idxen")


@opcode(*(f"s_load_dword{size}" for size in ("", "x2", "x4", "x8", "x16")), modifiers=["offset"])
def _scalar_load(cohort: Cohort, instruction: Instruction) -> list[Access]:
    destination, base, offset = instruction.operands
    offset_type = np.uint32 if offset.kind is Kind.SCALAR else np.int32
    addresses = cohort.read(base, np.int64) + cohort.read(offset, offset_type)
    addresses = (addresses + instruction.modifiers.get("offset", 0)) & ~3
    words = cohort.machine.memory.load(addresses, 4 * destination.count).view(np.uint32)
    cohort.scalar[destination.index :][: destination.count] = words[:, 0].T
    return [Access("scalar", addresses, 4 * destination.count, False)]


@opcode(*(f"global_load_{size}" for size in _LOADS), modifiers=_GLOBAL_MODIFIERS)
@opcode(*(f"global_load_lds_{size}" for size in _DWORDS), modifiers=_GLOBAL_MODIFIERS)
@opcode(*(f"buffer_load_{size}" for size in _LOADS), modifiers=(*_BUFFER_MODIFIERS, "lds"))
def _load(cohort: Cohort, instruction: Instruction) -> list[Access]:
    size = instruction.opcode.split("_")[-1]
    width, memory = _LOADS[size], cohort.machine.memory
    pieces = _pieces(cohort, instruction, instruction.sources, width)
    data = np.concatenate([memory.load(piece, width // len(pieces)) for piece in pieces], axis=-1)
    accesses = [Access("global", pieces[0], width, False)]
    if not instruction.loads_to_lds:
        bytes_into(cohort, instruction.operands[0], data, signed=size.startswith("s"))
        return accesses
    if width not in (4, 16):
        raise UnknownInstruction(f"loads of {width} bytes to LDS are not simulated")
    start = (cohort.scalar[M0, :, None] & 0x3FFFF).astype(np.int64)
    start += instruction.modifiers.get("offset", 0)
    if (cohort.active & (start < 0)).any():
        raise OutOfBounds("writes below the start of LDS")
    if (cohort.active & (start % 4 != 0)).any():
        raise UnknownInstruction("misaligned loads to LDS are not simulated")
    addresses = of_active_lanes(cohort, start + LANE_IDS * width)
    cohort.machine.lds.store(cohort.workgroups, addresses, data)
    return [*accesses, Access("lds", addresses, width, True, data)]


@opcode(*(f"global_store_{size}" for size in _STORES), modifiers=_GLOBAL_MODIFIERS)
@opcode(*(f"buffer_store_{size}" for size in _STORES), modifiers=_BUFFER_MODIFIERS)
def _store(cohort: Cohort, instruction: Instruction) -> list[Access]:
    family, _, size = instruction.opcode.split("_", 2)
    address_operands = list(instruction.operands)
    source = address_operands.pop(0 if family == "buffer" else 1)
    data = bytes_from(cohort, source, _STORES[size], size.endswith("_hi"))
    pieces = _pieces(cohort, instruction, tuple(address_operands), _STORES[size])
    for piece, part in zip(pieces, np.split(data, len(pieces), axis=-1), strict=True):
        cohort.machine.memory.store(piece, part)
    return [Access("global", pieces[0], _STORES[size], True)]


def _pieces(
    cohort: Cohort, instruction: Instruction, operands: tuple[Operand, ...], width: int
) -> list[NDArray]:
    """Addresses for the whole access, or for each dword if a buffer's end cuts through it."""
    offset = instruction.modifiers.get("offset", 0)
    if instruction.opcode.startswith("buffer"):
        # AITER's MXFP4 kernel loads its scales to LDS from odd addresses, a dword at a time.
        alignment = 1 if instruction.loads_to_lds and width == 4 else min(width, 4)
        if "idxen" in instruction.modifiers:
            return [_indexed_records(cohort, operands, offset, width)]
        return _buffer_pieces(cohort, operands, offset, width, alignment)
    per_lane, base = operands
    if base.kind is Kind.SCALAR:
        addresses = cohort.read(base, np.int64) + cohort.read(per_lane, np.uint32)
    else:
        addresses = cohort.read(per_lane, np.int64)
    if ((addresses + offset < 0) & cohort.active).any():
        raise OutOfBounds("uses a negative address")
    return [of_active_lanes(cohort, addresses + offset)]


def _buffer_pieces(
    cohort: Cohort, operands: tuple[Operand, ...], offset: int, width: int, alignment: int
) -> list[NDArray]:
    per_lane, resource, per_wave = operands
    base, _, records = _resource(cohort, resource)  # a stride has no effect without an index
    lane_offsets = (
        cohort.read(per_lane, np.uint32) if per_lane.kind is Kind.VECTOR else np.uint32(0)
    )
    # The manuals leave the scalar offset out of the range check, but AITER's kernels rely on it.
    offsets = cohort.read(per_wave, np.uint32).astype(np.int64) + lane_offsets + offset
    wraps = (offsets >> 32 != 0) & (offsets & 0xFFFFFFFF < records)
    if (cohort.active & wraps & (lane_offsets + np.uint32(offset) < records)).any():
        raise UnknownInstruction("the offset is in range only if it wraps, which is unspecified")
    addresses = base + offsets
    room = records - offsets
    if (cohort.active & (room > 0) & (addresses % alignment != 0)).any():
        raise UnknownInstruction("misaligned buffer accesses are not simulated")
    cut = cohort.active & (room > 0) & (room < width)
    if (cut & (room % 4 != 0)).any():
        raise UnknownInstruction("the buffer ends inside a dword, which is unspecified")
    starts = range(0, width, 4) if cut.any() else [0]
    return [np.where(cohort.active & (room > n), addresses + n, IDLE) for n in starts]


def _indexed_records(
    cohort: Cohort, operands: tuple[Operand, ...], offset: int, width: int
) -> NDArray:
    """The range check is of the index alone."""
    per_lane, resource, per_wave = operands
    base, stride, records = _resource(cohort, resource)
    if per_lane.count > 1 or not stride.all():
        raise UnknownInstruction("an index is simulated only with a stride and no lane offset")
    index = cohort.read(per_lane, np.uint32)
    addresses = base + cohort.read(per_wave, np.uint32) + offset + stride * index
    in_range = cohort.active & (index < records)
    if (in_range & (addresses % min(width, 4) != 0)).any():
        raise UnknownInstruction("misaligned buffer accesses are not simulated")
    return np.where(in_range, addresses, IDLE)


def _resource(cohort: Cohort, operand: Operand) -> tuple[NDArray, NDArray, NDArray]:
    """A buffer's address, stride and number of records."""
    low, high, records, flags = cohort.scalar[operand.index :][:4, :, None].astype(np.int64)
    if (high >> 31 | flags >> 23 & 1 | flags >> 30).any():
        raise UnknownInstruction("buffers that swizzle or add the lane's id are not simulated")
    bound = flags >> 15 & 0xF != 0  # data format 0 means unbound
    return (high & 0xFFFF) << 32 | low, high >> 16 & 0x3FFF, records * bound
