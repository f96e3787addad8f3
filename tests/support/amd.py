"""Makes a CPU process look, to wavepair, like one with an AMD GPU and AITER."""

import sys
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from pathlib import Path
from unittest import mock

from wavepair.core import devices
from wavepair.dispatch import dispatcher
from wavepair.paths import aiter

STAND_INS = Path(__file__).with_name("stand_ins")


@contextmanager
def on_chip(arch):
    with mock.patch.object(devices, "chip_of", lambda device: devices.Chip(arch, 304)):
        dispatcher.forget()
        try:
            yield
        finally:
            dispatcher.forget()


@contextmanager
def aiter_from(folder):
    """Inside, `import aiter` looks in `folder` first and finds nothing imported before."""

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
            del sys.modules[name]
        invalidate_caches()
        aiter.why_unavailable.cache_clear()
        aiter.limits._is_old.cache_clear()
        dispatcher.forget()

    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        forget()
        try:
            yield
        finally:
            forget()


@contextmanager
def aiter_stand_in():
    """Yields the stand-in's `aiter.ops.mha`, whose `calls` lists what it was asked."""
    with aiter_from(STAND_INS):
        yield import_module("aiter.ops.mha")
