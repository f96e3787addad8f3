"""What every plugin does inside its host framework, whatever that framework's interface."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from wavepair.api import offer
from wavepair.api.offer import Baseline
from wavepair.api.offer import leave_to_framework as leave_to_framework
from wavepair.api.offer import report_refusal as report_refusal
from wavepair.core import devices, settings, stats
from wavepair.core.plan import Refusal
from wavepair.core.precision import PRECISIONS
from wavepair.plugins import precision_policy

# By the backend's name.
PRECISION_OF = {f"wavepair_{each}".removesuffix("_native"): each for each in PRECISIONS}
TESTED_VERSIONS = {
    "diffusers": ("0.37.0", "0.43.0"),
    "sglang": ("0.5.23", "1.0.1"),
    "transformers": ("5.27.1",),
    "vllm": ("0.33.0", "0.34.0", "0.35.0"),
    "vllm-omni": ("0.32.0rc1",),
}
# What a framework would run without us.
OWN_KERNEL = Baseline(None)
AITER_DEFAULT = Baseline("rtna")  # AITER's assembly, when its caller names no rounding


class IncompatibleFrameworkError(RuntimeError):
    """Not an ImportError or ValueError, which frameworks take as a cue to pick another backend."""


@contextmanager
def version_guard(framework: str) -> Iterator[None]:
    """Surrounds code that reaches into a framework's private names."""
    try:
        yield
    except (AttributeError, ImportError, LookupError, TypeError, ValueError) as error:
        raise IncompatibleFrameworkError(
            f"wavepair cannot plug into {framework} {_version(framework)}: {error!r}. "
            f"It is tested with {framework} {', '.join(TESTED_VERSIONS[framework])}."
        ) from error


@contextmanager
def registration(framework: str) -> Iterator[None]:
    """Surrounds an entry point. That runs in every launch, so it must never break one."""
    try:
        with version_guard(framework):
            yield
    except Exception as error:
        if any(word.lower().rpartition("=")[2] in PRECISION_OF for word in sys.argv):
            stats.logger.error("%s", error)
        else:
            stats.logger.debug("%s", error)


def require(owner: Any, *names: str) -> None:
    """Fails at start-up (in `version_guard`) for a name that a request would miss."""
    for name in names:
        if name not in getattr(owner, "__dataclass_fields__", ()):
            getattr(owner, name)


def require_signature(function: Callable[..., Any], *leading: str) -> None:
    """Likewise, for a function whose first arguments we read or pass by position."""
    found = tuple(inspect.signature(function).parameters)
    if found[: len(leading)] != leading:
        raise TypeError(f"{function.__qualname__} takes {found}, where we expect {leading} first")


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replaces a function or method with `around(original, *arguments)`."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*rest: Any, **named: Any) -> Any:
        return around(original, *rest, **named)

    setattr(owner, name, wrapper)


def add_member(names: Any, name: str) -> Any:
    """Extends a framework's closed enum of backends, unless an earlier call did."""
    key = name.upper()
    if key not in names.__members__:
        member = str.__new__(names, name) if issubclass(names, str) else object.__new__(names)
        member._name_, member._value_ = key, name
        setattr(names, key, member)
        names._member_map_[key] = names._value2member_map_[name] = member
        names._member_names_.append(key)
    return names[key]


def announce(framework: str, name: str, extends: str | None = None) -> None:
    """Called as a worker builds its backend, which is also when a misspelt setting should fail."""
    settings.check()
    precision_policy.keep_16bit()
    precision_policy.keep_dense()
    chip = devices.chip_of(device())
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    facts = [
        f"is {name} {_version('wavepair')} in {framework} {_version(framework)}",
        f"on {'simulated ' if chip.simulated else ''}{chip.arch}",
    ]
    if extends:
        facts.append(f"extending {extends}")
    if path := settings.forced_path():
        facts.append(f"WAVEPAIR_PATH={path}")
    stats.announce(f"rank {rank}", ", ".join(facts))


def device() -> torch.device:
    """This worker's."""
    gpu = torch.cuda.is_available() and not settings.simulated_arch()
    return torch.device(torch.cuda.current_device() if gpu else "cpu")


def attend(baseline: Baseline, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    """Our result. None, with the call counted as the framework's, if its own kernel should run."""
    result = offer.attend(baseline, q, k, v, **options)
    if isinstance(result, Refusal):
        leave_to_framework(result)
        return None
    return result


def accepts(baseline: Baseline, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    """`attend`'s answer, before work that only it would need. Only the tensors' shapes are read."""
    plan = offer.plan(baseline, q, k, v, **options)
    if isinstance(plan, Refusal):
        leave_to_framework(plan)
    return not isinstance(plan, Refusal)


def is_switched_off() -> bool:
    return settings.forced_path() == "aiter"


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(unknown version)"
