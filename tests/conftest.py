import os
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


# Each takes from half a minute to three, and most have a sibling on another chip or framework.
EXHAUSTIVE = {
    "test_inside[vllm-0.34.0]",
    "test_installed_outside_the_checkout_it_runs_and_has_changed_nothing_else[git_url]",
    "test_fp8_prefill_runs_on_the_gfx950_kernel_in_each_rank_without_aiter[vllm]",
    "test_no_swept_call_through_a_plugin_is_slower_than_the_stock_call[gfx950]",
    "test_prefill_reads_an_mi300xs_fp8_cache[sglang]",
    "test_prefill_runs_in_int8_on_both_chips[vllm]",
    "test_prefill_runs_on_our_16_bit_kernel_and_decode_on_the_default_backend[sglang-gfx950]",
    "test_prefill_runs_on_our_16_bit_kernel_and_decode_on_the_default_backend[vllm-gfx942]",
    "test_the_amd_builds_are_right_in_the_simulator[gfx950]",
    "test_the_int8_video_is_close_to_the_16_bit_one[gfx950]",
    "test_the_kernel_adds_little_error",
    "test_the_rotation_removes_three_tenths_of_the_total",
    "test_the_second_step_is_sparse_in_the_second_layer[gfx942]",
    "test_the_video_matches_the_stock_backends[gfx950]",
    "test_windows_sinks_and_latent_attention_run_on_both_chips[sglang-DeepSeek V3]",
    "test_windows_sinks_and_latent_attention_run_on_both_chips[vllm-Gemma 3]",
}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.name in EXHAUSTIVE and os.environ.get("EXHAUSTIVE") != "1":
            item.add_marker(pytest.mark.skip(reason="long; `EXHAUSTIVE=1 make test` runs it"))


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
