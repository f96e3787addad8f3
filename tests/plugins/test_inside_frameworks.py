"""Runs the tests that import a framework, in that framework's environment."""

import pytest

from tests.plugins import frameworks
from wavepair.plugins.integration import TESTED_VERSIONS

OPTIONS = ("-q", "--tb=short", "-p", "no:cacheprovider", "--disable-plugin-autoload")


def check(framework, tests, *options, **environment):
    command = "python", "-m", "pytest", *OPTIONS, *options, frameworks.HERE / tests
    log = frameworks.run(framework, *command, **environment).log
    assert " passed" in log and (" skipped" not in log or environment.get("release")), log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "release"),
    [(name, release) for name in ("sglang", "vllm") for release in TESTED_VERSIONS[name]],
)
def test_inside(framework, release):
    is_newest = release == TESTED_VERSIONS[framework][-1]
    check(
        framework,
        f"inside_{framework}",
        *([] if is_newest else ["-m", "not slow"]),
        aiter=True,
        release=None if is_newest else release,
        settings={"EXPECTED_RELEASE": release},
    )


@pytest.mark.slow
def test_the_older_diffusers_that_sglang_pins():
    models = frameworks.HERE / "test_diffusers_models.py"
    it_has = "not motif_video and not minimax_h3"
    check("sglang", "test_diffusers.py", "-m", "not slow", "-k", it_has, models)
