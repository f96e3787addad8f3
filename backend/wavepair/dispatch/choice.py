"""Decides which path, precision and density serve a call. Launches and remembers nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from wavepair.core import precision
from wavepair.core.call import FP8_DTYPES, Call
from wavepair.core.plan import Plan, Refusal
from wavepair.dispatch import routing
from wavepair.dispatch.routing import DENSE, FRAMEWORK, MORE_EXACT

Ask = Callable[[str, Call], Plan | Refusal]  # a path's name and a call, as `paths.plan` takes


class Baseline(NamedTuple):
    """What a plugin's framework would run without us."""

    aiter_rounding: str | None  # the rounding that it asks of AITER; None for any other kernel
    speedup: float = 1.0  # of that kernel over AITER's v3 assembly, which is what routing models


@dataclass(eq=False)
class Route:
    asked: Call
    baseline: Baseline | None  # None for a direct call, which has no framework to go back to
    served: Call  # `asked`, in the precision and density that run
    path: str | None = None  # FRAMEWORK for a call that is handed back; None if nothing serves it
    plan: Plan | None = None  # None in both of those cases
    declined: dict[str, str] = field(default_factory=dict)  # each better path, and its reason
    notice: str | None = None  # why the precision or density is not the one asked for
    ready: bool = False  # its kernel is checked, and its reasons are logged


def choose(call: Call, baseline: Baseline | None, forced: str | None, ask: Ask) -> Route:
    """`forced` is WAVEPAIR_PATH, under which what was asked for runs, or nothing does."""
    route = Route(call, baseline, call)
    if baseline and forced == "aiter":
        return replace(route, path=FRAMEWORK)
    if forced:
        plan = ask(forced, call)
        if isinstance(plan, Refusal):
            return replace(route, declined={forced: plan})
        return replace(route, path=forced, plan=plan)
    route = _best_density(call, baseline, ask)
    return _against_framework(route) if baseline else route


def _best_density(call: Call, baseline: Baseline | None, ask: Ask) -> Route:
    """A sparse call runs as one only where that is faster than dense."""
    if not call.sparse:
        return _best_precision(call, baseline, ask)

    def ask_if_worthwhile(name: str, sparse: Call) -> Plan | Refusal:
        plan = ask(name, sparse)
        if isinstance(plan, Refusal):
            return plan
        return routing.why_leave(name, DENSE, sparse, plan) or plan

    route = _best_precision(call, baseline, ask_if_worthwhile)
    dense = _best_precision(call._replace(density=1.0), baseline, ask)
    if route.path is None:
        reasons = "; ".join(f"{path}: {why}" for path, why in route.declined.items())
        notice = f"no sparse kernel pays on {call.chip.arch} for this call ({reasons})"
    elif dense.path and _is_modelled_no_faster(route, dense):
        notice = f"sparse would be no faster on {call.chip.arch} for this call (modelled)"
    else:
        return route
    notice = "; ".join(filter(None, [notice, "computing every score", dense.notice]))
    return replace(dense, asked=call, notice=notice)


def _best_precision(call: Call, baseline: Baseline | None, ask: Ask) -> Route:
    """A reduced precision runs only where it is faster than the next more exact one."""
    route = _best_path(call, baseline, ask)
    if (name := precision.more_exact(call.precision)) is None:
        return route
    exact = _best_precision(call.with_precision(name), baseline, ask)
    label = call.precision.name.upper()
    if route.path is None:
        notice = f"no {label} path on {call.chip.arch} for this call"
    elif exact.path and (reason := _why_slower(route, exact)):
        notice = f"{label} would be no faster on {call.chip.arch} for this call ({reason})"
    else:
        return route
    served, step = exact.served.precision, "16 bits" if name == "native" else name
    for path, why in exact.declined.items():
        if route.declined.get(path, why) != why:
            exact.declined[path] = f"{route.declined[path]}; in {step}, {why}"
    notice += f"; computing in {served.name if served.reduced else call.dtype}"
    if route.path is None and exact.path in route.declined:  # `exact.declined` lacks that path
        notice += f" ({exact.path}: {route.declined[exact.path]})"
    return replace(exact, asked=call, notice=notice)


def _why_slower(reduced: Route, exact: Route) -> str | None:
    assert reduced.path and reduced.plan
    if reduced.asked.dtype in FP8_DTYPES:  # they are multiplied in FP8 whatever the precision
        return None if reduced.path == exact.path else "its inputs have 8 bits already"
    if reason := routing.why_leave(reduced.path, MORE_EXACT, reduced.served, reduced.plan):
        return reason
    return "modelled" if _is_modelled_no_faster(reduced, exact) else None


def _is_modelled_no_faster(route: Route, exact: Route) -> bool:
    assert route.plan and exact.path and exact.plan
    rival = _as_framework_would(exact.served, exact.baseline)
    ours, theirs = route.plan.cycles, routing.cycles(exact.path, rival, exact.plan)
    return bool(ours and theirs and ours >= theirs)


def _best_path(call: Call, baseline: Baseline | None, ask: Ask) -> Route:
    """The first path that accepts the call, or a faster one to which that yields."""
    rival = _as_framework_would(call, baseline)

    def plan_of(name: str) -> Plan | Refusal:
        if name != "aiter":
            return ask(name, call)
        if baseline and baseline.aiter_rounding is None:
            return "the framework's own kernel takes its place"
        return ask(name, rival)

    declined: dict[str, str] = {}

    def fastest(name: str, plan: Plan) -> Route:
        for rule in routing.yields(name, call, plan, rival):
            if rule.to not in declined and not isinstance(theirs := plan_of(rule.to), Refusal):
                declined[name] = f"{rule.to} is faster here: {rule.reason}"
                return fastest(rule.to, theirs)
        return Route(call, baseline, call, name, plan, declined)

    for name in routing.order():
        if not isinstance(plan := plan_of(name), Refusal):
            return fastest(name, plan)
        declined[name] = plan
    return Route(call, baseline, call, declined=declined)


def _against_framework(route: Route) -> Route:
    """Only our own kernels can be ahead of a framework's. It calls AITER and torch for itself."""
    if route.path and route.plan and route.path not in ("aiter", "torch"):
        reason = routing.why_leave(route.path, FRAMEWORK, route.served, route.plan)
        if (reason := reason or _why_behind_newer_aiter(route)) is None:
            return route
        route.declined[route.path] = reason
    return replace(route, path=FRAMEWORK, plan=None)


def _why_behind_newer_aiter(route: Route) -> str | None:
    assert route.baseline and route.plan
    if (speedup := route.baseline.speedup) == 1:
        return None
    rival = _as_framework_would(route.served.with_precision("native"), route.baseline)
    ours, theirs = route.plan.cycles, routing.cycles("aiter", rival, route.plan)
    behind = ours and theirs and theirs / speedup < ours
    return "the framework's newer AITER kernel is faster here (modelled)" if behind else None


def _as_framework_would(call: Call, baseline: Baseline | None) -> Call:
    rounding = baseline and baseline.aiter_rounding
    return call._replace(rounding=rounding) if rounding else call
