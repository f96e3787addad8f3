"""What to run: a shape, as the user writes it."""

import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from wavepair.api import validation
from wavepair.api.request import Request
from wavepair.core import config, spelling
from wavepair.core.call import TOKEN_LIMIT, Call
from wavepair.core.devices import Chip
from wavepair.core.precision import PRECISIONS
from wavepair.core.recording import Shape
from wavepair.dispatch import tuning_file
from wavepair.paths.triton import tiles

SYNTAX = "BATCHxHEADSxTOKENS[,option...], as in 1x32x16384,kv_heads=8,causal"
_SIZES = ("len_k", "kv_heads", "head_dim", "head_dim_v", "page_size")
_SIZE = f"a whole number from 1 to {TOKEN_LIMIT - 1}"
_CHOICES = {name: tuning_file.CHOICES[name] for name in ("dtype", "rounding")}
REDUCED = tuple(name for name in PRECISIONS if name != "native")
CHECKED_ONLY = ("fp8_cache", "lse", "key_mask", "sinks", "softcap", "window")  # by `doctor`
_FLAGS = ("causal", "varlen", *REDUCED, *CHECKED_ONLY)
_MOST_ELEMENTS = 1 << 62  # of two bytes each


class Workload(NamedTuple):
    name: str
    call: Call
    captured: tuple[Path, str] | None = None  # the file, and the prefix of its keys
    recorded: Shape | None = None


def models() -> dict[str, str]:
    return config.table("workloads")["models"]


def recording_among(names: list[str]) -> Path | None:
    """A folder is a recording, unless it has a model's name. `./flux` is the folder."""
    for name in names:
        path = Path(os.path.expanduser(name))
        if name not in models() and (path.exists() or os.sep in name):
            if not path.is_dir():
                raise ValueError(f"{path} is not a folder; name the one that WAVEPAIR_RECORD named")
            if len(names) > 1:
                raise ValueError(f"a recording, {path}, cannot be given beside other shapes")
            return path
    return None


def expanded(shapes: list[str]) -> list[str]:
    """A shape with `{reduced}`, `{dtype}` or `{dims}` in it stands for one with each of those."""
    for name, values in {"reduced": REDUCED, **config.table("workloads").get("each", {})}.items():
        shapes = [shape.replace(f"{{{name}}}", value) for shape in shapes for value in values]
    return list(dict.fromkeys(shapes))


def parse(text: str, chip: Chip, rounding: str = "rtne") -> Workload:
    """`text` is a shape or a model's name, with any options after it."""
    if split := re.search(r"\d+\s+\d+", text):
        raise ValueError(f"{text!r} has a space inside the number {split[0]!r}")
    name = text.replace(" ", "").lower()
    head, *items = name.split(",")
    if head in models():
        head, *items = *models()[head].split(","), *items
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", head)):
        raise ValueError(
            f"{text!r} is neither a shape ({SYNTAX}) nor a recording's folder, nor one of: "
            f"{', '.join(models())}"
        )
    batch, heads, tokens = map(int, match.groups())
    options = dict(_option(text, item) for item in items)
    precision, *others = [name for name in REDUCED if name in options] or ["native"]
    if others:
        raise ValueError(f"{text!r} names both {precision} and {others[0]}")

    dim, dtype = options.get("head_dim", 128), getattr(torch, options.get("dtype", "bfloat16"))
    keys = batch, options.get("len_k", tokens), options.get("kv_heads", heads)
    shapes = (batch, tokens, heads, dim), (*keys, dim), (*keys, options.get("head_dim_v", dim))
    if max(map(math.prod, shapes)) >= _MOST_ELEMENTS:
        raise ValueError(f"{text!r} is larger than any tensor can be")
    q, k, v = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    request = Request(
        q,
        k,
        v,
        causal="causal" in options,
        precision=precision,
        rounding=options.get("rounding", rounding),
        return_lse="lse" in options,
        density=float(options.get("density", 1)),
        key_mask=k.new_empty(keys[:2], dtype=torch.bool) if "key_mask" in options else None,
        sinks=q.new_empty(heads, dtype=torch.float32) if "sinks" in options else None,
        softcap=30.0 if "softcap" in options else 0.0,
        window_size=(128, 128) if "window" in options else (-1, -1),
    )
    page_size = options.get("page_size", 0)
    if page_size and request.options.density < 1:
        raise ValueError(f"{text!r}: a density below 1 is not for pages")
    call = describe(text, request, chip)._replace(
        varlen="varlen" in options or page_size > 0, page_size=page_size
    )
    if "fp8_cache" in options:
        call = call._replace(kv_dtype=tiles.fp8_dtype(chip) or torch.float8_e4m3fn)
        call = call.with_precision(call.precision.name)
    return Workload(name, call)


def _option(text: str, item: str) -> tuple[str, Any]:
    key, equals, value = item.partition("=")
    if key in _FLAGS:
        right, expected = not equals, "no value"
    elif key in _SIZES:
        right, expected = value.isdecimal() and 0 < int(value) < TOKEN_LIMIT, _SIZE
    elif key == "density":
        right = bool(re.fullmatch(r"[0-9]*\.?[0-9]+", value)) and 0 < float(value) <= 1
        expected = "a number in (0, 1]"
    elif key in _CHOICES:
        right, expected = value in _CHOICES[key], f"one of: {', '.join(_CHOICES[key])}"
    else:
        hint = spelling.hint(key, [*_SIZES, "density", *_CHOICES, *_FLAGS])
        raise ValueError(f"{text!r} has an unknown option {key!r}; {hint}")
    if not right:
        raise ValueError(f"{text!r} has {item!r}; {key} takes {expected}")
    return key, int(value) if key in _SIZES else value


def describe(name: str, request: Request, chip: Chip) -> Call:
    try:
        checked = validation.check(request)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None
    return checked.describe()._replace(chip=chip)
