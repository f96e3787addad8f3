"""The environment variables that steer wavepair. Each is read afresh for every call."""

import os
from collections.abc import Collection

from wavepair import config


def forced_path() -> str | None:
    return _choice("WAVEPAIR_PATH", config.table("routing")["order"])


def simulated_arch() -> str | None:
    return _choice("WAVEPAIR_SIMULATE", config.table("devices"))


def _choice(variable: str, allowed: Collection[str]) -> str | None:
    text = os.environ.get(variable, "")
    value = text.strip().lower()
    if value and value not in allowed:
        raise ValueError(f"{variable}={text!r} is not one of: {', '.join(allowed)}")
    return value or None
