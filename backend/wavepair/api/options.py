"""Turns a call's scalar arguments into plain Python values, or refuses them by name.

It takes what flash-attn takes: NumPy scalars, tensors of one element, and None for False.
"""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from wavepair.api.request import Request
from wavepair.core.call import LAYOUTS, ROUNDINGS, TOKEN_LIMIT
from wavepair.core.precision import PRECISIONS

_INTEGRAL: tuple[Any, ...] = (int, Integral, torch.SymInt)
_REAL = (float, int, Real, torch.SymFloat)
_FLOAT32 = torch.finfo(torch.float32)  # in which every path scales and caps its scores
_SMALLEST, _LARGEST = _FLOAT32.tiny, _FLOAT32.max


def plain(request: Request, varlen: bool) -> Request:
    """The same request, in exactly the types of the operator's schema."""
    dropout_p, softcap = _number(request.dropout_p), _number(request.softcap)
    if dropout_p is None or not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be a number in [0, 1), not {request.dropout_p!r}")
    if softcap is None or not (softcap == 0 or softcap >= _SMALLEST):
        raise ValueError(f"softcap must be 0 or a positive fp32 number, not {request.softcap!r}")
    scale = request.softmax_scale
    # FlashAttention-3's order, (q, k, v, softmax_scale, causal), would put a bool here.
    if scale is not None and (scale := _number(scale)) is None:
        raise ValueError(
            f"softmax_scale must be a finite fp32 number or None, not {request.softmax_scale!r}"
        )
    return request._replace(
        dropout_p=dropout_p,
        softmax_scale=scale,
        causal=flag("causal", request.causal),
        window_size=_window(request.window_size),
        softcap=softcap,
        deterministic=flag("deterministic", request.deterministic),
        layout=_choice("layout", request.layout, ("bshd",) if varlen else LAYOUTS),
        precision=_choice("precision", request.precision, PRECISIONS),
        rounding=_choice("rounding", request.rounding, ROUNDINGS),
        return_lse=flag("return_lse", request.return_lse),
        max_seqlen_q=_length("max_seqlen_q", request.max_seqlen_q),
        max_seqlen_k=_length("max_seqlen_k", request.max_seqlen_k),
    )


def flag(name: str, given: Any) -> bool:
    value = _unwrapped(given)
    if value is not None and not (isinstance(value, int) and value in (0, 1)):
        raise ValueError(f"{name} must be a bool, not {given!r}")
    return bool(value)


def _choice(name: str, given: Any, allowed: tuple[str, ...]) -> str:
    if not (isinstance(given, str) and given in allowed):
        raise ValueError(f"{name} must be one of {allowed}, not {given!r}")
    return allowed[allowed.index(given)]


def _length(name: str, given: Any) -> int:
    length = _integer(given, 0)
    if length is None:
        raise ValueError(f"{name} must be an int that is not negative, not {given!r}")
    return length


def _window(given: Any) -> tuple[int, int]:
    if given is None:
        return -1, -1
    is_pair = isinstance(given, (tuple, list)) and len(given) == 2
    if is_pair or getattr(given, "shape", None) == (2,):
        left, right = _integer(given[0], -1), _integer(given[1], -1)
        if left is not None and right is not None:
            return -1 if left >= TOKEN_LIMIT else left, -1 if right >= TOKEN_LIMIT else right
    raise ValueError(f"window_size must be two ints, each -1 or more, not {given!r}")


def _integer(given: Any, least: int) -> int | None:
    value = _unwrapped(given)
    is_integer = isinstance(value, _INTEGRAL) and not isinstance(value, bool)
    return value if is_integer and value >= least else None


def _number(given: Any) -> float | None:
    value = _unwrapped(given)
    is_number = isinstance(value, _REAL) and not isinstance(value, bool)
    return 1.0 * value if is_number and -_LARGEST <= value <= _LARGEST else None


def _unwrapped(given: Any) -> Any:
    """What a NumPy scalar or a tensor of one element holds. Reading a GPU's waits for it."""
    if given is None or type(given) in (bool, int, float):
        return given
    if isinstance(given, Tensor):
        return given.item() if given.numel() == 1 and not given.is_meta else given
    return given.item() if getattr(given, "shape", None) == () else given
