"""The compiled kernels as the build describes them, and which of them serve a call."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

from wavepair.core.call import Call, Feature, dtype_name, output_dtype
from wavepair.core.plan import Refusal

FOLDER = Path(__file__).parents[2] / "code_objects"
ROUNDINGS = {"rtne": "nearest_even", "rtna": "nearest_away", "rtz": "toward_zero"}


@dataclass(frozen=True, eq=False)
class CodeObject:
    name: str
    arch: str
    formats: dict[str, int]  # the values of `Format`
    params: dict[str, tuple[int, str]]  # each field's offset and `struct` code
    params_bytes: int
    exists: bool  # beside its manifest

    @property
    def path(self) -> Path:
        return FOLDER / f"{self.name}.hsaco"


class Kernel(SimpleNamespace):
    """Also has each field of `KernelInfo`, which kernels/common/manifest.h documents."""

    name: str
    code_object: CodeObject
    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]

    @property
    def tile_rows(self) -> int:
        return self.waves * self.wave_rows

    @property
    def persistent(self) -> bool:
        return self.max_jobs > 0


class Kernels(NamedTuple):
    """An attention kernel, and the passes that a call needs around it."""

    attention: Kernel
    combine: Kernel
    quantize: Kernel | None = None
    smooth: Kernel | None = None
    key_mask: Kernel | None = None


@cache
def kernels(arch: str | None = None, role: str | None = None) -> list[Kernel]:
    if arch or role:
        own = [each for each in kernels() if arch in (None, each.code_object.arch)]
        return [each for each in own if role in (None, each.role)]
    found = []
    for file in sorted(FOLDER.glob("*.json")):
        manifest = json.loads(file.read_bytes())
        if entries := manifest.pop("kernels"):
            code_object = CodeObject(
                file.stem, exists=file.with_suffix(".hsaco").exists(), **manifest
            )
            found += [Kernel(code_object=code_object, **entry) for entry in entries]
    return found


@cache
def formats_of(arch: str) -> dict[torch.dtype, str]:
    """The manifest's name for each type of tensor that the chip's kernels may take."""
    fnuz = any(each.fnuz for each in kernels(arch))
    fp8 = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
    return {torch.bfloat16: "bf16", torch.float16: "fp16", fp8: "fp8"}


@cache
def features(kernel: Kernel) -> frozenset[Feature]:
    """What an attention kernel can serve, with the help of its passes."""
    names = [*kernel.features, *[kernel.qk] * (kernel.pv == "fp8")]
    return frozenset(
        {Feature[name.upper()] for name in names} | {Feature.PAGED, Feature.FP8_INPUTS}
    )


@cache
def all_features(arch: str | None = None) -> frozenset[Feature]:
    return frozenset().union(*map(features, kernels(arch, "attention")))


def select(call: Call) -> Kernels | Refusal:
    arch, precision, asked = call.chip.arch, call.precision, call.features
    if not asked <= all_features(arch):
        return str(call.lacks(*all_features(arch)))
    q, kv = formats_of(arch).get(call.dtype), formats_of(arch).get(call.kv_dtype)
    formats = precision.qk or q, precision.pv or q
    quantizes = formats != (kv, kv)
    if kv is None:
        return f"no {arch} kernel for {dtype_name(call.kv_dtype)}"
    masks_keys = Feature.KEY_MASK in asked  # its pass makes pages of the keys that are seen
    paged = (call.page_size > 0 or masks_keys) and not quantizes  # that pass gathers the pages
    dims = call.head_dim, call.head_dim_v
    pages = "a key_mask" if masks_keys else "a block_table"
    needs: dict[str, Callable[[Kernel], bool]] = {
        f"{dtype_name(call.dtype)} with precision={precision.name!r}": lambda each: (
            q in each.dtypes and (each.qk, each.pv) == formats
        ),
        "head dims {}/{}".format(*dims): lambda each: _holds(each, *dims, exactly=quantizes),
        pages if paged else "contiguous keys": lambda each: each.paged == paged,
        "softcap in 8 bits": lambda each: not call.softcap or Feature.SOFTCAP in features(each),
        "these features together": lambda each: (
            asked <= features(each) and call.sparse == (Feature.SPARSE in features(each))
        ),
    }
    fitting = kernels(arch, "attention")
    for need, is_met in needs.items():
        if not (fitting := list(filter(is_met, fitting))):
            return f"no {arch} kernel for {need}"

    narrowest = min((each.head_dim, each.head_dim_v) for each in fitting)
    fitting = [each for each in fitting if (each.head_dim, each.head_dim_v) == narrowest]
    # A chip need not have every rounding or form of P. The most accurate then stands in.
    fitting = _prefer(fitting, "rounding", ROUNDINGS[call.rounding], "nearest_even")
    fitting = _prefer(fitting, "p_form", "lean" if precision.lean_p else "exact", "exact")
    if not fitting:
        return f"no {arch} kernel for exact probabilities with these features"
    smooths = precision.rotate or precision.removes_mean_key
    chosen = _with_passes(fitting[0], call.dtype, quantizes, smooths)
    return chosen._replace(key_mask=kernels(arch, "key_mask")[0]) if masks_keys else chosen


def _holds(kernel: Kernel, head_dim: int, head_dim_v: int, exactly: bool) -> bool:
    """A 16-bit kernel takes narrower heads too, in chunks of 8 channels. The passes do not."""
    if exactly or kernel.pv == "fp8":
        return (kernel.head_dim, kernel.head_dim_v) == (head_dim, head_dim_v)
    whole_chunks = head_dim % 8 == head_dim_v % 8 == 0
    return whole_chunks and head_dim <= kernel.head_dim and head_dim_v <= kernel.head_dim_v


def _prefer(among: list[Kernel], field: str, *values: str) -> list[Kernel]:
    matches = ([each for each in among if getattr(each, field) == value] for value in values)
    return next(filter(None, matches), [])


@cache
def _with_passes(attention: Kernel, dtype: torch.dtype, quantizes: bool, smooths: bool) -> Kernels:
    half = formats_of(attention.code_object.arch)[output_dtype(dtype)]

    def find(role: str, *shared: str) -> Kernel:
        own = attention.code_object  # which is loaded anyway
        for each in sorted(kernels(own.arch, role), key=lambda x: x.code_object != own):
            if half in each.dtypes and all(vars(each)[x] == vars(attention)[x] for x in shared):
                return each
        raise LookupError(f"{attention.name} has no {role} kernel for {half} with its {shared}")

    combine = find("combine", "rounding", "head_dim_v", "waves", "wave_rows", "partial_row_bytes")
    if not quantizes:
        return Kernels(attention, combine)
    quantize = find("quantize", "qk", "pv", "head_dim", "head_dim_v", "block_keys")
    return Kernels(attention, combine, quantize, find("smooth", "head_dim") if smooths else None)
