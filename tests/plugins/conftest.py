from importlib.util import find_spec

import pytest

from wavepair.core import site
from wavepair.dispatch import dispatcher, routing
from wavepair.paths import aiter, hip
from wavepair.plugins import masks

# These run only in their framework's environment, where test_inside_frameworks.py starts them.
collect_ignore = [
    f"inside_{name}" for name in ("sglang", "vllm", "vllm_omni") if find_spec(name) is None
]


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group: inside a framework, no plugin declares it")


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
def no_kernel(monkeypatch):
    """The HIP path declines every call."""
    monkeypatch.setattr(hip, "plan", lambda call: "no kernel for this call")


@pytest.fixture(autouse=True)
def no_mask_seen():
    masks._unshared.clear()


@pytest.fixture
def sites(monkeypatch):
    """Where each call so far said that it came from."""
    named, dispatch = [], dispatcher.dispatch

    def record(route, operands):
        named.append(site.current())
        return dispatch(route, operands)

    monkeypatch.setattr(dispatcher, "dispatch", record)
    return named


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
