"""Issues a trace's instructions on one CU, in order within each wave.

A SIMD has a slot every four cycles. In it each wave may issue one instruction, and each port
(vector, scalar, memory) takes one. Waves that want the same port are served by priority, then
matrix instructions first, then by age.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field

from cdnasim.instruction import Instruction
from cdnasim.timing import operations as ops
from cdnasim.timing.chip import SIMDS, resident_workgroups
from cdnasim.timing.lds_path import LdsPath
from cdnasim.timing.memory_path import Company, MemoryPath
from cdnasim.timing.operations import SLOT, Cause, Operation, whole_slots
from cdnasim.timing.parameters import Parameters, parameters
from cdnasim.timing.trace import Stream, Trace

_MOST_IN_FLIGHT = {"vmcnt": 63, "lgkmcnt": 15}  # what the counters can hold
_FETCH_BYTES_PER_SLOT = 8
_RANKS = 8  # four priorities, with and without a matrix instruction


@dataclass
class WaveLog:
    """For each instruction: when it issued, when the wave could go on, and what held it back."""

    stream: Stream
    operations: list[Operation]
    simd: int = 0
    start: int = 0
    issued: list[int] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)
    held_by: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    trace: Trace
    chip: Parameters
    waves: list[WaveLog]
    cycles: int  # from the first workgroup's dispatch until the last store has reached memory


def run(trace: Trace, chip: Parameters | None = None, company: Company | None = None) -> Run:
    """Times all the trace's workgroups on one CU, as many at once as fit there."""
    chip = chip or parameters(trace.kernel.arch)
    unit = _ComputeUnit(trace, chip, company or Company())
    return Run(trace, chip, [wave.log for wave in unit.waves], unit.finish())


@dataclass(slots=True)
class _Simd:
    waves: int = 0
    matrix_free: int = 0
    packed_free: int = 0
    vector_free: int = 0
    scalar_free: int = 0
    memory_free: int = 0
    # Loaded data and vector instructions compete for the register file.
    returns: list[tuple[int, int]] = field(default_factory=list)  # a heap of (time, cycles)
    returned_at: int = 0
    owed: float = 0  # less than a slot, carried over to the next load

    def expect(self, time: float, cycles: float) -> None:
        slots, self.owed = divmod(self.owed + cycles, SLOT)
        if slots:
            heapq.heappush(self.returns, (whole_slots(time - slots * SLOT), int(slots) * SLOT))

    def registers_free(self, now: int) -> int:
        while self.returns and self.returns[0][0] <= now:
            time, cycles = heapq.heappop(self.returns)
            self.returned_at = max(self.returned_at, time) + cycles
        return self.returned_at


@dataclass(slots=True)
class _Workgroup:
    waves: list["_Wave"] = field(default_factory=list)
    running: int = 0
    at_barrier: list["_Wave"] = field(default_factory=list)
    end: int = 0


@dataclass(slots=True)
class _Wave:
    age: int
    log: WaveLog
    workgroup: _Workgroup
    simd: _Simd = field(default_factory=_Simd)
    position: int = 0
    next_touch: int = 0
    priority: int = 0
    held_by: int = Cause.FETCH
    fetch: int = -1
    next_fetch_at: int = 0
    fresh_scalars: int = 0  # written by vector instructions, and not yet visible
    fresh_until: int = 0
    # When each of its requests completes, oldest first.
    vector_done: list[float] = field(default_factory=list)
    lds_done: list[float] = field(default_factory=list)
    scalar_done: list[float] = field(default_factory=list)


