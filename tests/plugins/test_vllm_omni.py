"""Runs the tests that import vllm-omni, over the oldest vLLM that we test. It imports no newer."""

import os

import pytest

from tests.plugins import frameworks
from tests.plugins.test_inside_frameworks import OPTIONS

PACKAGE = frameworks.RELEASES / "vllm-omni"


@pytest.mark.slow
def test_inside_vllm_omni():
    if not PACKAGE.exists():
        pytest.skip("vllm-omni is not set up; `make test` does that")
    folders = frameworks.HERE / "cpu", frameworks.ROOT, PACKAGE, frameworks.RELEASES / "vllm-0.33.0"
    log = frameworks.run(
        *("vllm", "python", "-m", "pytest", *OPTIONS, frameworks.HERE / "inside_vllm_omni"),
        settings={"PYTHONPATH": os.pathsep.join(map(str, folders))},
    ).log
    assert " passed" in log and " skipped" not in log, log
