"""The gfx950 bf16 kernel is as exact as AITER's binary. benchmarks/errors.py has the figures."""

import pytest

import errors
from tests.support.activations import real_activations
from tests.support.reference import normal_inputs


@pytest.mark.slow
@pytest.mark.parametrize("inputs", ["normal", "real"])
def test_at_most_a_tenth_more_error_on_gfx950(inputs, monkeypatch, served_by):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    if inputs == "real":
        case = real_activations(tokens=512).ungrouped()
    else:
        case = *normal_inputs(256, 512), 128**-0.5
    with served_by(hip=1):
        ours, aiter = errors.errors("gfx950", "rtne", *case)
    assert ours <= 1.1 * aiter < 4e-3
