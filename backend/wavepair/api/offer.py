"""How a plugin asks, once, whether a call is ours: it gets the result, or the call back.

Both functions take the arguments of `flash_attn_func` or `flash_attn_varlen_func` by name. A
`Refusal` says why the framework's own kernel should run; nothing has then been launched, logged or
counted. WAVEPAIR_PATH=aiter refuses every call, and under any other path a call runs or raises.
Neither function can be traced by `torch.compile`.

`core.site` says which layer is calling, for the accuracy guard and for a recording.
"""

from typing import Any

from torch import Tensor

from wavepair.api import execution, guard, interface, plan_cache, recorder, validation
from wavepair.api.request import Request
from wavepair.core import settings, stats
from wavepair.core.plan import Plan, Refusal
from wavepair.dispatch import dispatcher
from wavepair.dispatch.choice import Baseline as Baseline
from wavepair.dispatch.choice import Route


def attend(baseline: Baseline, q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Any:
    """What the public function would return, or a `Refusal`."""
    request, route = _routed(baseline, q, k, v, arguments)
    if isinstance(route, Refusal):
        return route
    if route.plan is None:
        recorder.observe(request, route)
        return dispatcher.refusal(route)
    if not (route.served.precision.reduced and guard.is_due(route.asked, q.device)):
        return _run(request, route)
    result = _run(request, route)
    if isinstance(result, Refusal) or not guard.demotes(request, route, result):
        return result
    return attend(baseline, q, k, v, **arguments)


def plan(baseline: Baseline, q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Plan | Refusal:
    """The plan that `attend` would run, for its `kernel` and `workspace_bytes`."""
    _, route = _routed(baseline, q, k, v, arguments)
    return route if isinstance(route, Refusal) else route.plan or dispatcher.refusal(route)


def why_decode(seqlen_q: int) -> Refusal | None:
    """For a caller that has no decode path of its own to tell apart."""
    is_decode = seqlen_q == 1 and not settings.forced_path()
    return "a single query is bound by memory, and stays with PyTorch" if is_decode else None


def leave_to_framework(reason: str) -> None:
    """Records that the framework's own kernel serves a call, unless WAVEPAIR_PATH forbids that."""
    report_refusal(reason)
    stats.count("framework")


def report_refusal(reason: str) -> None:
    if (path := settings.forced_path()) not in (None, "aiter"):
        raise dispatcher.UnsupportedCallError(f"WAVEPAIR_PATH={path}: {reason}")
    stats.warn_once(f"leaving a call to the framework: {reason}")


def _routed(
    baseline: Baseline, q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any]
) -> tuple[Request, Route | Refusal]:
    if guard.has_demoted(arguments.get("precision")):
        arguments = arguments | {"precision": "native"}
    request = Request(q, k, v, **arguments)
    return request, plan_cache.recall(request, baseline) or _first(request, baseline)


def _run(request: Request, route: Route) -> Any:
    if interface.needs_operator(request):
        return interface.through_operator(request)
    return execution.run(request, route)


def _first(request: Request, baseline: Baseline) -> Route | Refusal:
    try:
        checked = validation.check(request)
    except (TypeError, ValueError) as error:  # such as a cache in e5m2, which only it can read
        if settings.forced_path() not in (None, "aiter"):
            raise
        return str(error)
    return plan_cache.remember(request, checked, baseline)
