"""The environment variables that steer wavepair. Each function reads its own afresh."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache

from wavepair.core import config, spelling

_NAMES = (
    "WAVEPAIR_DENSITY",
    "WAVEPAIR_FP8_MEAN_KEY",
    "WAVEPAIR_FP8_ROTATE",
    "WAVEPAIR_FP8_P",
    "WAVEPAIR_GUARD",
    "WAVEPAIR_KEEP_16BIT",  # read by the plugins, as is the next
    "WAVEPAIR_KEEP_DENSE",
    "WAVEPAIR_PATH",
    "WAVEPAIR_RECORD",
    "WAVEPAIR_SELF_CHECK",
    "WAVEPAIR_SIMULATE",
    "WAVEPAIR_TUNING",
)
_ENCODED_NAMES = tuple(map(os.fsencode, _NAMES))
_PATHS = config.table("routing")["order"]
# Kubernetes gives these to every pod beside a service whose name starts with "wavepair".
_SERVICE_LINK = re.compile(r"_(SERVICE_HOST|PORT)(_|$)")


@cache
def check() -> None:
    """Raises for a misspelt name or value. Once it has passed, it costs nothing."""
    for name in os.environ:
        ours = name.upper().startswith("WAVEPAIR_") and not _SERVICE_LINK.search(name)
        if ours and name not in _NAMES:
            raise ValueError(f"{name} is not a setting; {spelling.hint(name.upper(), _NAMES)}")
    fp8 = fp8_p, fp8_rotates, fp8_smooths_k
    for read in (density, forced_path, simulated_arch, self_check_is_on, guard_is_on, *fp8):
        read()


def snapshot() -> tuple[bytes | None, ...]:
    """Changes whenever a setting does. `os.environ.get` would take twenty times as long."""
    return tuple(map(os.environ._data.get, _ENCODED_NAMES))  # type: ignore[attr-defined]


def given() -> dict[str, str]:
    return {name: os.environ[name] for name in _NAMES if os.environ.get(name)}


def forced_path() -> str | None:
    return _choice("WAVEPAIR_PATH", _PATHS)


def simulated_arch() -> str | None:
    return _choice("WAVEPAIR_SIMULATE", config.table("devices"))


def self_check_is_on() -> bool:
    return _choice("WAVEPAIR_SELF_CHECK", ("on", "off")) != "off"


def guard_is_on() -> bool:
    return _choice("WAVEPAIR_GUARD", ("on", "off")) != "off"


def recording_folder() -> str:
    """Asked on every call, so it is read as `snapshot` reads. Empty if nothing is recorded."""
    if not (given := os.environ._data.get(b"WAVEPAIR_RECORD")):  # type: ignore[attr-defined]
        return ""
    text = os.fsdecode(given).strip()
    # Whoever writes one of these does not want their users' data in a folder of that name.
    return "" if text.lower() in ("off", "0", "false", "no", "none") else os.path.expanduser(text)


def tuning_file() -> str:
    """A path, "off", or "" for the default place."""
    text = os.environ.get("WAVEPAIR_TUNING", "").strip()
    return "off" if text.lower() == "off" else os.path.expanduser(text)


def density() -> float:
    """For the diffusion plugins. A direct call names its own."""
    text = os.environ.get("WAVEPAIR_DENSITY", "")
    with suppress(ValueError):
        if 0 < (value := float(text.strip() or 1)) <= 1:
            return value
    raise ValueError(f"WAVEPAIR_DENSITY={text!r} is not a number in (0, 1]")


def fp8_p() -> str | None:
    return _choice("WAVEPAIR_FP8_P", ("lean", "exact"))


def fp8_rotates(default: bool = True) -> bool:
    choice = _choice("WAVEPAIR_FP8_ROTATE", ("on", "off"))
    return choice == "on" if choice else default


def fp8_smooths_k(default: bool | None = None) -> bool | None:
    choice = _choice("WAVEPAIR_FP8_MEAN_KEY", ("keep", "remove"))
    return choice == "remove" if choice else default


def _choice(variable: str, allowed: Collection[str]) -> str | None:
    if not (text := os.environ.get(variable)):
        return None
    value = text.strip().lower()
    if value and value not in allowed:
        raise ValueError(f"{variable}={text!r} is not one of: {', '.join(allowed)}")
    return value or None
