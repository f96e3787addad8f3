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

_NOBODY = -1


class _Touch(NamedTuple):
    """One access, with an element for each lane that took part."""

    instruction: Instruction
    places: NDArray  # byte addresses in the batch's LDS
    waves: NDArray
    tickets: NDArray  # how many accesses of this kind the wave had issued, this one included
    width: int
    is_write: bool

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
            touch = _Touch(instruction, places, waves, issued[waves], access.width, access.is_write)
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
                places, waves, tickets = touch.places[late], touch.waves[late], touch.tickets[late]
                carried.append(touch._replace(places=places, waves=waves, tickets=tickets))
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
        cells = [touch.cells(cell_bytes) for touch in self._touches]
        for touch, where in zip(self._touches, cells, strict=True):
            if touch.is_write:
                writer[where] = touch.waves[:, None]
        for touch, where in zip(self._touches, cells, strict=True):
            other = writer[where]
            clashes = (other != _NOBODY) & (other != touch.waves[:, None])
            if clashes.any():
                lane, offset = np.argwhere(clashes)[0]
                place = where[lane, offset] * cell_bytes
                raise self._race(touch, touch.waves[lane], other[lane, offset], place)

    def _race(self, touch: _Touch, wave: int, writer: int, place: int) -> LdsRace:
        write = next(
            other
            for other in self._touches
            if other.is_write and (other.cells(1)[other.waves == writer] == place).any()
        )
        count = self._machine.waves_per_workgroup
        return LdsRace(
            f"wave {wave % count} touches LDS byte {place % self._machine.lds.size:#x}, which wave "
            f"{writer % count} writes in {write.instruction}, with no wait and barrier between",
            touch.instruction,
        )


def _in_flight(counters: WaitCounters) -> tuple[int, int]:
    accesses = sum(i.opcode.startswith(("ds_read", "ds_write")) for i in counters.lds)
    return accesses, sum(i.loads_to_lds for i in counters.vmem)
