import pytest

from wavepair.core import devices


@pytest.fixture(autouse=True)
def simulated_gfx942(fresh_process, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")


@pytest.fixture
def compute_units(monkeypatch):
    """Call it to give the simulated chip another number of CUs, or to simulate the other chip."""

    def choose(count, arch="gfx942"):
        chip = devices.Chip(arch, count, simulated=True)
        monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
        monkeypatch.setattr(devices, "chip_of", lambda device: chip)

    return choose
