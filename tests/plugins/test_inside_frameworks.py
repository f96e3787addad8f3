"""Runs the tests that import a framework, in that framework's environment."""

import pytest

from tests.plugins import frameworks


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["sglang", "vllm"])
def test_inside(framework):
    folder = frameworks.HERE / f"inside_{framework}"
    options = "-q", "--tb=short", "-p", "no:cacheprovider", "--disable-plugin-autoload"
    log = frameworks.run(framework, "python", "-m", "pytest", *options, folder, aiter=True).log
    assert " passed" in log and " skipped" not in log, log
