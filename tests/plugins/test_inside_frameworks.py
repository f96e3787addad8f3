"""Runs the tests that import a framework, in that framework's environment."""

import pytest

from tests.plugins import frameworks

OPTIONS = (
    "-q",
    "--tb=short",
    "-m",
    "not slow",
    "-p",
    "no:cacheprovider",
    "--disable-plugin-autoload",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "tests"),
    [
        ("sglang", "inside_sglang"),
        ("sglang", "test_diffusers.py"),  # on the older diffusers that SGLang pins
        ("vllm", "inside_vllm"),
    ],
)
def test_inside(framework, tests):
    command = "python", "-m", "pytest", *OPTIONS, frameworks.HERE / tests
    log = frameworks.run(framework, *command, aiter=tests.startswith("inside")).log
    assert " passed" in log and " skipped" not in log, log
