from importlib.util import find_spec

import pytest

from wavepair.dispatch import dispatcher, routing
from wavepair.paths import aiter

# These run only in their framework's environment, where test_inside_frameworks.py starts them.
collect_ignore = [f"inside_{name}" for name in ("sglang", "vllm") if find_spec(name) is None]


@pytest.fixture
def faster_aiter(monkeypatch):
    """Routing finds AITER faster from 129 queries up. Holds each rounding that it weighed."""
    roundings = set()

    def cycles(call):
        roundings.add(call.rounding)
        return 1.0 if call.seqlen_q > 128 else None

    monkeypatch.setattr(aiter, "check_chip", lambda chip: None)  # it refuses the simulator
    monkeypatch.setattr(routing.aiter_cost, "cycles", cycles)
    return roundings


@pytest.fixture
def calls(monkeypatch):
    """The `Call` of everything that our paths have run so far."""
    ran, dispatch = [], dispatcher.dispatch

    def record(route, operands):
        ran.append(route.served)
        return dispatch(route, operands)

    monkeypatch.setattr(dispatcher, "dispatch", record)
    return ran


@pytest.fixture
def precisions(calls):
    """`precisions()` has a character for each call so far: "8" if it ran in FP8, else "-"."""
    return lambda: "".join("8" if call.precision.reduced else "-" for call in calls)
