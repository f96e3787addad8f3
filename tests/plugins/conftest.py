from importlib.util import find_spec

import pytest

from wavepair.dispatch import dispatcher

# These run only in their framework's environment, where test_inside_frameworks.py starts them.
collect_ignore = [f"inside_{name}" for name in ("sglang", "vllm") if find_spec(name) is None]


@pytest.fixture
def precisions(monkeypatch):
    """`precisions()` has a character for each call so far: "8" if it asked for FP8, else "-"."""
    asked, dispatch = [], dispatcher.dispatch

    def record(route, operands):
        asked.append("8" if route.asked.precision.reduced else "-")
        return dispatch(route, operands)

    monkeypatch.setattr(dispatcher, "dispatch", record)
    return lambda: "".join(asked)
