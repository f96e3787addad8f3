"""A CU's LDS: its banks, and the queue and the two buses of each pair of SIMDs."""

from collections import deque
from functools import cache
from typing import NamedTuple

import numpy as np

from cdnasim.cohort import LANES
from cdnasim.memory import IDLE
from cdnasim.timing.parameters import Parameters
from cdnasim.timing.trace import Pattern, Touch

_BANK_BYTES = 4
_CROSSBAR_BYTES = 4 * LANES  # what a permute or a swizzle moves

# The quads of lanes that a 16-byte read serves together, by the number of banks [SH, HK].
# The upper 32 lanes repeat them. Every other access is served in runs of consecutive lanes.
_WIDE_READ_QUADS = {32: ((0, 5), (1, 4), (2, 7), (3, 6)), 64: ((0, 3, 5, 6), (1, 2, 4, 7))}


class BankCost(NamedTuple):
    cycles: int
    conflict_cycles: int  # the part that a perfect layout would save
    bytes: int


def bank_cost(pattern: Pattern, chip: Parameters) -> BankCost:
    """Each phase lasts as many cycles as its busiest bank has distinct words.

    Atomics on one word are taken to follow one another, and to read and then write it.
    """
    banks = int(chip.lds_write_banks if pattern.is_write else chip.lds_read_banks)
    words_per_lane = -(-pattern.width // _BANK_BYTES)
    phases = _phases(banks, words_per_lane, pattern.is_write)
    cycles = 0
    for lanes in phases:
        starts = [a // _BANK_BYTES for a in pattern.offsets[lanes].tolist() if a != IDLE]
        load = [0] * banks
        words = [start + n for start in starts for n in range(words_per_lane)]
        for word in 2 * words if pattern.is_atomic else set(words):
            load[word % banks] += 1
        cycles += max(1, *load)
    return BankCost(cycles, cycles - len(phases), pattern.size)


@cache
def _phases(banks: int, words_per_lane: int, is_write: bool) -> np.ndarray:
    """[phase, lane]."""
    if words_per_lane <= 2 or is_write:
        lanes = banks // (4 if words_per_lane == 3 else words_per_lane)
        return np.arange(LANES).reshape(-1, lanes)
    lower = np.array(
        [[4 * q + n for q in row for n in range(4)] for row in _WIDE_READ_QUADS[banks]]
    )
    return np.concatenate([lower, lower + LANES // 2])


class LdsPath:
    def __init__(self, chip: Parameters) -> None:
        self._chip = chip
        self._costs: dict[Pattern, BankCost] = {}
        self._banks_free = 0.0
        self._send_free, self._return_free = [0.0, 0.0], [0.0, 0.0]
        entries = int(chip.lds_queue_entries)
        self._queues = [deque([0.0] * entries, entries) for _ in range(2)]  # when each was served
        self._arriving: deque[tuple[float, int]] = deque()

    def cost(self, touches: tuple[Touch, ...]) -> BankCost:
        if not touches:
            return BankCost(_CROSSBAR_BYTES // _BANK_BYTES // int(self._chip.lds_read_banks), 0, 0)
        for pattern, _ in touches:
            if pattern not in self._costs:
                self._costs[pattern] = bank_cost(pattern, self._chip)
        if len(touches) == 1:
            return self._costs[touches[0].pattern]
        return BankCost(*map(sum, zip(*(self._costs[x.pattern] for x in touches), strict=True)))

    def accepts_at(self, pair: int, is_write: bool) -> float:
        """The queue holds no data, so a write stays in its wave until the queue is empty."""
        return max(self._queues[pair][-1 if is_write else 0], self._send_free[pair])

    def request(self, now: int, pair: int, send_cycles: int, touches: tuple[Touch, ...]) -> float:
        """Returns when the instruction's counter falls. `send_cycles` is for its data alone."""
        cost = self.cost(touches)
        arrival = self._send_free[pair] = now + send_cycles
        while self._arriving and self._arriving[0][0] <= arrival:
            time, cycles = self._arriving.popleft()
            self._banks_free = max(self._banks_free, time) + cycles
        start = max(arrival, self._banks_free)
        end = self._banks_free = start + cost.cycles
        if not (touches and touches[0].pattern.is_write):
            on_bus = (cost.bytes or _CROSSBAR_BYTES) / self._chip.lds_return_rate
            end = self._return_free[pair] = max(end, max(start, self._return_free[pair]) + on_bus)
        self._queues[pair].append(end)
        return end + self._chip.lds_latency

    def expect(self, time: float, touch: Touch) -> None:
        """A load straight from memory will take the banks at `time`."""
        self._arriving.append((time, self.cost((touch,)).cycles))
