"""The ways to compute attention. Each is a module here, named in `configs/routing.toml`."""

from functools import cache
from importlib import import_module
from typing import Protocol, cast

from wavepair.core.call import Call, Feature
from wavepair.core.devices import Chip
from wavepair.core.plan import Plan, Refusal


class Path(Protocol):
    features: frozenset[Feature]  # an allow-list: `plan` never sees a call that asks for another

    def check_chip(self, chip: Chip) -> Refusal | None:
        """Why no call at all could run on this chip, if none could."""

    def plan(self, call: Call) -> Plan | Refusal:
        """Launches, compiles and allocates nothing: `explain` and routing call it too."""


class CheckedPath(Path, Protocol):
    """A path whose kernels the self-check covers."""

    def kernel_name(self, call: Call) -> str:
        """What serves an accepted call. A failed self-check disables everything of this name."""

    def trials(self, sample: Call) -> list[Call]:
        """Small calls like the sample that reach every kernel that any other sizes would."""


@cache
def load(name: str) -> Path:
    return cast(Path, import_module(f"{__name__}.{name}"))


@cache
def load_checked(name: str) -> CheckedPath | None:
    path = load(name)
    return cast(CheckedPath, path) if hasattr(path, "trials") else None


def plan(name: str, call: Call) -> Plan | Refusal:
    """The one way to ask a path, so that none can accept a feature that it has not heard of."""
    path = load(name)
    return path.check_chip(call.chip) or call.lacks(*path.features) or path.plan(call)
