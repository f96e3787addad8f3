"""Lets an eager call skip PyTorch's dispatcher, and validation too if it repeats an earlier one.

Those two are most of a call's host time. Validation and `Request.describe` read only what the key
holds, so a key that has passed once always passes, and always describes the same call.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from wavepair.api import gradients, validation
from wavepair.api.request import TENSOR_NAMES, Request
from wavepair.core import devices, settings
from wavepair.core.call import Call

_CAPACITY = 4096
_NONE = type(None)
_TENSOR = (Tensor, Parameter)  # only the operator hands a call to any other subclass
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys([*TENSOR_NAMES, "out"], (*_TENSOR, _NONE)),
    "q": _TENSOR,
    "window_size": (tuple, list),
}
# Immutable, and compared by value. A length in a tensor, say, may change between calls.
_SCALAR_TYPES = (bool, int, float, str, _NONE)
_WINDOW = Request._fields.index("window_size")

_calls: dict[Hashable, Call] = {}


@dataclass(eq=False)
class _Types:
    """Stands in a key, by its identity, for the arguments' types: 1, 1.0 and True are equal."""

    tensor_places: tuple[int, ...]


def describe(request: Request, out: Tensor | None, varlen: bool) -> Call | None:
    """The call, known to be valid. None if it must go through the operator."""
    if torch.compiler.is_compiling() or (key := _key(request, out, varlen)) is None:
        return None
    if (call := _calls.get(key)) is None:
        call = validation.check(request, out, varlen=varlen).describe()
        if request.q.is_meta:  # the operator answers these with shapes alone
            return None
        if len(_calls) >= _CAPACITY:
            _calls.clear()
        _calls[key] = call
    return call


def _key(request: Request, out: Tensor | None, varlen: bool) -> Hashable | None:
    key: list[Any] = [*request, out]
    q, types = request.q, _types(*map(type, key))
    if types is None or _is_watched(q):
        return None
    window = request.window_size
    if len(window) != 2 or type(window[0]) is not int or type(window[1]) is not int:
        return None
    key[_WINDOW] = tuple(window)
    tracking = torch.is_grad_enabled()
    for place in types.tensor_places:
        x = key[place]
        if (tracking and x.requires_grad) or x.is_nested or x.layout is not torch.strided:
            return None
        key[place] = x.shape
        key += x.dtype, x.device
    key += varlen, types, q.is_cuda or devices.chip_of(q.device)
    if request.precision != "native" or request.k_descale is not None:
        key += settings.fp8_p(), settings.fp8_rotates(), settings.fp8_smooths_k()
    return tuple(key)


@cache
def _types(*types: type) -> _Types | None:
    """For a request's fields and then `out`. None unless every one is plain."""
    for name, kind in zip([*Request._fields, "out"], types, strict=True):
        if kind not in _TYPES.get(name, _SCALAR_TYPES):
            return None
    return _Types(tuple(place for place, kind in enumerate(types) if issubclass(kind, Tensor)))


def _is_watched(q: Tensor) -> bool:
    """Whether a tracer, a mode, autograd or the profiler expects to see the operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch.overrides.has_torch_function_unary(q)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
        or gradients.in_forward_mode()
    )
