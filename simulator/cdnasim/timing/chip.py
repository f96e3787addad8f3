"""From workgroups to a launch: how many share a CU, where each runs, and what starting costs."""

import heapq
from collections.abc import Sequence

from cdnasim.timing.parameters import Parameters
from cdnasim.timing.trace import Trace

SIMDS = 4
_REGISTERS_PER_SIMD = 512
_WAVES_PER_SIMD = 8
_CODE_LINE_BYTES = 64


def resident_workgroups(trace: Trace, chip: Parameters) -> int:
    waves = SIMDS * min(_WAVES_PER_SIMD, _REGISTERS_PER_SIMD // trace.kernel.vector_registers)
    by_waves = waves // len(trace.workgroups[0])
    return min(by_waves, int(chip.lds_bytes // trace.lds_bytes)) if trace.lds_bytes else by_waves


def deal(durations: Sequence[float], chip: Parameters) -> list[list[int]]:
    """The workgroups that each CU runs, one at a time.

    Workgroup i goes to XCD i mod 8, and there, in order, to the first CU that falls free.
    """
    xcds, units = int(chip.xcds), int(chip.compute_units)
    queues: list[list[int]] = [[] for _ in range(units)]
    free = [[(0.0, unit) for unit in range(xcd, units, xcds)] for xcd in range(xcds)]
    for workgroup, duration in enumerate(durations):
        time, unit = free[workgroup % xcds][0]
        heapq.heapreplace(free[workgroup % xcds], (time + duration, unit))
        queues[unit].append(workgroup)
    return queues


def makespan(durations: Sequence[float], chip: Parameters) -> float:
    return max(sum(durations[n] for n in queue) for queue in deal(durations, chip))


def launch_overhead(trace: Trace, chip: Parameters) -> float:
    """What a launch costs once: the gap before it, and filling the instruction cache."""
    return chip.launch_cycles + chip.cold_code_cycles * trace.code_bytes / _CODE_LINE_BYTES
