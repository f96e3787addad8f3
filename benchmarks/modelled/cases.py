"""The rows of benchmarks/cycles.py. A new comparison is a new row here."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from modelled import aiter_v3, aiter_v4, ours, sparse
from modelled.problem import Contender, Problem

ROUNDINGS = ("rtne", "rtna", "rtz")
_SWEPT_TOKENS = range(1024, 16384 + 1, 256)
# AITER's rounding in SGLang diffusion, and in vLLM. On gfx950 it has only `rtne`.
_DIFFUSION, _LLM = "rtz", "rtna"
REDUCED = {"gfx942": ("int8", "fp8"), "gfx950": ("int8", "fp8", "mxfp6", "mxfp4")}


class Case(NamedTuple):
    name: str
    group: str  # "loops" and "activations" time the steady loop, and the others whole calls
    problem: Problem
    rival: Contender | None = aiter_v3
    rival_problem: Problem | None = None  # if it is not the same
    sensitivity: bool = False  # whether --sensitivity covers it unasked
    family: str = ""  # a sweep is summed up by family

    @property
    def contender(self) -> Contender:
        return sparse if self.problem.density < 1 else ours

    @property
    def times_loop(self) -> bool:
        return self.group in ("loops", "activations")


def _dense(arch: str, batch: int, heads: int, len_q: int, len_k: int, **options: Any) -> Problem:
    return Problem(arch, ((len_q, len_k),) * batch, heads, heads, **options)


def _prefill(arch: str, *lengths: tuple[int, int], **options: Any) -> Problem:
    """A layer of an 8B language model."""
    return Problem(arch, lengths, 32, 8, causal=True, **options)


def _against(rounding: str, name: str, group: str, problem: Problem, **options: Any) -> Case:
    """Our `rtne`, which is what the plugins run, against AITER in a framework's own rounding."""
    theirs = replace(problem, rounding=rounding) if problem.arch == "gfx942" else problem
    return Case(name, group, problem, aiter_v3, theirs, **options)


def _gfx942_loops() -> list[Case]:
    full = {x: _dense("gfx942", 1, 32, 16384, 16384, rounding=x) for x in ROUNDINGS}
    causal = _prefill("gfx942", (8192, 8192), rounding=_LLM)
    return [
        *(Case(f"bf16-{x}", "loops", full[x], sensitivity=True) for x in ROUNDINGS),
        Case("bf16-causal", "loops", causal),
        Case("bf16-causal-real", "activations", replace(causal, real_inputs=True)),
    ]


def _non_causal(arch: str) -> dict[str, Problem]:
    """The last four are Wan2.1 1.3B and 14B, FLUX, and Wan2.1 1.3B's cross-attention."""
    square = (2, 24, 8192), (1, 32, 16384), (1, 16, 131072), (1, 12, 32760), (1, 40, 75600)
    shapes = (*square, (1, 24, 4608), (1, 12, 32760, 512))
    return {"x".join(map(str, x)): _dense(arch, *x[:3], x[-1]) for x in shapes}


def _gfx942_calls() -> list[Case]:
    return [
        _against(
            x, f"{shape}-{x}", "calls", problem, sensitivity=f"{shape}-{x}".endswith("512-rtz")
        )
        for shape, problem in _non_causal("gfx942").items()
        for x in ROUNDINGS
    ]


def _serving(arch: str, prefix: str = "") -> list[Case]:
    dense = _prefill(arch, (8192, 8192))
    rows = [_against(_LLM, f"{prefix}causal-8k", "serving", dense)]
    for name, page_size in (("varlen", 0), ("paged16", 16), ("paged1", 1)):
        problem = replace(dense, varlen=True, page_size=page_size)
        rows.append(Case(f"{prefix}{name}-8k", "serving", problem, ours, dense))
    widened = replace(dense, varlen=True, page_size=16, fp8_cache=True)
    return [*rows, Case(f"{prefix}fp8-cache-8k", "serving", widened, ours, dense)]


def _short_prefills(arch: str, **options: Any) -> dict[str, Problem]:
    """By family and shape."""
    problems = {}
    for batch in (1, 4, 16):
        for tokens in (128, 256, 512, 1024, 2048, 4096):
            problems[f"causal-{batch}x{tokens}"] = _prefill(arch, *[(tokens, tokens)] * batch)
    ragged = {
        "64x128": (128,) * 64,
        "32x256": (256,) * 32,
        "16x512": (512,) * 16,
        "8x1024": (1024,) * 8,
        "2x4096": (4096,) * 2,
        "mixed-short": (37, 410, 96, 250, 180, 64, 500, 301) * 2,
        "mixed": (1900, 120, 640, 3000, 75, 410, 1100, 260),
        "one-long": (6000, *(100,) * 15),
    }
    for name, lengths in ragged.items():
        problems[f"varlen-{name}"] = _prefill(arch, *((n, n) for n in lengths), varlen=True)
    for batch, len_k in ((1, 8192), (1, 32768), (8, 8192)):
        for len_q in (16, 128, 256, 512, 2048):
            prefixed = _prefill(arch, *[(len_q, len_k)] * batch, varlen=True)
            problems[f"prefix-{batch}x{len_q}x{len_k}"] = prefixed
    return {name: replace(problem, **options) for name, problem in problems.items()}


