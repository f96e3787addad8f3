"""Where a run's cycles went: by cause and by instruction."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cdnasim.instruction import Instruction
from cdnasim.timing import operations as ops
from cdnasim.timing.chip import SIMDS
from cdnasim.timing.compute_unit import Run, WaveLog
from cdnasim.timing.lds_path import LdsPath
from cdnasim.timing.operations import Cause


@dataclass
class Line:
    """One instruction of the listing, summed over the waves that ran it."""

    count: int = 0
    cycles: Counter[Cause] = field(default_factory=Counter)  # that waves spent on it
    idle: Counter[Cause] = field(default_factory=Counter)  # matrix-pipe cycles lost there
    conflict_cycles: int = 0


@dataclass
class Profile:
    """An idle cycle of a matrix pipe is put down to what the wave that ends the gap was doing."""

    cycles: int
    matrix_cycles: int = 0  # summed over the SIMDs, like every count below
    matrix_instructions: int = 0
    vector_cycles: int = 0  # for which the vector port was held, by matrix instructions too
    lds_cycles: int = 0
    lds_bytes: int = 0
    l1_bytes: int = 0
    lines: defaultdict[Instruction, Line] = field(default_factory=lambda: defaultdict(Line))

    @property
    def matrix_busy(self) -> float:
        return self.matrix_cycles / (SIMDS * self.cycles)

    @property
    def conflict_cycles(self) -> int:
        return sum(line.conflict_cycles for line in self.lines.values())

    @property
    def idle(self) -> dict[Cause, float]:
        """Shares of all cycles. With `matrix_busy` they add up to 1."""
        total = sum((line.idle for line in self.lines.values()), Counter[Cause]())
        total[Cause.OUTSIDE] = SIMDS * self.cycles - self.matrix_cycles - total.total()
        return {cause: n / (SIMDS * self.cycles) for cause, n in total.most_common() if n > 0}

    @property
    def wave_time(self) -> dict[Cause, float]:
        """Shares of the waves' own time."""
        total = sum((line.cycles for line in self.lines.values()), Counter[Cause]())
        return {cause: n / total.total() for cause, n in total.most_common()}

    def summary(self, worst: int = 12) -> str:
        each = max(1, self.matrix_instructions)
        ranked = sorted(self.lines, key=lambda x: -self.lines[x].idle.total())[:worst]
        return "\n".join(
            [
                f"{self.cycles} cycles (modelled); busy: matrix pipe {self.matrix_busy:.1%}, "
                f"vector port {self.vector_cycles / SIMDS / self.cycles:.1%}, "
                f"LDS {self.lds_cycles / self.cycles:.1%} "
                f"({self.conflict_cycles} cycles of bank conflicts)",
                f"bytes per matrix instruction: LDS {self.lds_bytes / each:.0f}, "
                f"L1 {self.l1_bytes / each:.0f}",
                f"matrix pipe idle: {_shares(self.idle)}",
                f"waves' time: {_shares(self.wave_time)}",
                self._table(ranked),
            ]
        )

    def listing(self) -> str:
        """Every instruction that ran, in address order."""
        return self._table(sorted(self.lines, key=lambda instruction: instruction.address))

    def _table(self, instructions: list[Instruction]) -> str:
        rows = ["address  count  cycles    idle  conflict  (each per execution)"]
        for instruction in instructions:
            line = self.lines[instruction]
            causes = line.idle or line.cycles
            cycles, idle, conflict = (
                total / max(1, line.count)
                for total in (line.cycles.total(), line.idle.total(), line.conflict_cycles)
            )
            rows.append(
                f"{instruction.address:7x} {line.count:6} {cycles:7.1f} {idle:7.1f} {conflict:9.1f}"
                f"  {causes.most_common(1)[0][0]!s:20}{instruction.text}"
            )
        return "\n".join(rows)


def profile(run: Run, start: int = 0, end: int | None = None) -> Profile:
    """The whole run, or the cycles from `start` to `end`, such as a stretch of a loop."""
    end = run.cycles if end is None else end
    if not 0 <= start < end <= run.cycles:
        raise ValueError(f"cycles {start} to {end} are not within the run's {run.cycles}")
    result, lds = Profile(end - start), LdsPath(run.chip)
    for simd in range(SIMDS):
        waves = [wave for wave in run.waves if wave.simd == simd]
        spans = sorted((*span, n) for n, wave in enumerate(waves) for span in matrix_spans(wave))
        begins, ends, owners = np.array(spans, np.int64).reshape(-1, 3).T
        begins, ends = begins.clip(start, end), ends.clip(start, end)
        result.matrix_cycles += int((ends - begins).sum())
        gap_starts = np.concatenate([[start], ends])[:-1]
        for n, wave in enumerate(waves):
            _add_times(result, wave, gap_starts[owners == n], begins[owners == n], start, end)
            _add_counts(result, wave, lds, start, end)
    return result


def matrix_spans(wave: WaveLog) -> list[tuple[int, int]]:
    """When the wave's instructions held the matrix pipe."""
    return [
        (time, time + operation.detail)
        for time, operation in zip(wave.issued, wave.operations, strict=True)
        if operation.kind == ops.MATRIX and isinstance(operation.detail, int)
    ]


def _add_times(
    result: Profile, wave: WaveLog, gap_starts: NDArray, gap_ends: NDArray, start: int, end: int
) -> None:
    """Each instruction is two intervals: held back, and issuing."""
    edges = np.concatenate([[wave.start], np.stack([wave.issued, wave.ended], axis=1).ravel()])
    edges = edges.clip(start, end)
    lost = np.cumsum(gap_ends - gap_starts)
    corners = np.stack([gap_starts, gap_ends], axis=1).ravel()
    heights = np.stack([lost - (gap_ends - gap_starts), lost], axis=1).ravel()
    idle = np.diff(np.interp(edges, [start, *corners], [0, *heights])).round().astype(int).tolist()
    lengths = np.diff(edges)
    for interval in np.flatnonzero(lengths).tolist():
        position, issuing = divmod(interval, 2)
        cause = wave.operations[position].cause if issuing else Cause(wave.held_by[position])
        line = result.lines[wave.stream.instructions[position]]
        line.cycles[cause] += int(lengths[interval])
        if idle[interval]:
            line.idle[cause] += idle[interval]


def _add_counts(result: Profile, wave: WaveLog, lds: LdsPath, start: int, end: int) -> None:
    all_touches = iter(wave.stream.touches)
    for instruction, operation, time in zip(
        wave.stream.instructions, wave.operations, wave.issued, strict=True
    ):
        kind = operation.kind
        touches = next(all_touches) if kind in (ops.LDS, ops.VMEM, ops.SMEM) else ()
        if not start <= time < end:
            continue
        line = result.lines[instruction]
        line.count += 1
        if kind in (ops.MATRIX, ops.VECTOR, ops.PACKED):
            result.vector_cycles += operation.port
            result.matrix_instructions += kind == ops.MATRIX
        elif kind == ops.VMEM:
            result.l1_bytes += touches[0].pattern.size
            touches = touches[1:]
        if kind == ops.LDS or (kind == ops.VMEM and touches):
            cost = lds.cost(touches)
            result.lds_cycles += cost.cycles
            result.lds_bytes += cost.bytes
            line.conflict_cycles += cost.conflict_cycles


def _shares(shares: Mapping[Cause, float]) -> str:
    return ", ".join(f"{cause!s} {share:.1%}" for cause, share in shares.items() if share >= 0.0005)
