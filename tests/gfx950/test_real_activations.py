"""The figures of docs/reference/errors.md, on all six layers."""

from functools import cache
from statistics import mean

import pytest

import aiter_binaries
import low_precision_errors
from examples.activations import LAYERS
from tests.support.activations import real_activations

pytestmark = pytest.mark.slow


def mean_error(measure):
    return mean(measure(real_activations(layer).ungrouped()) for layer in LAYERS)


@cache
def added():
    return mean_error(low_precision_errors.added_by_ours)


def test_the_kernel_adds_little_error():
    assert added() <= 1.2e-2


def test_it_adds_at_most_half_of_aiters():
    if not aiter_binaries.find(aiter_binaries.v3_path("gfx950", "fp8", causal=True)):
        pytest.skip("AITER's wheel has no FP8 binary; set AITER_DIR to a checkout")
    assert added() <= 0.5 * mean_error(low_precision_errors.added_by_aiter)


def test_the_rotation_removes_three_tenths_of_the_total(monkeypatch):
    rotated = mean_error(low_precision_errors.total)
    monkeypatch.setenv("WAVEPAIR_FP8_ROTATE", "off")
    assert rotated <= 0.7 * mean_error(low_precision_errors.total)
