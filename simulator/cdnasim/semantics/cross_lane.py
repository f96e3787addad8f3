"""Moves between lanes, and between the vector and scalar register files."""

import re

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import LANE_IDS, LANES, Cohort
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import Instruction
from cdnasim.semantics.registry import opcode


@opcode("v_readfirstlane_b32", "v_readlane_b32")
def _read_lane(cohort: Cohort, instruction: Instruction) -> None:
    destination, source, *index = instruction.operands
    lane = cohort.read_scalar(index[0], np.uint32) % LANES if index else cohort.active.argmax(1)
    cohort.write_scalar(
        destination, cohort.vector[source.index, np.arange(len(cohort.waves)), lane]
    )


@opcode("v_writelane_b32")
def _write_lane(cohort: Cohort, instruction: Instruction) -> None:
    value, lane = (cohort.read_scalar(x, np.uint32) for x in instruction.sources)
    cohort.vector[instruction.operands[0].index, np.arange(len(cohort.waves)), lane % LANES] = value


@opcode("v_swap_b32")
def _swap(cohort: Cohort, instruction: Instruction) -> None:
    values = [cohort.read(x, np.uint32).copy() for x in instruction.operands]
    for operand, value in zip(instruction.operands, reversed(values), strict=True):
        cohort.write(operand, value)


@opcode("v_permlane16_swap_b32", "v_permlane32_swap_b32")
def _swap_rows(cohort: Cohort, instruction: Instruction) -> None:
    """The odd runs of lanes of the first register trade places with the second's even runs."""
    require_all_lanes(cohort)
    run = 16 if "16" in instruction.opcode else 32
    first, second = (cohort.vector[x.index].reshape(-1, 2, run) for x in instruction.operands)
    first[:, 1], second[:, 0] = second[:, 0].copy(), first[:, 1].copy()


@opcode("ds_bpermute_b32", modifiers=["offset"])
def _pull(cohort: Cohort, instruction: Instruction) -> None:
    _gather(cohort, instruction, _addressed_lanes(cohort, instruction))


@opcode("ds_permute_b32", modifiers=["offset"])
def _push(cohort: Cohort, instruction: Instruction) -> None:
    """The highest lane wins a contested destination; one that nobody picks gets 0."""
    result, (waves, lanes) = np.zeros(cohort.active.shape, np.uint32), cohort.active.nonzero()
    targets = _addressed_lanes(cohort, instruction)[waves, lanes]
    result[waves, targets] = cohort.read(instruction.operands[2], np.uint32)[waves, lanes]
    cohort.write(instruction.operands[0], result)


@opcode("ds_swizzle_b32", modifiers=["offset"])
def _swizzle(cohort: Cohort, instruction: Instruction) -> None:
    pattern = str(instruction.modifiers.get("offset"))
    if match := re.fullmatch(r'swizzle\(BITMASK_PERM,"([01pi]{5})"\)', pattern):
        # For each bit of the lane's number: clear, set, preserve or invert.
        keep, flip = (
            int(match[1].translate(str.maketrans("01pi", x)), 2) for x in ("0011", "0101")
        )
        _gather(cohort, instruction, (LANE_IDS & (32 | keep) ^ flip)[None])
        return
    match = re.fullmatch(r"swizzle\((SWAP|REVERSE|BROADCAST|QUAD_PERM),([\d,]+)\)", pattern)
    if not match:
        raise UnknownInstruction(f"the pattern {pattern} is not simulated")
    n = [int(number) for number in match[2].split(",")]
    if match[1] == "QUAD_PERM":
        lanes = LANE_IDS & ~3 | np.array(n)[LANE_IDS & 3]
    elif match[1] == "BROADCAST":
        lanes = LANE_IDS & -n[0] | n[1]
    else:
        lanes = LANE_IDS ^ (n[0] if match[1] == "SWAP" else n[0] - 1)
    _gather(cohort, instruction, lanes[None])


def require_all_lanes(cohort: Cohort) -> None:
    if not cohort.all_active:
        raise UnknownInstruction("is simulated only with every lane active")


def _addressed_lanes(cohort: Cohort, instruction: Instruction) -> NDArray:
    address = cohort.read(instruction.operands[1], np.uint32) + instruction.modifiers.get(
        "offset", 0
    )
    return (address // 4 % LANES).astype(np.intp)


def _gather(cohort: Cohort, instruction: Instruction, lanes: NDArray) -> None:
    offered = cohort.read(instruction.operands[-1], np.uint32) * cohort.active
    cohort.write(instruction.operands[0], np.take_along_axis(offered, lanes, axis=1))
