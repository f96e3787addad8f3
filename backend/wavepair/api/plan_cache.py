"""Validates, describes and plans a call once, and finds that plan again for every repeat.

The key is made from every declared argument and every setting, and holds all that validation and
`Request.describe` read. So a key that has passed once always passes, and always means one call.
"""

from collections.abc import Hashable

from wavepair.api import execution, validation
from wavepair.api.request import Request
from wavepair.core import settings
from wavepair.dispatch import dispatcher
from wavepair.dispatch.choice import Baseline, Route

_CAPACITY = 4096
# Immutable, and compared by value. A length in a tensor, say, may change between calls.
_PLAIN_TYPES = frozenset({bool, int, float, str, type(None)})


def route(request: Request) -> Route:
    return recall(request, None) or remember(request, validation.check(request), None)


def recall(request: Request, baseline: Baseline | None) -> Route | None:
    try:
        return dispatcher.routes.get(_key(request, baseline))
    except (AttributeError, RuntimeError, TypeError):  # no dense tensor, or a scalar with no hash
        return None


def remember(request: Request, checked: Request, baseline: Baseline | None) -> Route:
    """`checked` is what `validation.check` made of the request."""
    if (found := recall(checked, baseline)) is None:
        call = checked.describe()
        switched_off = baseline and settings.forced_path() == "aiter"
        empty = None if switched_off else execution.empty_route(checked, call)
        found = empty or dispatcher.decide(call, baseline)
    if len(dispatcher.routes) >= _CAPACITY:
        dispatcher.forget()
    dispatcher.routes[_key(request if _is_plain(request) else checked, baseline)] = found
    return found


def _key(request: Request, baseline: Baseline | None) -> Hashable:
    options = request.options
    window = options.window_size
    return (
        *map(type, options),  # 1, 1.0 and True are equal, but not equally valid
        *(map(type, window) if type(window) is tuple else ()),
        options,
        baseline,
        settings.snapshot(),
        *[x is None or (x.shape, x.dtype, x.device, x.layout) for x in request.tensors],
    )


def _is_plain(request: Request) -> bool:
    scalars = (x for each in request.options for x in (each if type(each) is tuple else [each]))
    return _PLAIN_TYPES.issuperset(map(type, scalars))
