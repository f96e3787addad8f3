import pytest

from wavepair.core import devices


@pytest.fixture(autouse=True)
def simulated_gfx942(fresh_process, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")


@pytest.fixture
def compute_units(monkeypatch):
    """Call it to give the simulated chip another number of CUs."""

    def choose(count):
        chip = devices.Chip("gfx942", count, simulated=True)
        monkeypatch.setattr(devices, "chip_of", lambda device: chip)

    return choose
