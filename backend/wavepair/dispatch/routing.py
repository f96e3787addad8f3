"""The routing table: which paths are tried for a call, and where one yields to a faster one."""

import operator
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from wavepair.core import config
from wavepair.core.call import Call, dtype_name
from wavepair.dispatch import tuning
from wavepair.paths.hip import cost
from wavepair.paths.torch import sdpa_serves

_BOUNDS = {"min": operator.ge, "max": operator.le, "not": operator.ne}


class Yield(NamedTuple):
    """A rule of `configs/routing.toml`, which documents the fields."""

    path: str
    to: str
    reason: str
    when: Mapping[str, Any]


def order() -> list[str]:
    return config.table("routing")["order"]


@cache
def rules() -> list[Yield]:
    return [Yield(**rule) for rule in config.table("routing").get("yield", [])]


def yields(path: str, call: Call) -> Iterator[Yield]:
    """The rules under which `path` would rather leave this call to another."""
    if measured := tuning.order(call):  # what this GPU measured replaces the shipped rules
        for faster in takewhile(lambda name: name != path, measured):
            if faster != "torch" or sdpa_serves(call):  # only its fused form is ever timed
                yield Yield(path, faster, "measured by `wavepair tune`", {})
        return
    for rule in rules():
        if rule.path == path and all(_meets(_fact(call, k), want) for k, want in rule.when.items()):
            yield rule


def _fact(call: Call, name: str) -> Any:
    if name == "sdpa":
        return sdpa_serves(call)
    if name == "lead_over_aiter":
        return cost.lead_over_aiter(call)
    if name == "precision":
        return call.precision.name
    value = getattr(call.chip if hasattr(call.chip, name) else call, name)
    return dtype_name(value) if isinstance(value, torch.dtype) else value


def _meets(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, Mapping):
        return all(_BOUNDS[bound](value, limit) for bound, limit in wanted.items())
    return value in wanted if isinstance(wanted, list) else value == wanted
