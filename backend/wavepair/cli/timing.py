"""Times rivals against each other, in turns and at sustained clocks."""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple

ROUNDS = 5
# A power-limited GPU settles on a different clock for each kernel, so a turn starts untimed.
_SETTLING_SHARE = 1 / 3


class Contender(NamedTuple):
    name: str
    call: Callable[[], Any]
    # Entered once around many calls, so that selecting a backend is not timed.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


class Timing(NamedTuple):
    microseconds: float  # of one call: the median over the rounds
    spread: float  # slowest round minus fastest, over the median


def interleaved(
    contenders: Sequence[Contender], seconds: float, synchronize: Callable[[], None]
) -> dict[str, Timing]:
    """Gives each contender about `seconds` of back-to-back calls, host time included."""

    def pace(contender: Contender, calls: int) -> float:
        with contender.context():
            synchronize()
            start = perf_counter()
            for _ in range(calls):
                contender.call()
            synchronize()
            return (perf_counter() - start) / calls

    paces: dict[str, list[float]] = {}
    for contender in contenders:
        pace(contender, 1)  # may compile
        paces[contender.name] = [pace(contender, 2)]
    turn = seconds / (ROUNDS + 1)  # the first round only heats the GPU
    for number in range(ROUNDS + 1):
        # Each round starts one place later, so nobody always inherits the same rival's heat.
        for place in range(len(contenders)):
            contender = contenders[(number + place) % len(contenders)]
            calls = turn / paces[contender.name][-1]
            pace(contender, math.ceil(calls * _SETTLING_SHARE))
            paces[contender.name].append(pace(contender, math.ceil(calls * (1 - _SETTLING_SHARE))))
    return {name: _summary(each[-ROUNDS:]) for name, each in paces.items()}


def _summary(paces: list[float]) -> Timing:
    median = statistics.median(paces)
    return Timing(median * 1e6, (max(paces) - min(paces)) / median)
