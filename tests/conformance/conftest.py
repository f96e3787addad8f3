"""Runs each test on every row of `variants.py` that has what the test `needs`."""

import os
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from tests.conformance.target import Target
from tests.conformance.variants import AMD, EIGHT_BIT, VARIANTS
from tests.support import amd
from wavepair.core import devices
from wavepair.dispatch import dispatcher
from wavepair.paths import aiter

GPU = devices.chip_of(torch.device("cuda", 0)).arch if torch.cuda.is_available() else None


def _places(variant):
    """Each (arch, device) on which the variant can run here."""
    if variant.path in ("hip", "aiter"):
        yield from ((arch, "cpu") for arch in AMD if arch in variant.chips)
    # One process cannot both interpret and compile Triton.
    elif "cpu" in variant.chips and not (GPU and variant.path == "triton"):
        yield "cpu", "cpu"
    if GPU and {GPU, "any GPU"} & {*variant.chips}:
        yield GPU, "cuda"


def _row(variant, arch, device):
    place = "gpu" if device == "cuda" else arch
    marks = [pytest.mark.gpu] * (device == "cuda")
    interprets_8bit = variant.path == "triton" and variant.has(EIGHT_BIT)
    marks += [pytest.mark.slow] * (device == "cpu" and (variant.brief or interprets_8bit))
    return pytest.param(
        (variant, arch, device), id=f"{variant.path}-{place}-{variant}", marks=marks
    )


ROWS = [_row(variant, *place) for variant in VARIANTS for place in _places(variant)]


def pytest_collection_modifyitems(items):
    items[:] = filter(_applies, items)


def _applies(item):
    row = item.callspec.params.get("row") if hasattr(item, "callspec") else None
    if row is None:
        return True
    variant = row[0]
    needed = (feature for mark in item.iter_markers("needs") for feature in mark.args)
    return all(map(variant.has, needed)) and not (
        variant.brief and not item.get_closest_marker("core") and "EVERY_ROW" not in os.environ
    )


@pytest.fixture(params=ROWS)
def row(request):
    return request.param


@pytest.fixture
def target(row, monkeypatch, served_by, caplog):
    """The path is forced, so a call either runs on it or raises."""
    variant, arch, device = row
    for name, value in {"PATH": variant.path, **variant.settings}.items():
        monkeypatch.setenv(f"WAVEPAIR_{name}", value)
    with ExitStack() as stack:
        if (variant.path, device) == ("hip", "cpu"):
            monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
        elif (variant.path, device) == ("triton", "cpu"):
            monkeypatch.setenv("TRITON_INTERPRET", "1")
        elif (variant.path, device) == ("aiter", "cpu"):
            stack.enter_context(amd.on_chip(arch))
            stack.enter_context(amd.aiter_stand_in())
        elif variant.path == "aiter" and (reason := aiter.why_absent()):
            pytest.skip(reason)
        yield Target(variant, device, served_by)
    assert not [x for x in caplog.get_records("call") if "not the Hopper one" in x.message]


@pytest.fixture
def exact_logits(target, monkeypatch):
    """A lone channel of Q and K that the format holds is still held after smoothing."""
    if target.variant.head_dims[0] > 128:  # the rotation's entries are no powers of two there
        monkeypatch.setenv("WAVEPAIR_FP8_ROTATE", "off")


@pytest.fixture
def compute_units(target):
    """Call it to plan for another number of CUs, which a real GPU runs just as well."""
    chip_of = devices.chip_of
    with pytest.MonkeyPatch.context() as patch:

        def choose(count):
            patch.setattr(devices, "chip_of", lambda x: replace(chip_of(x), compute_units=count))
            dispatcher.forget()

        yield choose
