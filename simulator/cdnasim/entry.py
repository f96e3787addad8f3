"""The state in which the hardware starts a kernel's waves."""

import math
import struct

import numpy as np
from numpy.typing import NDArray

from cdnasim.code_object import Kernel
from cdnasim.cohort import LANES, Cohort, Machine
from cdnasim.instruction import EXEC, SCALAR_REGISTERS

Dimensions = tuple[int, int, int]

# The optional user registers, in order, with their sizes. Those not given a value stay poisoned.
_USER_REGISTERS = (
    ("private_segment_buffer", 4),
    ("dispatch_packet", 2),
    ("queue", 2),
    ("arguments", 2),
    ("dispatch_id", 2),
    ("flat_scratch", 2),
    ("private_segment_size", 1),
)


def argument_segment(
    kernel: Kernel, given: bytes, grid: Dimensions, block: Dimensions, dynamic_lds_bytes: int
) -> NDArray:
    """The caller's bytes, followed by the hidden arguments that the HIP runtime would add."""
    declared = kernel.metadata.get(".args", [])
    explicit = [a for a in declared if not a[".value_kind"].startswith("hidden_")]
    needed = max((a[".offset"] + a[".size"] for a in explicit), default=0)
    if len(given) < needed:
        raise ValueError(f"{kernel.name} takes {needed} bytes of arguments, not {len(given)}")
    segment = bytearray(given.ljust(kernel.metadata[".kernarg_segment_size"], b"\0"))
    hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": dynamic_lds_bytes}
    for axis, groups, threads in zip("xyz", grid, block, strict=True):
        hidden |= {f"hidden_block_count_{axis}": groups, f"hidden_group_size_{axis}": threads}
    for argument in declared:
        if (value := hidden.get(argument[".value_kind"])) is not None:
            start, size = argument[".offset"], argument[".size"]
            segment[start : start + size] = value.to_bytes(size, "little")
    # The compiler may widen a load past the last argument, as far as the segment's alignment.
    return np.frombuffer(segment + bytes(-len(segment) % 16), np.uint8)


def dispatch_packet(grid: Dimensions, block: Dimensions) -> NDArray:
    threads = (groups * size % (1 << 32) for groups, size in zip(grid, block, strict=True))
    return np.frombuffer(struct.pack("<4x3H2x3I40x", *block, *threads), np.uint8)


def first_cohort(
    machine: Machine, workgroup_ids: NDArray, block: Dimensions, pointers: dict[str, int]
) -> Cohort:
    """All the waves of the workgroups in `workgroup_ids`, which is [workgroup, axis]."""
    kernel, per_workgroup = machine.kernel, machine.waves_per_workgroup
    waves = len(workgroup_ids) * per_workgroup
    scalar = np.full((SCALAR_REGISTERS, waves), machine.poison, np.uint32)
    vector = np.full((kernel.vector_registers, waves, LANES), machine.poison, np.uint32)

    register = 0
    for bit, (name, size) in enumerate(_USER_REGISTERS):
        if kernel.user_sgpr_enables >> bit & 1:
            if name in pointers:
                scalar[register + 1], scalar[register] = divmod(pointers[name], 1 << 32)
            register += size
    for offset, axis in enumerate(kernel.workgroup_id_axes):
        scalar[kernel.user_sgprs + offset] = workgroup_ids[:, axis].repeat(per_workgroup)

    thread = np.tile(np.arange(per_workgroup * LANES), len(workgroup_ids)).reshape(waves, LANES)
    ids = thread % block[0], thread // block[0] % block[1], thread // (block[0] * block[1])
    vector[0] = sum(ids[axis] << 10 * axis for axis in range(kernel.thread_id_axes))
    live = np.packbits(thread < math.prod(block), axis=-1, bitorder="little")
    scalar[EXEC : EXEC + 2] = live.view(np.uint32).T
    return Cohort(machine, vector, scalar)
