"""Lets an eager call that repeats an earlier one skip validation and PyTorch's dispatcher.

Those two are most of a call's host time. Both depend only on what `key` holds, so a request whose
key has once been through them is known to pass.
"""

from collections.abc import Hashable
from functools import cache

import torch
from torch import Tensor

from wavepair import devices
from wavepair.call import Call
from wavepair.request import Request

_CAPACITY = 4096
# The operator would convert any other type, or hand it to a tensor subclass.
_PLAIN = frozenset({Tensor, type(None), bool, int, float, str, tuple})

_calls: dict[Hashable, Call] = {}


def key(request: Request, varlen: bool) -> Hashable | None:
    """None if the call must go through the operator."""
    if torch.compiler.is_compiling():
        return None
    q, k, v, window = request.q, request.k, request.v, request.window_size
    types = tuple(map(type, request))
    others = _other_tensors(types)
    if others is None or tuple(map(type, window)) != (int, int) or _is_watched(q):
        return None
    options: tuple[object, ...] = request[3:]
    if others:
        options = tuple((x.shape, x.dtype, x.device) if type(x) is Tensor else x for x in options)
    return (
        varlen, types, options, q.is_cuda or devices.chip_of(q.device),
        q.shape, q.dtype, q.device, k.shape, k.dtype, k.device, v.shape, v.dtype, v.device,
    )  # fmt: skip


def recall(key: Hashable) -> Call | None:
    return _calls.get(key)


def remember(key: Hashable, request: Request) -> None:
    if request.q.is_meta:  # the operator answers these with shapes alone
        return
    if len(_calls) >= _CAPACITY:
        _calls.clear()
    _calls[key] = request.describe()


@cache
def _other_tensors(types: tuple[type, ...]) -> int | None:
    """How many there are beside q, k and v. None unless every argument has a plain type."""
    expected = types[:3] == (Tensor,) * 3 and types[Request._fields.index("window_size")] is tuple
    return types.count(Tensor) - 3 if expected and _PLAIN.issuperset(types) else None


def _is_watched(q: Tensor) -> bool:
    """Whether a tracer, a mode or the profiler expects to see the operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch.overrides.has_torch_function_unary(q)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    )
