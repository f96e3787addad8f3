"""What to run: a shape as the user writes it, or tensors that they captured."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wavepair import config, spelling, tuning_file, validation
from wavepair.call import Call, Operands
from wavepair.devices import Chip
from wavepair.paths.triton import tiles
from wavepair.request import Request

SYNTAX = "BATCHxHEADSxTOKENS[,option...], as in 1x32x16384,kv_heads=8,causal"
_SIZES = ("len_k", "kv_heads", "head_dim", "head_dim_v", "page_size")
_CHOICES = {name: tuning_file.CHOICES[name] for name in ("dtype", "rounding")}
_FLAGS = ("causal", "varlen", "fp8", "fp8_cache", "lse")


class Workload(NamedTuple):
    name: str
    call: Call
    captured: tuple[Path, str] | None = None  # the file, and the prefix of its keys


def models() -> dict[str, str]:
    return config.table("workloads")["models"]


def parse(text: str, chip: Chip, rounding: str = "rtne") -> Workload:
    """`text` is a shape or a model's name, with any options after it."""
    name = text.replace(" ", "").lower()
    head, *items = name.split(",")
    if head in models():
        head, *items = *models()[head].split(","), *items
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", head)):
        raise ValueError(
            f"{text!r} is neither a shape ({SYNTAX}) nor one of: {', '.join(models())}"
        )
    batch, heads, tokens = map(int, match.groups())
    options = dict(_option(text, item) for item in items)

    dim, dtype = options.get("head_dim", 128), getattr(torch, options.get("dtype", "bfloat16"))
    keys = batch, options.get("len_k", tokens), options.get("kv_heads", heads)
    shapes = (batch, tokens, heads, dim), (*keys, dim), (*keys, options.get("head_dim_v", dim))
    q, k, v = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    request = Request(
        q,
        k,
        v,
        causal="causal" in options,
        precision="fp8" if "fp8" in options else "native",
        rounding=options.get("rounding", rounding),
        return_lse="lse" in options,
    )
    page_size = options.get("page_size", 0)
    call = _describe(text, request, chip)._replace(
        varlen="varlen" in options or page_size > 0, page_size=page_size
    )
    if "fp8_cache" in options:
        call = call._replace(kv_dtype=tiles.fp8_dtype(chip) or torch.float8_e4m3fn)
    return Workload(name, call)


def captured(path: Path, layout: str, chip: Chip, rounding: str) -> list[Workload]:
    """One workload for each `q` or `<name>.q` in the file."""
    contents = _load(path)
    prefixes = [key[:-1] for key in contents if key == "q" or key.endswith(".q")]
    if not prefixes:
        raise ValueError(f"{path} has no tensor named q or <name>.q; it has {list(contents)[:8]}")
    found = []
    for prefix in prefixes:
        name = f"{path.name}:{prefix[:-1]}" if prefix else path.name
        entry = {
            key.removeprefix(prefix): x for key, x in contents.items() if key.startswith(prefix)
        }
        for key in entry:
            # An option that is dropped would time, and judge, some other call.
            if "." not in key and key not in (known := ("q", "k", "v", "scale", "causal")):
                raise ValueError(f"{name} has an unknown key {key!r}; {spelling.hint(key, known)}")
        scale, causal = (_scalar(name, key, entry.get(key)) for key in ("scale", "causal"))
        request = Request(
            entry["q"],
            entry.get("k"),  # type: ignore[arg-type]  # `_describe` names what is missing
            entry.get("v"),  # type: ignore[arg-type]
            softmax_scale=scale,
            causal=bool(causal),
            layout=layout,
            rounding=rounding,
        )
        call = _describe(name, request, chip)
        if (
            call.dtype not in (torch.bfloat16, torch.float16)
            or 0 in request.q.shape + request.k.shape
        ):
            raise ValueError(f"{name}: q, k and v must be bfloat16 or float16, and not empty")
        found.append(Workload(name, call, (path, prefix)))
    return found


def captured_operands(workload: Workload, device: torch.device) -> Operands:
    """Contiguous [B, S, H, D], which every peer takes without a copy."""
    assert workload.captured
    path, prefix = workload.captured
    contents = _load(path)
    tensors = (contents[prefix + name].detach().to(device) for name in "qkv")
    q, k, v = (x.transpose(1, 2) if workload.call.layout == "bhsd" else x for x in tensors)
    return Operands(q.contiguous(), k.contiguous(), v.contiguous())


def _option(text: str, item: str) -> tuple[str, Any]:
    key, _, value = item.partition("=")
    if key in _FLAGS:
        right, expected = not value, "no value"
    elif key in _SIZES:
        right, expected = value.isdecimal() and int(value) > 0, "a whole number above 0"
    elif key in _CHOICES:
        right, expected = value in _CHOICES[key], f"one of: {', '.join(_CHOICES[key])}"
    else:
        hint = spelling.hint(key, [*_SIZES, *_CHOICES, *_FLAGS])
        raise ValueError(f"{text!r} has an unknown option {key!r}; {hint}")
    if not right:
        raise ValueError(f"{text!r} has {item!r}; {key} takes {expected}")
    return key, int(value) if key in _SIZES else value


def _describe(name: str, request: Request, chip: Chip) -> Call:
    try:
        validation.check(request, None, varlen=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None
    return request.describe()._replace(chip=chip)


def _scalar(name: str, key: str, value: Any) -> float | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if value is not None and not isinstance(value, (int, float)):
        raise ValueError(f"{name}: {key} must be one number or truth value")
    return value


def _load(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            contents = load_file(path)
        else:
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in many ways
        raise ValueError(f"cannot read tensors from {path}: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds a {type(contents).__name__}; expected a dict of q, k and v")
    return {str(key): value for key, value in contents.items()}
