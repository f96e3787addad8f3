"""Records what each wave executed and touched. A trace holds no times, so it can be re-timed."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdnasim.checks import Check
from cdnasim.code_object import Kernel
from cdnasim.cohort import LANES
from cdnasim.execution import launch
from cdnasim.instruction import Instruction, Unit
from cdnasim.memory import IDLE, Access, Buffer

# Buffer n is moved to n << REGION_BITS, so that times do not depend on the host's allocator.
REGION_BITS = 44
_BASE_ALIGNMENT = 256
_MEMORY_UNITS = (Unit.LDS, Unit.VMEM, Unit.SMEM)


@dataclass(frozen=True, eq=False)
class Pattern:
    """The shape of one wave's access. Loops repeat a few of them."""

    offsets: NDArray[np.int64]  # per lane, or IDLE
    width: int
    is_write: bool
    is_atomic: bool = False

    @cached_property
    def size(self) -> int:
        """In bytes."""
        return int((self.offsets != IDLE).sum()) * self.width


class Touch(NamedTuple):
    pattern: Pattern
    base: int  # 0 in LDS


@dataclass
class Stream:
    """One wave. `touches` has an item for each of its LDS and memory instructions."""

    instructions: list[Instruction] = field(default_factory=list)
    touches: list[tuple[Touch, ...]] = field(default_factory=list)


@dataclass(frozen=True)
class Trace:
    kernel: Kernel
    lds_bytes: int
    buffers: tuple[Buffer, ...]
    workgroups: tuple[tuple[Stream, ...], ...]

    @property
    def streams(self) -> list[Stream]:
        return [stream for workgroup in self.workgroups for stream in workgroup]

    @cached_property
    def code_bytes(self) -> int:
        executed = set().union(*(stream.instructions for stream in self.streams))
        return sum(instruction.size for instruction in executed)

    def only(self, positions: Iterable[int]) -> "Trace":
        """Some of the workgroups, by their place in this trace."""
        chosen = tuple(self.workgroups[position] for position in positions)
        return Trace(self.kernel, self.lds_bytes, self.buffers, chosen)


def record(
    kernel: Kernel,
    arguments: bytes,
    grid: Sequence[int],
    block: Sequence[int],
    buffers: Iterable[Buffer],
    **options: Any,
) -> Trace:
    """Takes the arguments of `cdnasim.launch`, and runs it; the checks are off unless asked for."""
    recorder = _Recorder(tuple(buffers))
    options = {"checks": Check.NONE} | options
    launch(kernel, arguments, grid, block, recorder.buffers, observer=recorder.see, **options)
    streams = [recorder.streams[wave] for wave in sorted(recorder.streams)]
    size = -(-math.prod(block) // LANES)
    workgroups = tuple(tuple(streams[n : n + size]) for n in range(0, len(streams), size))
    lds_bytes = kernel.lds_bytes + options.get("dynamic_lds_bytes", 0)
    return Trace(kernel, lds_bytes, recorder.buffers, workgroups)


class _Recorder:
    def __init__(self, buffers: tuple[Buffer, ...]) -> None:
        self.buffers = buffers
        self.streams: defaultdict[int, Stream] = defaultdict(Stream)
        self._patterns: dict[tuple[bytes, int, bool, bool], Pattern] = {}
        self._first_stray: int | None = None

    def see(self, instruction: Instruction, waves: NDArray, accesses: Sequence[Access]) -> None:
        streams = [self.streams[wave] for wave in waves.tolist()]
        for stream in streams:
            stream.instructions.append(instruction)
        if instruction.unit in _MEMORY_UNITS:
            touches = [self._touches(access, len(streams)) for access in accesses]
            for row, stream in enumerate(streams):
                stream.touches.append(tuple(each[row] for each in touches))

    def _touches(self, access: Access, waves: int) -> list[Touch]:
        offsets = np.broadcast_to(access.addresses, (waves, access.addresses.shape[-1]))
        bases = [0] * waves
        if access.space != "lds":
            idle = offsets == IDLE
            lowest = np.where(idle, offsets.max(axis=1, keepdims=True), offsets).min(axis=1)
            moved = np.array([self._moved(address) for address in lowest.tolist()])
            slack = moved % _BASE_ALIGNMENT
            offsets = np.where(idle, IDLE, offsets - (lowest - slack)[:, None])
            bases = (moved - slack).tolist()
        patterns = [self._pattern(row, access) for row in offsets]
        return list(map(Touch, patterns, bases))

    def _pattern(self, offsets: NDArray[np.int64], access: Access) -> Pattern:
        key = offsets.tobytes(), access.width, access.is_write, access.is_atomic
        if key not in self._patterns:
            self._patterns[key] = Pattern(offsets.copy(), *key[1:])
        return self._patterns[key]

    def _moved(self, address: int) -> int:
        if address == IDLE:
            return 0
        for region, buffer in enumerate(self.buffers):
            if 0 <= address - buffer.address < buffer.size:
                return (region << REGION_BITS) + address - buffer.address
        # The arguments and the code's constants, in the middle of a region past the buffers.
        self._first_stray = self._first_stray or address
        return ((len(self.buffers) + 64) << REGION_BITS) + address - self._first_stray