class _ComputeUnit:
    def __init__(self, trace: Trace, chip: Parameters, company: Company) -> None:
        self._chip, self._resident = chip, resident_workgroups(trace, chip)
        self._lds, self._memory = LdsPath(chip), MemoryPath(chip, company, trace.buffers)
        self._simds = [_Simd() for _ in range(SIMDS)]
        self._straddle_cycles = whole_slots(chip.straddle_cycles)
        self._fetch_cycles = SLOT * int(chip.fetch_bytes) // _FETCH_BYTES_PER_SLOT
        self._packed_gap = whole_slots(chip.packed_gap_cycles)
        self._ready: list[int] = []  # a heap of (time, rank, age), packed into one integer
        self._waiting: deque[_Workgroup] = deque()
        self._end = 0
        self.waves: list[_Wave] = []

        executed: set[Instruction] = set().union(*(x.instructions for x in trace.streams))
        decoded = {instruction: ops.operation(instruction, chip) for instruction in executed}
        for streams in trace.workgroups:
            workgroup = _Workgroup(running=len(streams))
            for stream in streams:
                log = WaveLog(stream, [decoded[x] for x in stream.instructions])
                workgroup.waves.append(_Wave(len(self.waves), log, workgroup))
                self.waves.append(workgroup.waves[-1])
            self._waiting.append(workgroup)

    def finish(self) -> int:
        for _ in range(self._resident):
            self._dispatch(0)
        ready, waves, count = self._ready, self.waves, len(self.waves)
        while ready:
            key = heapq.heappop(ready)
            wave, now = waves[key % count], key // (count * _RANKS)
            operation = wave.log.operations[wave.position]
            earliest = self._earliest(wave, operation, now)
            if earliest > now:
                heapq.heappush(ready, key + whole_slots(earliest - now) * count * _RANKS)
            else:
                self._issue(wave, operation, now)
        return max(self._end, whole_slots(self._memory.memory_free))

    def _dispatch(self, now: int) -> None:
        if not self._waiting:
            return
        for wave in self._waiting.popleft().waves:
            wave.log.simd = min(range(SIMDS), key=lambda n: self._simds[n].waves)
            wave.simd = self._simds[wave.log.simd]
            wave.simd.waves += 1
            wave.log.start = now + whole_slots(self._chip.workgroup_start_cycles)
            self._queue(wave, wave.log.start)

    def _queue(self, wave: _Wave, time: int) -> None:
        """Makes the wave's next instruction a candidate from `time` on."""
        operation = wave.log.operations[wave.position]
        if operation.fetch != wave.fetch:
            wave.fetch, wave.next_fetch_at = operation.fetch, time + self._fetch_cycles
        if operation.straddles and time < wave.next_fetch_at:
            time += self._straddle_cycles
            wave.held_by = Cause.FETCH
        rank = 2 * (3 - wave.priority) + (operation.kind != ops.MATRIX)
        heapq.heappush(self._ready, (time * _RANKS + rank) * len(self.waves) + wave.age)

    def _earliest(self, wave: _Wave, operation: Operation, now: int) -> float:
        """A later time at which to ask again, with the cause noted; or `now`."""
        kind, simd = operation.kind, wave.simd
        limits: tuple[tuple[float, Cause], ...]
        if kind == ops.VECTOR:
            limits = (
                (simd.vector_free, Cause.VECTOR_PORT),
                (simd.registers_free(now), Cause.REGISTER_RETURN),
            )
        elif kind == ops.MATRIX:
            limits = (simd.matrix_free, Cause.MATRIX_PIPE), (simd.vector_free, Cause.VECTOR_PORT)
        elif kind == ops.PACKED:
            limits = (
                (simd.packed_free, Cause.PACKED_AFTER_MATRIX),
                (simd.vector_free, Cause.VECTOR_PORT),
                (simd.registers_free(now), Cause.REGISTER_RETURN),
            )
        elif kind == ops.LDS:
            limits = (
                (self._lds.accepts_at(wave.log.simd // 2, operation.detail == 0), Cause.LDS_QUEUE),
                (_falls_to(wave.lds_done, _MOST_IN_FLIGHT["lgkmcnt"] - 1), Cause.LDS_QUEUE),
                (simd.memory_free, Cause.OTHER_PORT),
            )
        elif kind == ops.VMEM:
            limits = (
                (self._memory.accepts_at(), Cause.MEMORY_QUEUE),
                (_falls_to(wave.vector_done, _MOST_IN_FLIGHT["vmcnt"] - 1), Cause.MEMORY_QUEUE),
                (simd.memory_free, Cause.OTHER_PORT),
            )
        elif kind == ops.WAIT:
            assert isinstance(operation.detail, tuple)
            vmcnt, lgkmcnt = operation.detail
            wave.scalar_done = [time for time in wave.scalar_done if time > now]
            pending = wave.lds_done
            if wave.scalar_done:
                pending = sorted(pending[-_MOST_IN_FLIGHT["lgkmcnt"] :] + wave.scalar_done)
            waits = (
                (_falls_to(wave.vector_done, vmcnt), Cause.VMCNT),
                (_falls_to(pending, lgkmcnt), Cause.LGKMCNT),
            )
            limits = (max(waits),)
        elif kind in (ops.SCALAR, ops.SMEM, ops.BRANCH):
            fresh = wave.fresh_until if operation.scalars & wave.fresh_scalars else 0
            port = 0 if kind == ops.BRANCH else simd.scalar_free
            limits = (fresh, Cause.VECTOR_RESULT), (port, Cause.OTHER_PORT)
        else:
            return now
        for time, cause in limits:
            if time > now:
                wave.held_by = cause
                return time
        return now

    def _issue(self, wave: _Wave, operation: Operation, now: int) -> None:
        kind, hold, port, detail, scalars = operation[:5]
        simd, log, end = wave.simd, wave.log, now + hold
        log.issued.append(now)
        log.held_by.append(wave.held_by)
        wave.position += 1
        if kind == ops.VECTOR or kind == ops.PACKED:
            simd.vector_free = now + port
            if scalars:
                wave.fresh_scalars = scalars | (wave.fresh_scalars if wave.fresh_until > now else 0)
                wave.fresh_until = now + whole_slots(self._chip.vector_to_scalar_cycles)
        elif kind == ops.MATRIX:
            assert isinstance(detail, int)
            simd.vector_free, simd.matrix_free = now + port, now + detail
            simd.packed_free = simd.matrix_free + self._packed_gap
        elif kind == ops.SCALAR:
            simd.scalar_free = now + port
        elif kind in (ops.LDS, ops.VMEM, ops.SMEM):
            self._request(wave, operation, now)
        elif kind == ops.BRANCH:
            branch, target = log.stream.instructions[wave.position - 1 : wave.position + 1]
            if target.address != branch.address + branch.size:
                end = now + whole_slots(self._chip.taken_branch_cycles)
        elif kind == ops.PRIORITY:
            assert isinstance(detail, int)
            wave.priority = detail
        elif kind == ops.BARRIER:
            wave.workgroup.at_barrier.append(wave)
            self._release(wave.workgroup, now)
            return
        elif kind == ops.END:
            log.ended.append(end)
            self._retire(wave, now)
            return
        log.ended.append(end)
        self._queue(wave, end)

    def _request(self, wave: _Wave, operation: Operation, now: int) -> None:
        touches = wave.log.stream.touches[wave.next_touch]
        wave.next_touch += 1
        if operation.kind == ops.SMEM:
            wave.simd.scalar_free = now + operation.port
            wave.scalar_done.append(self._memory.scalar_load(now, touches[0]))
            return
        wave.simd.memory_free = now + operation.port
        if operation.kind == ops.LDS:
            done = self._lds.request(now, wave.log.simd // 2, operation.hold - SLOT, touches)
            wave.lds_done.append(max([done, *wave.lds_done[-1:]]))
        else:
            done = self._memory.request(now, touches[0])
            wave.vector_done.append(done)
            if len(touches) > 1:
                self._lds.expect(done, touches[1])
        assert isinstance(operation.detail, int)
        wave.simd.expect(done, operation.detail * self._chip.register_return_cycles)

    def _release(self, workgroup: _Workgroup, now: int) -> None:
        """Opens the barrier if every wave that still runs is at it."""
        if len(workgroup.at_barrier) < workgroup.running:
            return
        time = now + whole_slots(self._chip.barrier_cycles)
        for wave in workgroup.at_barrier:
            wave.log.ended.append(time)
            self._queue(wave, time)
        workgroup.at_barrier.clear()

    def _retire(self, wave: _Wave, now: int) -> None:
        """A wave keeps its registers until its stores are acknowledged."""
        workgroup = wave.workgroup
        workgroup.end = max(workgroup.end, now + SLOT, whole_slots(_falls_to(wave.vector_done, 0)))
        workgroup.running -= 1
        wave.simd.waves -= 1
        self._release(workgroup, now)
        if not workgroup.running:
            self._end = max(self._end, workgroup.end)
            self._dispatch(workgroup.end)


def _falls_to(done: list[float], count: int | None) -> float:
    """When no more than `count` of these requests are outstanding."""
    return 0 if count is None or len(done) <= count else done[-count - 1]
