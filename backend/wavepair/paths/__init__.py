"""The ways to compute attention. Each is a module here, named in `configs/routing.toml`."""

from functools import cache
from importlib import import_module
from typing import Protocol, cast

from wavepair.core.call import Call, Operands, Result


class Path(Protocol):
    def why_not(self, call: Call) -> str | None:
        """The reason this path cannot serve the call, or None if it can.

        Each distinct reason is logged once, so a reason never quotes a length.
        """

    def run(self, call: Call, operands: Operands) -> Result:
        """Serves a call that `why_not` accepted."""


class OurPath(Path, Protocol):
    """A path that runs this project's own kernels, which the self-check covers."""

    def kernel_name(self, call: Call) -> str:
        """What serves an accepted call. A failed self-check disables everything of this name."""

    def trials(self, sample: Call) -> list[Call]:
        """Small calls like the sample that reach every kernel that any other sizes would."""


@cache
def load(name: str) -> Path:
    return cast(Path, import_module(f"{__name__}.{name}"))


@cache
def load_ours(name: str) -> OurPath | None:
    path = load(name)
    return cast(OurPath, path) if hasattr(path, "trials") else None
