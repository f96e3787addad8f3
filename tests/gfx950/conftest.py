"""Every call here runs the shipped gfx950 binary under the simulator's strictest checks."""

from functools import partial

import pytest

import wavepair
from tests.support.ragged import starts
from wavepair.core import devices
from wavepair.paths.hip import simulated


@pytest.fixture(autouse=True)
def compute_units(fresh_process, monkeypatch):
    """Call it to change the number of CUs. With one, the default, a workgroup takes every job."""
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")  # or calls this small would run in 16 bits

    def choose(count):
        chip = devices.Chip("gfx950", count, simulated=True)
        monkeypatch.setattr(devices, "chip_of", lambda device: chip)

    choose(1)
    return choose


@pytest.fixture(params=["lean", "lean, truncating", "exact"])
def every_p(request, monkeypatch):
    """Both kinds of P, and both rules by which the hardware might round the lean one."""
    monkeypatch.setenv("WAVEPAIR_FP8_P", request.param.split(",")[0])
    truncating = partial(simulated.simulate, converts_truncate="truncating" in request.param)
    monkeypatch.setattr(simulated, "simulate", truncating)
    return request.param


@pytest.fixture
def attend(served_by):
    def call(q, k, v, **options):
        with served_by(hip=1):
            return wavepair.flash_attn_func(q, k, v, precision="fp8", **options)

    return call


@pytest.fixture
def attend_varlen(served_by):
    def call(q, k, v, q_lengths, k_lengths, **options):
        lengths = {"cu_seqlens_q": starts(q_lengths), "cu_seqlens_k": starts(k_lengths)}
        lengths |= {"max_seqlen_q": max(q_lengths), "max_seqlen_k": max(k_lengths)}
        with served_by(hip=1):
            return wavepair.flash_attn_varlen_func(q, k, v, precision="fp8", **lengths | options)

    return call
