from collections import Counter
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

import wavepair
from wavepair.api import guard
from wavepair.core import settings, stats
from wavepair.dispatch import dispatcher, tuning

# Tests run side by side, one to a core.
torch.set_num_threads(1)

# Triton chooses between compiling and interpreting as each kernel is defined, its own included.
# The variable is then removed, so that only a test that sets it again sends calls to Triton.
if not torch.cuda.is_available() and find_spec("triton"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        import_module("wavepair.paths.triton.kernels")
        import_module("wavepair.paths.triton.sparse")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def fresh_process(request, monkeypatch):
    """No test inherits a setting, a remembered route or a logged reason."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name in ("P", "ROTATE", "MEAN_KEY"):
        monkeypatch.delenv(f"WAVEPAIR_FP8_{name}", raising=False)
    for name in ("GUARD", "PATH", "RECORD", "SIMULATE"):
        monkeypatch.delenv(f"WAVEPAIR_{name}", raising=False)
    monkeypatch.setenv("WAVEPAIR_TUNING", "off")
    # Off a GPU the self-check costs about a second for each variant, and has tests of its own.
    on_gpu = request.node.get_closest_marker("gpu")
    monkeypatch.setenv("WAVEPAIR_SELF_CHECK", "on" if on_gpu else "off")
    monkeypatch.setattr(stats, "_said", set())
    settings.check.cache_clear()
    tuning._routes.cache_clear()
    dispatcher.forget()
    guard.forget()


@pytest.fixture(autouse=True)
def shared_gpu():
    """Tests run side by side on one GPU, so a process keeps no large test's memory."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture
def served_by():
    """`with served_by(hip=2):` asserts that exactly those calls ran inside."""

    @contextmanager
    def expect(**calls):
        before = Counter(wavepair.stats())
        yield
        assert Counter(wavepair.stats()) - before == calls

    return expect
