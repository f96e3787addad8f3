"""How a plugin asks, once, whether a call is ours: it gets the result, or the call back.

Both functions take the arguments of `flash_attn_func` or `flash_attn_varlen_func` by name. A
`Refusal` says why the framework's own kernel should run; nothing has then been launched, logged or
counted. WAVEPAIR_PATH=aiter refuses every call, and under any other path a call runs or raises.
Neither function can be traced by `torch.compile`.
"""

from typing import Any

from torch import Tensor

from wavepair.api import execution, interface, plan_cache, validation
from wavepair.api.request import Request
from wavepair.core import settings
from wavepair.core.plan import Plan, Refusal
from wavepair.dispatch import dispatcher
from wavepair.dispatch.choice import Baseline as Baseline
from wavepair.dispatch.choice import Route


def attend(baseline: Baseline, q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Any:
    """What the public function would return, or a `Refusal`."""
    request = Request(q, k, v, **arguments)
    route = plan_cache.recall(request, baseline) or _first(request, baseline)
    if isinstance(route, Refusal):
        return route
    if route.plan is None:
        return dispatcher.refusal(route)
    if interface.needs_operator(request):
        return interface.through_operator(request)
    return execution.run(request, route)


def plan(baseline: Baseline, q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Plan | Refusal:
    """The plan that `attend` would run, for its `kernel` and `workspace_bytes`."""
    request = Request(q, k, v, **arguments)
    route = plan_cache.recall(request, baseline) or _first(request, baseline)
    return route if isinstance(route, Refusal) else route.plan or dispatcher.refusal(route)


def _first(request: Request, baseline: Baseline) -> Route | Refusal:
    try:
        checked = validation.check(request)
    except (TypeError, ValueError) as error:  # such as a cache in e5m2, which only it can read
        if settings.forced_path() not in (None, "aiter"):
            raise
        return str(error)
    return plan_cache.remember(request, checked, baseline)