def _sweep(arch: str, prefix: str = "") -> list[Case]:
    """In 16 bits, where routing needs to know who wins."""

    def case(rounding: str, family: str, name: str, problem: Problem) -> Case:
        label = f"{family}, {rounding}" if arch == "gfx942" else f"{family}, bf16"
        return _against(rounding, prefix + name, "sweep", problem, family=label)

    rows = [case(_LLM, x.split("-")[0], x, each) for x, each in _short_prefills(arch).items()]
    for batch, tokens in ((1, 1024), (1, 2048), (1, 3072), (2, 768)):
        problem = _dense(arch, batch, 32, tokens, tokens)
        rows.append(case(_LLM, "non-causal", f"non-causal-{batch}x{tokens}", problem))
    for rounding in (_DIFFUSION, _LLM) if arch == "gfx942" else ("rtne",):
        for tokens in _SWEPT_TOKENS:
            problem = _dense(arch, 1, 24, tokens, tokens)
            rows.append(case(rounding, "24 heads", f"24x{tokens}-{rounding}", problem))
    return rows


def _gfx950_bf16() -> list[Case]:
    """AITER has no fp16 or paged binary, so those loops meet its dense bf16 ones."""
    full, causal = _dense("gfx950", 1, 32, 16384, 16384), _prefill("gfx950", (8192, 8192))
    paged = replace(causal, varlen=True, page_size=16)
    return [
        Case("bf16", "loops", full, sensitivity=True),
        Case("bf16-causal", "loops", causal, sensitivity=True),
        Case("fp16", "loops", replace(full, dtype=torch.float16), aiter_v3, full),
        Case("bf16-paged", "loops", paged, aiter_v3, causal),
        Case("bf16-causal-real", "activations", replace(causal, real_inputs=True)),
        *(Case(f"bf16-{shape}", "calls", each) for shape, each in _non_causal("gfx950").items()),
        *_serving("gfx950", "bf16-"),
        *_sweep("gfx950", "bf16-"),
    ]


def _fp8(heads: int, tokens: int, **options: Any) -> Problem:
    return _dense("gfx950", 1, heads, tokens, tokens, dtype=torch.float8_e4m3fn, **options)


def _from_bf16(problem: Problem) -> Problem:
    return replace(problem, dtype=torch.bfloat16, precision="fp8")


def _gfx950_fp8_loops() -> list[Case]:
    causal, full = _fp8(32, 16384, causal=True), _fp8(32, 16384)
    latent = replace(causal, head_dims=(192, 128))
    return [
        Case("fp8-causal", "loops", causal, sensitivity=True),
        Case("fp8", "loops", full, aiter_v4, sensitivity=True),
        Case("fp8-mla", "loops", latent, None),
        Case("fp8-from-bf16", "loops", _from_bf16(full), None),
        Case("fp8-mla-from-bf16", "loops", _from_bf16(latent), None),
        Case("fp8-paged", "loops", replace(causal, varlen=True, page_size=16), None),
        Case("fp8-causal-real", "activations", replace(causal, real_inputs=True)),
    ]


def _gfx950_fp8_calls() -> list[Case]:
    """Our side quantizes bf16 inputs in the "from-bf16" rows. AITER is always handed FP8."""
    rows = []
    for name, rival in (("causal", aiter_v3), ("full", aiter_v4)):
        for heads, tokens in ((128, 2048), (32, 16384), (32, 32768)):
            problem = _fp8(heads, tokens, causal=rival is aiter_v3)
            for label, mine in (("", problem), ("-from-bf16", _from_bf16(problem))):
                rows.append(Case(f"{name}-{heads}x{tokens}{label}", "calls", mine, rival, problem))
    return rows


def _gfx950_fp8_sweep() -> list[Case]:
    names = (
        *("causal-1x256", "causal-1x1024", "causal-1x4096", "causal-4x1024", "causal-16x256"),
        *("varlen-64x128", "varlen-8x1024", "varlen-mixed-short", "varlen-mixed"),
        *("prefix-1x128x8192", "prefix-8x128x8192", "prefix-8x512x8192"),
    )
    problems = _short_prefills("gfx950", dtype=torch.float8_e4m3fn)
    return [Case(x, "sweep", problems[x], family=f"{x.split('-')[0]}, FP8") for x in names]


