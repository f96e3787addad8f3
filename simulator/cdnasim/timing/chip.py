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


def makespan(durations: Sequence[float], chip: Parameters, resident: int = 1) -> float:
    """Workgroup i goes to XCD i mod 8, and there, in order, to the first slot that falls free."""
    xcds = int(chip.xcds)
    longest = 0.0
    for xcd in range(xcds):
        slots = [0.0] * (int(chip.compute_units) // xcds * resident)
        for duration in durations[xcd::xcds]:
            heapq.heapreplace(slots, slots[0] + duration)
        longest = max(longest, *slots)
    return longest


def launch_overhead(trace: Trace, chip: Parameters) -> float:
    """What a launch costs once: the gap before it, and filling the instruction cache."""
    return chip.launch_cycles + chip.cold_code_cycles * trace.code_bytes / _CODE_LINE_BYTES
