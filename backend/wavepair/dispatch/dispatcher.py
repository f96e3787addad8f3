"""Runs a call along its route, and chooses again if that route's kernel proves unusable."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from wavepair import paths
from wavepair.core import settings, stats
from wavepair.core.call import Call, Operands, Result
from wavepair.core.devices import Chip
from wavepair.core.plan import BuildError, Plan, Refusal
from wavepair.dispatch import choice, self_check
from wavepair.dispatch.choice import Baseline, Route
from wavepair.dispatch.routing import FRAMEWORK

_UNCHECKED = "its self-check cannot run in a graph capture; make one such call before capturing"

# The plan cache. `api.plan_cache` fills it, and its keys include the device.
routes: dict[Hashable, Route] = {}
_unbuilt: dict[tuple[str, str, Chip], Refusal] = {}  # by path, kernel and chip


class UnsupportedCallError(RuntimeError):
    """The call is valid, but no permitted path can serve it."""


@dataclass(frozen=True)
class Explanation:
    path: str | None  # None if the call would raise UnsupportedCallError
    precision: str  # what that path would compute in
    declined: dict[str, str]  # each better path, and its reason
    # Left out of comparisons, so that one built from the three above can still be equal.
    kernel: str | None = field(default=None, compare=False)  # the variant that would run
    notice: str | None = field(default=None, compare=False)  # why the precision or density differs
    density: float = field(default=1.0, compare=False)  # what that path would compute

    def __str__(self) -> str:
        lines = [f"runs on {self.path}" if self.path else "no path can serve this call"]
        lines += [f"  not {path}: {why}" for path, why in self.declined.items()]
        return "\n".join([*lines, f"  {self.notice}"] if self.notice else lines)


def decide(call: Call, baseline: Baseline | None = None) -> Route:
    settings.check()
    return choice.choose(call, baseline, settings.forced_path(), _ask)


def explain(call: Call, forced: str | None, baseline: Baseline | None = None) -> Explanation:
    """Decides afresh, as if WAVEPAIR_PATH were `forced`."""
    settings.check()
    return explanation(choice.choose(call, baseline, forced, _ask))


def explanation(route: Route) -> Explanation:
    kernel = route.plan.kernel if route.plan else None
    precision, density = route.served.precision.name, route.served.density
    return Explanation(route.path, precision, dict(route.declined), kernel, route.notice, density)


def refusal(route: Route) -> Refusal:
    """For a route with no plan: why the framework should serve the call. Raises if nothing may."""
    if route.path != FRAMEWORK:
        forced = settings.forced_path()
        setting = f"WAVEPAIR_PATH={forced}: " if forced else ""
        raise UnsupportedCallError(f"{setting}{explanation(route)}")
    reasons = [f"{path}: {why}" for path, why in route.declined.items() if path != "aiter"]
    return "; ".join([route.notice, *reasons] if route.notice else reasons) or "WAVEPAIR_PATH=aiter"


def dispatch(route: Route, operands: Operands) -> Result | Refusal:
    """Refuses only a route with a baseline, and has then written and counted nothing."""
    if not route.ready:
        route = _first_use(route, operands.q.device)
    if (plan := route.plan) is None:
        return refusal(route)
    try:
        result = plan.run(operands)
    except BuildError as error:
        assert route.path
        _unbuilt[route.path, plan.kernel, route.asked.chip] = (
            f"{plan.kernel} did not build: {error}"
        )
        forget()
        return dispatch(decide(route.asked, route.baseline), operands)
    if route.path:
        stats.count(route.path)
        if route.served.sparse:
            stats.count("sparse")
    return result


def forget() -> None:
    """Empties the plan cache, since any number of its routes may lead to one kernel."""
    routes.clear()


def _ask(name: str, call: Call) -> Plan | Refusal:
    plan = paths.plan(name, call)
    if isinstance(plan, Refusal):
        return plan
    unbuilt = _unbuilt.get((name, plan.kernel, call.chip)) if _unbuilt else None
    return unbuilt or self_check.why_disabled(name, call) or plan


def _first_use(route: Route, device: torch.device) -> Route:
    """The route to follow now: this one once its kernel has passed, or else the next best."""
    if route.path is None or route.plan is None:
        return route
    if self_check.is_due(route.path, route.served, device):
        if self_check.is_capturing(device):
            return _announced(_in_capture(route, device))  # second best, so never `ready`
        self_check.run(route.path, route.served, device)
    if self_check.why_disabled(route.path, route.served):  # by that check, or another thread's
        forget()
        return _first_use(decide(route.asked, route.baseline), device)
    route.ready = True
    return _announced(route)


def _in_capture(route: Route, device: torch.device) -> Route:
    """Passes over unchecked kernels, unless nothing else could be captured."""

    def ask(name: str, call: Call) -> Plan | Refusal:
        plan = _ask(name, call)
        unchecked = not isinstance(plan, Refusal) and self_check.is_due(name, call, device)
        return _UNCHECKED if unchecked else plan

    other = choice.choose(route.asked, route.baseline, settings.forced_path(), ask)
    reads_lengths_on_host = other.path == "torch" and route.asked.varlen
    if other.path is not None and not reads_lengths_on_host:
        return other
    stats.warn_once(f"capturing an unchecked {route.path} kernel: {_UNCHECKED}")
    return route


def _announced(route: Route) -> Route:
    if route.plan is not None:  # a plugin logs what it hands back
        for name, reason in route.declined.items():
            stats.warn_once(f"not using {name}: {reason}")
        if route.notice:
            stats.warn_once(route.notice)
    return route