def _low_precision_loops() -> list[Case]:
    """Those from bf16 quantize their own inputs. Only v3 has a mask, and only in FP8."""
    causal = _prefill("gfx942", (8192, 8192), dtype=torch.float8_e4m3fnuz)
    rows = [
        Case("fp8-causal", "loops", causal),
        Case("fp8-paged", "loops", replace(causal, varlen=True, page_size=16), None),
        Case("fp8-causal-real", "activations", replace(causal, real_inputs=True)),
    ]
    for arch, precisions in REDUCED.items():
        for name in (x for x in precisions if x != "fp8"):
            full = _dense(arch, 1, 8, 8192, 8192, precision=name)
            real = _prefill(arch, (8192, 8192), precision=name, real_inputs=True)
            rows.append(Case(name, "loops", full, aiter_v4))
            rows.append(Case(f"{name}-causal-real", "activations", real, None))
            if name.startswith("mx"):
                rows.append(Case(f"{name}-over-fp8", "loops", full, ours, _fp8(32, 16384)))
    return rows


def _precisions(arch: str) -> list[Case]:
    """Whole calls from bf16, quantizing included, against our own call in bf16."""
    shapes = {
        "1x12x32760": _non_causal(arch)["1x12x32760"],
        "causal-8k": _prefill(arch, (8192, 8192)),
    }
    return [
        Case(f"{name}-{shape}", "precisions", replace(problem, precision=name), ours, problem)
        for shape, problem in shapes.items()
        for name in REDUCED[arch]
    ]


def _other_models(arch: str) -> list[Case]:
    """AITER has 16-bit binaries for latent attention's head dims, and none for the others."""
    full = _dense(arch, 1, 32, 16384, 16384)
    at_dim = {dim: replace(full, head_dims=(dim, dim)) for dim in (64, 256)}
    return [
        Case("bf16-d64", "loops", at_dim[64], None),
        _against(_LLM, "bf16-mla", "loops", replace(full, head_dims=(192, 128))),
        Case("bf16-d256", "loops", at_dim[256], None),
        *(
            Case(f"{x}-d{dim}", "loops", replace(at_dim[dim], precision=x), ours, at_dim[dim])
            for x, dim in (("int8", 64), ("fp8", 64), ("fp8", 256))
        ),
        Case("bf16-window", "windows", _prefill(arch, (16384, 16384), window=1024), None),
        Case("bf16-window-mha", "windows", replace(full, causal=True, window=1024), None),
    ]


def _sparse(arch: str) -> list[Case]:
    """At density 0.25, against our own dense kernel in the same precision."""
    rows, shapes = [], _non_causal(arch)
    for name, precision in ("sparse", "native"), ("sparse-int8", "int8"):
        kinds = (name, "loops", "1x32x16384"), (f"{name}-1x40x75600", "sparse", "1x40x75600")
        for label, group, shape in kinds:
            dense = replace(shapes[shape], precision=precision)
            rows.append(Case(label, group, replace(dense, density=0.25), ours, dense))
    return rows


GROUPS = ("loops", "activations", "calls", "precisions", "serving", "windows", "sparse", "sweep")
_ALL = (
    *(*_gfx942_loops(), *_gfx942_calls(), *_serving("gfx942"), *_sweep("gfx942")),
    *(*_gfx950_bf16(), *_gfx950_fp8_loops(), *_gfx950_fp8_calls(), *_gfx950_fp8_sweep()),
    *(*_low_precision_loops(), *_precisions("gfx942"), *_precisions("gfx950")),
    *(*_other_models("gfx942"), *_other_models("gfx950"), *_sparse("gfx942"), *_sparse("gfx950")),
)
CASES = {
    arch: [x for group in GROUPS for x in _ALL if (x.problem.arch, x.group) == (arch, group)]
    for arch in ("gfx942", "gfx950")
}

# Small enough to simulate in full: longer than any probe, with partial tiles and a split tail.
_RAGGED = ((900, 900), (130, 1700), (400, 400))
FULL_RUNS = {
    "gfx942": {
        "dense": _dense("gfx942", 1, 1, 1800, 1500, compute_units=4),
        "causal": _dense("gfx942", 1, 1, 2200, 2200, causal=True, compute_units=2),
        "ragged": Problem("gfx942", _RAGGED, 2, 1, causal=True, varlen=True, compute_units=4),
    },
    "gfx950": {
        "bf16": _dense("gfx950", 1, 1, 1300, 2000, compute_units=2),
        "fp8-causal": _dense(
            "gfx950", 1, 1, 3000, 3000, causal=True, dtype=torch.float8_e4m3fn, compute_units=2
        ),
    },
}
