"""Launches a kernel: runs its workgroups, barrier to barrier, under the checks."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cdnasim import entry, semantics
from cdnasim.checks import Check, LdsRaces, WaitCounters, WaitStates
from cdnasim.code_object import Kernel
from cdnasim.cohort import LANES, Cohort, Machine
from cdnasim.faults import BarrierMismatch, Fault, OutOfBounds
from cdnasim.instruction import Instruction, Unit
from cdnasim.memory import Access, Buffer, GlobalMemory, Lds
from cdnasim.semantics import control

NAN_POISON = 0x7FFF7FFF  # NaN as fp32, and in every bf16, fp16 and OCP FP8 field
_LDS_CAPACITY_BYTES = {"gfx942": 64 << 10, "gfx950": 160 << 10}
_VECTOR_REGISTERS_PER_CU = 4 * 512
_WAVES_PER_BATCH = 128  # more would push the register files out of the host's cache

# Called after each instruction with the waves that ran it, numbered through the whole launch.
Observer = Callable[[Instruction, NDArray, Sequence[Access]], None]


@dataclass
class Report:
    executed: Counter[Instruction] = field(default_factory=Counter)  # waves that ran each

    @property
    def wave_instructions(self) -> int:
        return self.executed.total()


def launch(
    kernel: Kernel,
    arguments: bytes,
    grid: Sequence[int],
    block: Sequence[int],
    buffers: Iterable[Buffer],
    *,
    dynamic_lds_bytes: int = 0,
    checks: Check = Check.ALL,
    poison: int = NAN_POISON,
    converts_truncate: bool = False,
    workgroups: Sequence[int] | None = None,
    observer: Observer | None = None,
) -> Report:
    """Runs a kernel to its end, or raises a `Fault` that names the instruction.

    `arguments` are the raw bytes of the kernel's argument segment; pointers in them are host
    addresses inside `buffers`. `grid` counts workgroups and `block` counts threads. `workgroups`
    picks some of the grid, by flat index with x fastest. With `converts_truncate`,
    `v_cvt_pk_u8_f32` and `v_cvt_pknorm_u16_f32`, whose rounding is undocumented, round down and
    not to nearest even.
    """
    grid3, block3 = _three_axes("grid", grid), _three_axes("block", block)
    if dynamic_lds_bytes < 0:
        raise ValueError(f"dynamic_lds_bytes is negative: {dynamic_lds_bytes}")
    lds_bytes = -(-(kernel.lds_bytes + dynamic_lds_bytes) // 4) * 4
    waves_per_workgroup = _check_resources(kernel, math.prod(block3), lds_bytes)
    own = {
        "arguments": entry.argument_segment(kernel, arguments, grid3, block3, dynamic_lds_bytes),
        "dispatch_packet": entry.dispatch_packet(grid3, block3),
        "image": np.frombuffer(kernel.code.image, np.uint8),
    }
    pointers = {name: array.ctypes.data for name, array in own.items()}
    memory = GlobalMemory([*buffers, *(Buffer.of(array, False) for array in own.values())])
    count = math.prod(grid3)
    chosen = np.arange(count) if workgroups is None else np.array(workgroups, np.int64)
    if ((chosen < 0) | (chosen >= count)).any():
        raise ValueError(f"workgroups must lie in the grid's {count}, not {workgroups}")
    ids = np.stack(np.unravel_index(chosen, grid3, order="F"), axis=1)

    report, step = Report(), _WAVES_PER_BATCH // waves_per_workgroup
    try:
        with np.errstate(all="ignore"):
            for start in range(0, len(ids), step):
                some = ids[start : start + step]
                lds = Lds(len(some), lds_bytes, poison)
                image = pointers["image"]
                machine = Machine(
                    kernel, image, memory, lds, waves_per_workgroup, poison, converts_truncate
                )
                cohort = entry.first_cohort(machine, some, block3, pointers)
                _Batch(cohort, checks, report, observer, start * waves_per_workgroup).run()
    except Fault as fault:
        fault.kernel = kernel.name
        raise
    return report


def _three_axes(name: str, sizes: Sequence[int]) -> entry.Dimensions:
    if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
        raise ValueError(f"{name} must be one to three positive sizes, not {tuple(sizes)}")
    x, y, z, *_ = *sizes, 1, 1
    return x, y, z


def _check_resources(kernel: Kernel, threads: int, lds_bytes: int) -> int:
    """Refuses what the hardware could not start. Returns the waves in a workgroup."""
    waves, most_threads = -(-threads // LANES), kernel.metadata[".max_flat_workgroup_size"]
    if threads > most_threads:
        raise ValueError(f"{kernel.name} takes blocks of {most_threads} threads, not {threads}")
    if 4 * -(-waves // 4) * kernel.vector_registers > _VECTOR_REGISTERS_PER_CU:
        raise ValueError(f"{waves} waves of {kernel.vector_registers} registers exceed a CU")
    if lds_bytes > _LDS_CAPACITY_BYTES[kernel.arch]:
        raise ValueError(f"{lds_bytes} bytes of LDS exceed what {kernel.arch} has")
    if not kernel.has_usual_float_mode:
        raise ValueError(f"{kernel.name} sets a rounding or denormal mode that is not simulated")
    return waves


@dataclass
class _Strand:
    """A cohort, and the history that the checks keep for it."""

    cohort: Cohort
    counters: WaitCounters
    states: WaitStates
    stopped_at: Instruction | None = None

    def branch_off(self, chosen: NDArray[np.bool_]) -> "_Strand":
        return _Strand(self.cohort.subset(chosen), copy.copy(self.counters), copy.copy(self.states))


class _Batch:
    """Some workgroups, run together."""

    def __init__(
        self,
        cohort: Cohort,
        checks: Check,
        report: Report,
        observer: Observer | None,
        first_wave: int,
    ) -> None:
        self._machine, self._checks, self._report = cohort.machine, checks, report
        self._observer, self._first_wave = observer, first_wave
        counters = WaitCounters(enforce=Check.WAIT_COUNTS in checks)
        states = WaitStates(self._machine.kernel.arch, strict=Check.NO_SLACK in checks)
        self._runnable = [_Strand(cohort, counters, states)]
        self._races = LdsRaces(self._machine, len(cohort.waves), checks)

    def run(self) -> None:
        while self._runnable:
            waiting: list[_Strand] = []
            ended: list[_Strand] = []
            while self._runnable:
                strand = self._runnable.pop()
                if self._advance(strand):
                    at_barrier = strand.stopped_at and strand.stopped_at.opcode == "s_barrier"
                    (waiting if at_barrier else ended).append(strand)
            if Check.BARRIERS in self._checks:
                _check_barrier(waiting, ended)
            self._races.end_interval([(strand.cohort, strand.counters) for strand in waiting])
            self._runnable = sorted(_merged(waiting), key=self._highest_wave)

    def _highest_wave(self, strand: _Strand) -> int:
        """Higher waves run first. Only a kernel with a race can tell."""
        return int((strand.cohort.waves % self._machine.waves_per_workgroup).max())

    def _advance(self, strand: _Strand) -> bool:
        """Runs to a barrier or the end and returns True, or splits and returns False."""
        cohort, kernel = strand.cohort, self._machine.kernel
        check_states = Check.WAIT_STATES in self._checks
        instruction = None
        try:
            while True:
                if not kernel.code.text_start <= cohort.pc < kernel.code.text_end:
                    raise OutOfBounds("execution leaves the code object")
                instruction = kernel.instruction_at(cohort.pc)
                execute = semantics.of(kernel, instruction)
                strand.counters.issue(instruction)
                if check_states:
                    strand.states.issue(instruction)
                cohort.pc += instruction.size
                accesses = execute(cohort, instruction) or ()
                if accesses:
                    self._races.record(cohort, strand.counters, instruction, accesses)
                self._report.executed[instruction] += len(cohort.waves)
                if self._observer:
                    self._observer(instruction, cohort.waves + self._first_wave, accesses)
                if instruction.unit is not Unit.CONTROL:
                    continue
                if instruction.opcode in ("s_barrier", "s_endpgm"):
                    strand.stopped_at = instruction
                    return True
                if not self._follow(strand, control.next_pcs(cohort, instruction)):
                    return False
        except Fault as fault:
            fault.instruction = fault.instruction or instruction
            raise

    def _follow(self, strand: _Strand, pcs: NDArray | None) -> bool:
        """Takes a branch. Returns False if the waves part ways, and queues the parts."""
        if pcs is None:
            return True
        targets = set(pcs.tolist())
        if len(targets) == 1:
            strand.cohort.pc = targets.pop()
            return True
        for target in sorted(targets):
            part = strand.branch_off(pcs == target)
            part.cohort.pc = target
            self._runnable.append(part)
        return False


def _check_barrier(waiting: list[_Strand], ended: list[_Strand]) -> None:
    for stuck in waiting:
        for gone in ended:
            if np.isin(stuck.cohort.workgroups, gone.cohort.workgroups).any():
                reason = f"another wave of the workgroup ended at {gone.stopped_at} without it"
                raise BarrierMismatch(reason, stuck.stopped_at)


def _merged(strands: list[_Strand]) -> list[_Strand]:
    alike = defaultdict(list)
    for strand in strands:
        history = strand.counters.state, strand.states.state
        alike[strand.cohort.pc, strand.cohort.saturates, history].append(strand)
    for first, *others in alike.values():
        if others:
            first.cohort.absorb([other.cohort for other in others])
    return [first for first, *_ in alike.values()]
