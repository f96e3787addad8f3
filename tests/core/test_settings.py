import re
from pathlib import Path

import pytest

from tests.support.reference import normal_inputs
from wavepair.api.request import Request
from wavepair.core import settings
from wavepair.core.precision import NATIVE, PRECISIONS, more_exact, preset

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", settings._NAMES)
def test_the_snapshot_follows_every_setting(name, monkeypatch):
    before = settings.snapshot()
    monkeypatch.setenv(name, "changed")
    assert settings.snapshot() != before


def test_the_reference_tables_every_setting():
    page = (DOCS / "reference/settings.md").read_text()
    assert sorted(re.findall(r"^\| `(WAVEPAIR_\w+)", page, re.MULTILINE)) == sorted(settings._NAMES)


def test_the_variables_modify_only_what_a_call_quantizes(monkeypatch):
    def switches(precision):
        return precision.lean_p, precision.rotate, precision.smooth_k

    assert switches(preset("fp8")) == (True, True, None)
    assert switches(preset("native", fp8_inputs=True)) == (True, False, False)
    for name, value in (("P", "exact"), ("ROTATE", "off"), ("MEAN_KEY", "remove")):
        monkeypatch.setenv(f"WAVEPAIR_FP8_{name}", value)
    assert switches(preset("fp8")) == (False, False, True)
    assert switches(preset("fp8", fp8_inputs=True)) == (False, False, False)
    assert preset("native") == NATIVE


@pytest.mark.parametrize("name", PRECISIONS)
def test_every_precision_falls_back_to_native_in_the_end(name):
    for _ in PRECISIONS:
        name = more_exact(preset(name)) or name
    assert name == "native"


@pytest.mark.parametrize("name", PRECISIONS[1:])
def test_every_reduced_precision_is_a_feature_that_a_path_must_list(name):
    call = Request(*normal_inputs(4, 4), precision=name).describe()
    assert call.lacks() == f"no support for precision={name!r}"
