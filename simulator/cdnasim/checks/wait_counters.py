"""Loads in flight, after section 4.4 of the CDNA3 and CDNA4 manuals.

Only an `s_waitcnt` completes a load here, however long ago it was issued.
"""

from cdnasim.faults import MissingWaitCount
from cdnasim.instruction import Instruction, Unit

_VMCNT_LIMIT = 63  # a wave cannot have more vector memory instructions outstanding
_COUNTER_OF = {Unit.VMEM: "vmcnt", Unit.LDS: "lgkmcnt", Unit.SMEM: "lgkmcnt"}

Queue = tuple[Instruction, ...]  # oldest first


class WaitCounters:
    def __init__(self, enforce: bool) -> None:
        self._enforce = enforce
        self.vmem: Queue = ()
        self.lds: Queue = ()
        self.smem: Queue = ()
        self._awaited = 0  # the registers that those loads will write

    @property
    def state(self) -> tuple[Queue, Queue, Queue]:
        return self.vmem, self.lds, self.smem

    def issue(self, instruction: Instruction) -> None:
        if instruction.touches & self._awaited and self._enforce:
            self._check(instruction)
        unit = instruction.unit
        if unit is Unit.VMEM:
            self.vmem += (instruction,)
        elif unit is Unit.LDS:
            self.lds += (instruction,)
        elif unit is Unit.SMEM:
            self.smem += (instruction,)
        else:
            if instruction.opcode == "s_waitcnt":
                self._wait(instruction.modifiers)
            return
        self._awaited |= instruction.writes
        if len(self.vmem) > _VMCNT_LIMIT:
            self._wait({"vmcnt": _VMCNT_LIMIT})

    def _wait(self, counts: dict[str, int]) -> None:
        self.vmem = _newest(self.vmem, counts.get("vmcnt"))
        self.lds = _newest(self.lds, counts.get("lgkmcnt"))
        if counts.get("lgkmcnt") == 0:  # scalar loads return in any order
            self.smem = ()
        self._awaited = 0
        for load in self.vmem + self.lds + self.smem:
            self._awaited |= load.writes

    def _check(self, instruction: Instruction) -> None:
        for load in self.vmem + self.lds + self.smem:
            lands_later = load.unit is instruction.unit and load.unit is not Unit.SMEM
            if load.writes & (instruction.reads if lands_later else instruction.touches):
                counter = _COUNTER_OF[load.unit]
                raise MissingWaitCount(f"needs an s_waitcnt {counter} that covers {load}")


def _newest(queue: Queue, count: int | None) -> Queue:
    return queue if count is None else queue[max(0, len(queue) - count) :]
