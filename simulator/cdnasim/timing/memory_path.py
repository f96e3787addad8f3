"""One CU's way to memory: its queue and L1, and its share of the L2 and of memory bandwidth."""

from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from cdnasim.memory import IDLE, Buffer
from cdnasim.timing.operations import SLOT
from cdnasim.timing.parameters import Parameters
from cdnasim.timing.trace import REGION_BITS, Pattern, Touch

_SCALAR_LINE_BYTES = 64
_WRITE_BYTES = 64  # the smallest write to the L2


@dataclass(frozen=True)
class Company:
    """The other CUs, which are taken to do the same kind of work in step with this one."""

    busy_units: float | None = None  # on the whole chip, this one included; by default all
    # How many CUs of this XCD read the same lines of a buffer. One fill of the L2 serves them all.
    sharers: Mapping[Buffer, float] = field(default_factory=dict)


class _Cache(OrderedDict[int, float]):
    """Fully associative and least recently used: when each line's data is there."""

    def __init__(self, lines: float) -> None:
        super().__init__()
        self._capacity = lines

    def put(self, line: int, time: float) -> None:
        self[line] = time
        self.move_to_end(line)
        if len(self) > self._capacity:
            self.popitem(last=False)


class MemoryPath:
    def __init__(self, chip: Parameters, company: Company, buffers: tuple[Buffer, ...]) -> None:
        self._chip = chip
        busy = min(company.busy_units or chip.compute_units, chip.compute_units)
        on_xcd = max(1.0, busy / chip.xcds)
        self._read_cycles = chip.line_bytes / min(chip.l2_port_rate, chip.l2_read_rate / on_xcd)
        self._write_cycles = _WRITE_BYTES / min(chip.l2_port_rate, chip.l2_write_rate / on_xcd)
        self._cycles_per_byte = busy / chip.memory_rate
        self._sharers = {n: company.sharers.get(buffer, 1) for n, buffer in enumerate(buffers)}

        self._l1 = _Cache(chip.l1_bytes / chip.line_bytes)
        self._l2 = _Cache(chip.l2_bytes / chip.line_bytes / on_xcd)
        self._scalar: dict[int, float] = {}
        self._shapes: dict[Pattern, tuple[list[int], int, int]] = {}
        entries = int(chip.memory_queue_entries)
        self._queue = deque([0.0] * entries, entries)  # when each entry reached the L1
        # When each line in flight is handed over. The L1 has room for no more than it holds.
        self._in_flight: deque[float] = deque(maxlen=int(chip.l1_bytes / chip.line_bytes))
        self._l1_free = self._l2_free = self._last_return = 0.0
        self.memory_free = 0.0

    def accepts_at(self) -> float:
        return self._queue[0]

    def request(self, now: int, touch: Touch) -> float:
        """Returns when a vector load or store completes. They do so in order, across the CU."""
        chip = self._chip
        lines, pieces, size = self._shape(touch.pattern)
        first = touch.base // int(chip.line_bytes)
        lines = [first + line for line in lines]
        cycles = max(SLOT, size / chip.l1_rate, len(lines) * chip.l1_line_cycles)
        start = max(now, self._l1_free)
        if touch.pattern.is_write:
            missing, ready = [], self._store(start, lines, pieces, size)
        else:
            missing = [line for line in lines if line not in self._l1]
            excess = len(self._in_flight) + len(missing) - (self._in_flight.maxlen or 0)
            if excess > 0:
                start = max(start, self._in_flight[excess - 1])
            ready = self._load(start, lines, self._sharers.get(touch.base >> REGION_BITS, 1))
        self._queue.append(start)
        # A store stays in the L1's pipeline until the L2 has taken it.
        self._l1_free = max(start + cycles, self._l2_free if touch.pattern.is_write else 0)
        done = self._last_return = max(ready, self._last_return + cycles)
        self._in_flight.extend([done] * len(missing))
        return done

    def scalar_load(self, now: int, touch: Touch) -> float:
        line = (touch.base + int(touch.pattern.offsets[0])) // _SCALAR_LINE_BYTES
        there = self._scalar.setdefault(line, now + self._chip.scalar_miss_latency)
        return max(there, now + self._chip.scalar_hit_latency)

    def _load(self, start: float, lines: list[int], sharers: float) -> float:
        """A line that is new to this CU pays memory's latency even if it is shared: CUs in step
        all wait for the same fill."""
        chip, l1, l2 = self._chip, self._l1, self._l2
        fill_cycles = chip.line_bytes * self._cycles_per_byte / sharers
        ready = start + chip.l1_latency
        for line in lines:
            there = l1.get(line)
            if there is None:
                self._l2_free = max(self._l2_free, start) + self._read_cycles
                filled = l2.get(line)
                if filled is None:
                    self.memory_free = max(self.memory_free, start) + fill_cycles
                    filled = max(self.memory_free, self._l2_free) + chip.memory_latency
                l2.put(line, filled)
                there = max(filled, self._l2_free + chip.l2_latency)
            l1.put(line, there)
            ready = max(ready, there)
        return ready

    def _store(self, start: float, lines: list[int], pieces: int, size: int) -> float:
        """The L2 acknowledges it and merges partial lines; the write-back takes bandwidth later."""
        self._l2_free = max(self._l2_free, start) + pieces * self._write_cycles
        self.memory_free = max(self.memory_free, start) + size * self._cycles_per_byte
        for line in lines:
            self._l2.put(line, self._l2_free)
        return self._l2_free + self._chip.l2_latency

    def _shape(self, pattern: Pattern) -> tuple[list[int], int, int]:
        """The lines it touches, how many writes to the L2 it would be, and its bytes."""
        if pattern not in self._shapes:
            starts = pattern.offsets[pattern.offsets != IDLE]
            ends = np.concatenate([starts, starts + pattern.width - 1])
            lines = np.unique(ends // int(self._chip.line_bytes)).tolist()
            self._shapes[pattern] = lines, len(np.unique(ends // _WRITE_BYTES)), pattern.size
        return self._shapes[pattern]
