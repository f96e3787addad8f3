"""Gives each call to the first path that accepts it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import torch

from wavepair import paths
from wavepair.core import precision, settings, stats
from wavepair.core.call import Call, Operands, Result
from wavepair.core.plan import Plan, Refusal
from wavepair.dispatch import routing, self_check

_WhyNot = Callable[[str, Call], str | None]
_Run = tuple[str, Plan]
_UNCHECKED = "its self-check cannot run in a graph capture; make one such call before capturing"


class UnsupportedCallError(RuntimeError):
    """The call is valid, but no permitted path can serve it."""


@dataclass(frozen=True)
class Explanation:
    path: str | None  # None if the call would raise UnsupportedCallError
    precision: str  # what that path would compute in
    declined: dict[str, str]  # each better path, and its reason
    kernel: str | None = None  # the variant that would run

    def __str__(self) -> str:
        head = f"runs on {self.path}" if self.path else "no path can serve this call"
        return "\n".join([head, *(f"  not {path}: {why}" for path, why in self.declined.items())])


@dataclass
class _Route:
    choice: Explanation
    ready: dict[torch.device, _Run] = field(default_factory=dict)  # where no self-check is due


def explain(call: Call, forced: str | None) -> Explanation:
    """Decides afresh."""
    settings.check()
    return _choose(call, forced, _why_not)


def recall(call: Call) -> Explanation:
    """The decision that `dispatch` follows. Plugins ask before every call, so it must be cheap."""
    choice = _route(call, settings.forced_path()).choice
    return Explanation(choice.path, choice.precision, dict(choice.declined), choice.kernel)


def dispatch(call: Call, operands: Operands) -> Result:
    forced, device = settings.forced_path(), operands.q.device
    name, plan = _route(call, forced).ready.get(device) or _first_use(call, forced, device)
    result = plan.run(operands)
    stats.count(name)
    return result


def forget() -> None:
    """Drops every remembered decision."""
    _route.cache_clear()


def _why_not(name: str, call: Call) -> str | None:
    plan = paths.plan(name, call)
    return plan if isinstance(plan, Refusal) else self_check.why_disabled(name, call)


def _plan(name: str, call: Call) -> Plan:
    plan = paths.plan(name, call)
    assert not isinstance(plan, Refusal), plan
    return plan


def _choose(call: Call, forced: str | None, why_not: _WhyNot) -> Explanation:
    declined: dict[str, str] = {}
    for name in [forced] if forced else routing.order():
        reason = why_not(name, call)
        if reason is None:
            path = name if forced else _fastest(name, call, declined, why_not)
            return Explanation(path, call.precision.name, declined, _plan(path, call).kernel)
        declined[name] = reason
    if (more_exact := precision.more_exact(call.precision)) and not forced:
        native = _choose(call.with_precision(more_exact), forced, why_not)
        reasons = {
            name: why if why == declined[name] else f"{declined[name]}; in 16 bits, {why}"
            for name, why in native.declined.items()
        }
        return Explanation(native.path, native.precision, reasons, native.kernel)
    return Explanation(None, call.precision.name, declined)


def _fastest(name: str, call: Call, declined: dict[str, str], why_not: _WhyNot) -> str:
    """Follows the yields from a path that accepts the call, adding their reasons to `declined`."""
    for rule in routing.yields(name, call):
        if rule.to not in declined and why_not(rule.to, call) is None:
            declined[name] = f"{rule.to} is faster here: {rule.reason}"
            return _fastest(rule.to, call, declined, why_not)
    return name


@lru_cache(maxsize=4096)
def _route(call: Call, forced: str | None) -> _Route:
    return _Route(explain(call, forced))


def _first_use(call: Call, forced: str | None, device: torch.device) -> _Run:
    route = _route(call, forced)
    name, served = route.choice.path, call.with_precision(route.choice.precision)
    if name and self_check.is_due(name, served, device):
        if self_check.is_capturing(device):
            return _in_capture(call, forced, device)  # not remembered, as it is second best
        self_check.run(name, served, device)
    if name and self_check.why_disabled(name, served):  # by that check, or by another thread's
        _route.cache_clear()  # other calls may have been routed to the same kernel
        return _first_use(call, forced, device)
    route.ready[device] = run = _follow(route.choice, call, forced)
    return run


def _in_capture(call: Call, forced: str | None, device: torch.device) -> _Run:
    """Passes over unchecked kernels, unless nothing else could be captured."""

    def why_not(name: str, call: Call) -> str | None:
        unchecked = self_check.is_due(name, call, device)
        return _why_not(name, call) or (_UNCHECKED if unchecked else None)

    choice = _choose(call, forced, why_not)
    if choice.path is None or (choice.path == "torch" and call.varlen):  # torch reads the lengths
        choice = explain(call, forced)
        stats.warn_once(f"capturing an unchecked {choice.path} kernel: {_UNCHECKED}")
    return _follow(choice, call, forced)


def _follow(choice: Explanation, call: Call, forced: str | None) -> _Run:
    if choice.path is None:
        setting = f"WAVEPAIR_PATH={forced}: " if forced else ""
        raise UnsupportedCallError(f"{setting}{choice}")
    for name, reason in choice.declined.items():
        stats.warn_once(f"not using {name}: {reason}")
    if choice.precision != call.precision.name:
        stats.warn_once(f"no FP8 path on {call.chip.arch} for this call; computing in {call.dtype}")
    return choice.path, _plan(choice.path, call.with_precision(choice.precision))
