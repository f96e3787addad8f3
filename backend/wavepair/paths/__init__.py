"""The ways to compute attention. Each is a module here, named in `configs/routing.toml`."""

from importlib import import_module
from typing import Protocol, cast

from wavepair.call import Call, Operands, Result


class Path(Protocol):
    def why_not(self, call: Call) -> str | None:
        """The reason this path cannot serve the call, or None if it can.

        Each distinct reason is logged once, so a reason never quotes a length.
        """

    def run(self, call: Call, operands: Operands) -> Result:
        """Serves a call that `why_not` accepted."""


def load(name: str) -> Path:
    return cast(Path, import_module(f"{__name__}.{name}"))
