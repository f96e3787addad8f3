"""The routing table: which paths are tried for a call, and where one yields to a faster one."""

import math
import operator
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from wavepair.core import config
from wavepair.core.call import Call, dtype_name
from wavepair.core.plan import Plan
from wavepair.dispatch import tuning
from wavepair.paths.hip import aiter_cost
from wavepair.paths.torch import sdpa_serves

# What a rule may yield to, beside a path.
FRAMEWORK = "framework"
MORE_EXACT = "more_exact"
DENSE = "dense"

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


def yields(path: str, call: Call, plan: Plan, rival: Call | None = None) -> Iterator[Yield]:
    """The rules under which `path` would rather leave this call to another path.

    `rival` is the call as AITER would get it, if that is in another rounding.
    """
    rival = rival or call
    # What this GPU measured replaces the shipped rules.
    if measured := tuning.order(rival) or (rival is not call and tuning.order(call)):
        for faster in takewhile(lambda name: name != path, measured):
            if faster != "torch" or sdpa_serves(call):  # only its fused form is ever timed
                yield Yield(path, faster, "measured by `wavepair tune`", {})
        return
    for rule in rules():
        if rule.path == path and rule.to in order() and _holds(rule, rival, plan):
            yield rule


def why_leave(path: str, to: str, call: Call, plan: Plan) -> str | None:
    """The reason of a rule that sends this call to `FRAMEWORK`, `MORE_EXACT` or `DENSE`."""
    if to == FRAMEWORK and tuning.order(call)[:1] == [path]:
        return None  # it was measured fastest on this GPU
    matching = (rule for rule in rules() if (rule.path, rule.to) == (path, to))
    return next((rule.reason for rule in matching if _holds(rule, call, plan)), None)


def cycles(path: str, call: Call, plan: Plan) -> float | None:
    """Modelled, where there is a model. AITER's is kept beside that of our own kernels."""
    return aiter_cost.cycles(call) if path == "aiter" else plan.cycles


def _holds(rule: Yield, call: Call, plan: Plan) -> bool:
    return all(_meets(_fact(name, call, plan), wanted) for name, wanted in rule.when.items())


def _fact(name: str, call: Call, plan: Plan) -> Any:
    match name:
        case "sdpa":
            return sdpa_serves(call)
        case "lead_over_aiter":
            theirs = aiter_cost.cycles(call)
            return theirs / plan.cycles if theirs and plan.cycles else math.inf
        case "scores":
            return call.all_queries * call.heads * call.seqlen_k
        case "kernel":
            return plan.kernel.partition(" ")[0]
        case "precision":
            return call.precision.name
    value = getattr(call.chip if hasattr(call.chip, name) else call, name)
    return dtype_name(value) if isinstance(value, torch.dtype) else value


def _meets(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, Mapping):
        return all(_BOUNDS[bound](value, limit) for bound, limit in wanted.items())
    return value in wanted if isinstance(wanted, list) else value == wanted
