"""Declares a call's scalar arguments, and turns each into a plain value or refuses it by name.

They take what flash-attn's take: NumPy scalars, tensors of one element, and None for False.
"""

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from wavepair.core.call import LAYOUTS, ROUNDINGS, TOKEN_LIMIT
from wavepair.core.precision import PRECISIONS

_INTEGRAL: tuple[Any, ...] = (int, Integral, torch.SymInt)
_REAL = (float, int, Real, torch.SymFloat)
_FLOAT32 = torch.finfo(torch.float32)  # in which every path scales and caps its scores
_SMALLEST, _LARGEST = _FLOAT32.tiny, _FLOAT32.max


class Kind(NamedTuple):
    schema: str  # its type in the operators' schema
    plain: Callable[[str, Any], Any]  # (name, given) -> exactly that type; raises for a bad value


def flag(name: str, given: Any) -> bool:
    value = _unwrapped(given)
    if value is not None and not (isinstance(value, int) and value in (0, 1)):
        raise ValueError(f"{name} must be a bool, not {given!r}")
    return bool(value)


def _probability(name: str, given: Any) -> float:
    if (value := _number(given)) is None or not 0 <= value < 1:
        raise ValueError(f"{name} must be a number in [0, 1), not {given!r}")
    return value


def _density(name: str, given: Any) -> float:
    if (value := _number(given)) is None or not 0 < value <= 1:
        raise ValueError(f"{name} must be a number in (0, 1], not {given!r}")
    return value


def _scale(name: str, given: Any) -> float | None:
    # FlashAttention-3's order, (q, k, v, softmax_scale, causal), would put a bool here.
    if (value := _number(given)) is None and given is not None:
        raise ValueError(f"{name} must be a finite fp32 number or None, not {given!r}")
    return value


def _cap(name: str, given: Any) -> float:
    if (value := _number(given)) is None or not (value == 0 or value >= _SMALLEST):
        raise ValueError(f"{name} must be 0 or a positive fp32 number, not {given!r}")
    return value


def _length(name: str, given: Any) -> int | None:
    if (value := _integer(given)) is None and given is not None:
        raise ValueError(f"{name} must be an int that is not negative, not {given!r}")
    return value


def _window(name: str, given: Any) -> tuple[int, int]:
    if given is None:
        return -1, -1
    is_pair = isinstance(given, (tuple, list)) and len(given) == 2
    if is_pair or getattr(given, "shape", None) == (2,):
        left, right = _integer(given[0]), _integer(given[1])
        if left is not None and right is not None:  # the schema's ints have 64 bits
            return min(left, TOKEN_LIMIT), min(right, TOKEN_LIMIT)
    raise ValueError(f"{name} must be two ints, each -1 or more, not {given!r}")


def _one_of(allowed: tuple[str, ...]) -> Kind:
    def plain(name: str, given: Any) -> str:
        if not (isinstance(given, str) and given in allowed):
            raise ValueError(f"{name} must be one of {allowed}, not {given!r}")
        return allowed[allowed.index(given)]

    return Kind("str", plain)


class Options(NamedTuple):
    """Validation, the plan cache's key and the operators' schema all follow from these lines."""

    dropout_p: Annotated[float, Kind("float", _probability)] = 0.0
    softmax_scale: Annotated[float | None, Kind("float?", _scale)] = None
    causal: Annotated[bool, Kind("bool", flag)] = False
    window_size: Annotated[Sequence[int], Kind("SymInt[]", _window)] = (-1, -1)
    softcap: Annotated[float, Kind("float", _cap)] = 0.0
    deterministic: Annotated[bool, Kind("bool", flag)] = False
    layout: Annotated[str, _one_of(LAYOUTS)] = "bshd"
    precision: Annotated[str, _one_of(PRECISIONS)] = "native"
    rounding: Annotated[str, _one_of(ROUNDINGS)] = "rtne"
    return_lse: Annotated[bool, Kind("bool", flag)] = False
    max_seqlen_q: Annotated[int | None, Kind("SymInt", _length)] = None  # varlen calls need both
    max_seqlen_k: Annotated[int | None, Kind("SymInt", _length)] = None
    density: Annotated[float, Kind("float", _density)] = 1.0


KINDS: dict[str, Kind] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
}


def _integer(given: Any) -> int | None:
    """A traced int may come from the data, so `validation.check` sees to its range."""
    value = _unwrapped(given)
    return value if isinstance(value, _INTEGRAL) and not isinstance(value, bool) else None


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
