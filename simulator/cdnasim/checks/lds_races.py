"""Unordered LDS accesses.

Accesses are gathered for each interval between barriers. One that no `s_waitcnt` has covered when
its wave reaches the barrier belongs to the next interval too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdnasim.checks.selection import Check
from cdnasim.checks.wait_counters import WaitCounters
from cdnasim.cohort import Cohort, Machine
from cdnasim.faults import LdsRace, MissingWaitCount
from cdnasim.instruction import Instruction
from cdnasim.memory import IDLE, Access

_NOBODY, _SEVERAL = -1, -2  # in place of a wave


class _Touch(NamedTuple):
    """One access, with an element for each lane that took part."""

    instruction: Instruction
    places: NDArray  # byte addresses in the batch's LDS
    waves: NDArray
    tickets: NDArray  # how many accesses of this kind the wave had issued, this one included
    width: int
    is_write: bool
    data: NDArray | None  # a write's bytes, if equal writes are allowed
    is_atomic: bool

    def part(self, lanes: NDArray[np.bool_]) -> "_Touch":
        return self._replace(
            places=self.places[lanes],
            waves=self.waves[lanes],
            tickets=self.tickets[lanes],
            data=None if self.data is None else self.data[lanes],
        )

    def cells(self, cell_bytes: int) -> NDArray:
        return self.places[:, None] // cell_bytes + np.arange(-(-self.width // cell_bytes))


class LdsRaces:
    def __init__(self, machine: Machine, waves: int, checks: Check) -> None:
        self._machine, self._checks = machine, checks
        self._bytes = waves // machine.waves_per_workgroup * machine.lds.size
        self._touches: list[_Touch] = []
        # Row 0 counts each wave's ds_ instructions, and row 1 its loads from memory to LDS.
        self._issued = np.zeros((2, waves), np.int64)
        # For each dword, the wave and ticket of the latest load from memory into it.
        self._loader = np.full(self._bytes // 4, _NOBODY, np.int16)
        self._load_ticket = np.zeros(self._bytes // 4, np.int64)

    def record(
        self,
        cohort: Cohort,
        counters: WaitCounters,
        instruction: Instruction,
        accesses: Sequence[Access],
    ) -> None:
        in_lds = [access for access in accesses if access.space == "lds"]
        if not in_lds:
            return
        issued = self._issued[int(instruction.loads_to_lds)]
        issued[cohort.waves] += 1
        for access in in_lds:
            busy = access.addresses != IDLE
            places = (access.addresses + cohort.workgroups[:, None] * self._machine.lds.size)[busy]
            waves = cohort.waves.repeat(busy.sum(axis=1))
            keep = Check.ALLOW_EQUAL_WRITES in self._checks
            data = access.data[busy] if keep and access.data is not None else None
            kind = access.width, access.is_write, data, access.is_atomic
            touch = _Touch(instruction, places, waves, issued[waves], *kind)
            self._touches.append(touch)
            if instruction.loads_to_lds:
                cells = touch.cells(4)
                self._loader[cells] = waves[:, None]
                self._load_ticket[cells] = touch.tickets[:, None]
            elif Check.WAIT_COUNTS in self._checks:
                self._check_own_loads(touch, _in_flight(counters)[1])

    def end_interval(self, waiting: Sequence[tuple[Cohort, WaitCounters]]) -> None:
        if Check.LDS_RACES in self._checks and any(touch.is_write for touch in self._touches):
            self._find_race()
        completed = self._issued.copy()
        for cohort, counters in waiting:
            completed[:, cohort.waves] -= np.array(_in_flight(counters))[:, None]
        carried = []
        for touch in self._touches:
            late = touch.tickets > completed[int(touch.instruction.loads_to_lds), touch.waves]
            if late.any():
                carried.append(touch.part(late))
        self._touches = carried

    def _check_own_loads(self, touch: _Touch, loads_in_flight: int) -> None:
        if loads_in_flight:
            cells, waves = touch.cells(4), touch.waves[:, None]
            completed = self._issued[1, waves] - loads_in_flight
            if ((self._loader[cells] == waves) & (self._load_ticket[cells] > completed)).any():
                raise MissingWaitCount("needs an s_waitcnt vmcnt that covers the load into its LDS")

    def _find_race(self) -> None:
        whole_dwords = all(t.width % 4 == 0 and not (t.places & 3).any() for t in self._touches)
        cell_bytes = 4 if whole_dwords else 1
        writer = np.full(self._bytes // cell_bytes, _NOBODY, np.int16)
        written = np.empty(len(writer), f"u{cell_bytes}")
        located = [(touch, touch.cells(cell_bytes)) for touch in self._touches]
        stored = np.zeros(len(writer), bool)  # written, and not only by atomics
        for touch, where in sorted(located, key=lambda pair: not pair[0].is_atomic):
            if touch.is_write:
                writer[where], stored[where] = touch.waves[:, None], not touch.is_atomic
            if touch.data is not None:
                written[where] = touch.data.view(written.dtype)
        # Writes go first, so that each read meets the marks of those that were allowed.
        for touch, where in sorted(located, key=lambda pair: not pair[0].is_write):
            other = writer[where]
            clashes = (other != _NOBODY) & (other != touch.waves[:, None])
            if touch.is_atomic:
                writer[where[clashes]] = _SEVERAL
                clashes &= stored[where]
            elif touch.data is not None:
                writer[where[clashes]] = _SEVERAL
                clashes &= written[where] != touch.data.view(written.dtype)
            if clashes.any():
                lane, offset = np.argwhere(clashes)[0]
                raise self._race(touch, touch.waves[lane], where[lane, offset] * cell_bytes)

    def _race(self, touch: _Touch, wave: int, place: int) -> LdsRace:
        write, writer = next(
            (other, writer)
            for other in reversed(self._touches)
            if other.is_write
            for writer in other.waves[(other.cells(1) == place).any(axis=1)]
            if writer != wave
        )
        count = self._machine.waves_per_workgroup
        return LdsRace(
            f"wave {wave % count} touches LDS byte {place % self._machine.lds.size:#x}, which wave "
            f"{writer % count} writes in {write.instruction}, with no wait and barrier between",
            touch.instruction,
        )


def _in_flight(counters: WaitCounters) -> tuple[int, int]:
    accesses = sum(i.opcode.startswith(("ds_read", "ds_write", "ds_add")) for i in counters.lds)
    return accesses, sum(i.loads_to_lds for i in counters.vmem)
