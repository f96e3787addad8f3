"""Tensors that the user captured from a model, as workloads."""

from pathlib import Path
from typing import Any

import torch

from wavepair.api.request import Request
from wavepair.cli.worker import one_line
from wavepair.cli.workloads import Workload, describe
from wavepair.core import spelling
from wavepair.core.call import Operands
from wavepair.core.devices import Chip

_KEYS = ("q", "k", "v", "scale", "causal")


def read(path: Path, layout: str, chip: Chip, rounding: str) -> list[Workload]:
    """One workload for each `q` or `<name>.q` in the file."""
    contents = _load(path)
    prefixes = [key[:-1] for key in contents if key == "q" or key.endswith(".q")]
    if not prefixes:
        raise ValueError(f"{path} has no tensor named q or <name>.q; it has {list(contents)[:8]}")
    known = [prefix + key for prefix in prefixes for key in _KEYS]
    for key in contents:
        if key not in known:  # an option that is dropped would time, and judge, some other call
            hint = spelling.hint(key, known[: 2 * len(_KEYS)])
            raise ValueError(f"{path} has an unknown key {key!r}; {hint}")
    found = []
    for prefix in prefixes:
        name = f"{path.name}:{prefix[:-1]}" if prefix else path.name
        entry: list[Any] = [contents.get(prefix + key) for key in _KEYS]
        q, k, v, scale, causal = entry
        options = {"softmax_scale": scale, "causal": causal, "layout": layout, "rounding": rounding}
        call = describe(name, Request(q, k, v, **options), chip)
        if call.dtype not in (torch.bfloat16, torch.float16) or 0 in q.shape + k.shape:
            raise ValueError(f"{name}: q, k and v must be bfloat16 or float16, and not empty")
        for key, x in zip("qkv", (q, k, v), strict=True):
            if x.is_meta or not x.isfinite().all():  # the kernels would be blamed for it
                raise ValueError(f"{name}: {key} must hold finite values")
        found.append(Workload(name, call, (path, prefix)))
    return found


def operands(workload: Workload, device: torch.device) -> Operands:
    """Contiguous [B, S, H, D], which every peer takes without a copy."""
    assert workload.captured
    path, prefix = workload.captured
    contents = _load(path)
    tensors = (contents[prefix + name].detach().to(device) for name in "qkv")
    q, k, v = (x.transpose(1, 2) if workload.call.layout == "bhsd" else x for x in tensors)
    return Operands(q.contiguous(), k.contiguous(), v.contiguous())


def _load(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            contents = load_file(path)
        else:
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in many ways
        raise ValueError(f"cannot read tensors from {path}: {one_line(error)}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds a {type(contents).__name__}; expected a dict of q, k and v")
    return {str(key): value for key, value in contents.items()}
