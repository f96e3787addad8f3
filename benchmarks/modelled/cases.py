"""The rows of benchmarks/cycles.py. A new comparison is a new row here."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from modelled import aiter_v3, aiter_v4, ours
from modelled.problem import Contender, Problem

ROUNDINGS = ("rtne", "rtna", "rtz")


class Case(NamedTuple):
    name: str
    group: str  # "loops" and "activations" time the steady loop, and the others whole calls
    problem: Problem
    rival: Contender | None = aiter_v3
    rival_problem: Problem | None = None  # if it is not the same
    sensitivity: bool = False  # whether --sensitivity covers it unasked

    @property
    def times_loop(self) -> bool:
        return self.group in ("loops", "activations")


def _dense(arch: str, batch: int, heads: int, len_q: int, len_k: int, **options: Any) -> Problem:
    return Problem(arch, ((len_q, len_k),) * batch, heads, heads, **options)


def _prefill(*lengths: tuple[int, int], **options: Any) -> Problem:
    """A layer of an 8B language model on gfx942, in AITER's default rounding."""
    return Problem("gfx942", lengths, 32, 8, causal=True, rounding="rtna", **options)


def _gfx942_loops() -> list[Case]:
    rows = []
    for rounding in ROUNDINGS:
        problem = _dense("gfx942", 1, 32, 16384, 16384, rounding=rounding)
        rows.append(Case(f"bf16-{rounding}", "loops", problem, sensitivity=True))
    causal = _prefill((8192, 8192))
    return [
        *rows,
        Case("bf16-causal", "loops", causal),
        Case("bf16-causal-real", "activations", replace(causal, real_inputs=True)),
    ]


def _gfx942_calls() -> list[Case]:
    square = ((2, 24, 8192), (1, 32, 16384), (1, 16, 131072), (1, 12, 32760), (1, 40, 75600))
    shapes = [(*x, x[-1]) for x in (*square, (1, 24, 4608))] + [(1, 12, 32760, 512)]
    rows = []
    for batch, heads, len_q, len_k in shapes:
        shape = f"{batch}x{heads}x{len_q}" + (f"x{len_k}" if len_k != len_q else "")
        for rounding in ROUNDINGS:
            problem = _dense("gfx942", batch, heads, len_q, len_k, rounding=rounding)
            shortest = rounding == "rtz" and len_k == 512
            rows.append(Case(f"{shape}-{rounding}", "calls", problem, sensitivity=shortest))
    return rows


def _gfx942_serving() -> list[Case]:
    dense = _prefill((8192, 8192))
    rows = [Case("causal-8k", "serving", dense)]
    for name, page_size in (("varlen", 0), ("paged16", 16), ("paged1", 1)):
        problem = replace(dense, varlen=True, page_size=page_size)
        rows.append(Case(f"{name}-8k", "serving", problem, ours, dense))
    return rows


def _gfx942_sweep() -> list[Case]:
    """Where the routing table needs to know who wins."""
    problems = {}
    for batch in (1, 4, 16):
        for tokens in (128, 256, 512, 1024, 2048, 4096):
            problems[f"causal-{batch}x{tokens}"] = _prefill(*[(tokens, tokens)] * batch)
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
        problems[f"varlen-{name}"] = _prefill(*((n, n) for n in lengths), varlen=True)
    for batch, len_k in ((1, 8192), (1, 32768), (8, 8192)):
        for len_q in (16, 128, 256, 512, 2048):
            prefixed = _prefill(*[(len_q, len_k)] * batch, varlen=True)
            problems[f"prefix-{batch}x{len_q}x{len_k}"] = prefixed
    for batch, tokens in ((1, 1024), (1, 2048), (1, 3072), (2, 768)):
        dense = _dense("gfx942", batch, 32, tokens, tokens, rounding="rtna")
        problems[f"non-causal-{batch}x{tokens}"] = dense
    return [Case(name, "sweep", problem) for name, problem in problems.items()]


def _fp8(heads: int, tokens: int, **options: Any) -> Problem:
    return _dense("gfx950", 1, heads, tokens, tokens, dtype=torch.float8_e4m3fn, **options)


def _from_bf16(problem: Problem) -> Problem:
    return replace(problem, dtype=torch.bfloat16, precision="fp8")


def _gfx950_loops() -> list[Case]:
    causal, full = _fp8(32, 16384, causal=True), _fp8(32, 16384)
    latent = replace(causal, head_dims=(192, 128))
    return [
        Case("fp8-causal", "loops", causal, sensitivity=True),
        Case("fp8", "loops", full, aiter_v4, sensitivity=True),
        Case("fp8-mla", "loops", latent, rival=None),
        Case("fp8-from-bf16", "loops", _from_bf16(full), rival=None),
        Case("fp8-mla-from-bf16", "loops", _from_bf16(latent), rival=None),
        Case("fp8-paged", "loops", replace(causal, varlen=True, page_size=16), rival=None),
        Case("fp8-causal-real", "activations", replace(causal, real_inputs=True)),
    ]


def _gfx950_calls() -> list[Case]:
    """Our side quantizes bf16 inputs in the "from-bf16" rows. AITER is always handed FP8."""
    rows = []
    for name, rival in (("causal", aiter_v3), ("full", aiter_v4)):
        for heads, tokens in ((128, 2048), (32, 16384), (32, 32768)):
            problem = _fp8(heads, tokens, causal=rival is aiter_v3)
            for label, mine in (("", problem), ("-from-bf16", _from_bf16(problem))):
                case = f"{name}-{heads}x{tokens}{label}"
                rows.append(Case(case, "calls", mine, rival, problem))
    return rows


def _gfx950_sweep() -> list[Case]:
    """Some of the same prefills, from FP8 inputs."""
    names = (
        *("causal-1x256", "causal-1x1024", "causal-1x4096", "causal-4x1024", "causal-16x256"),
        *("varlen-64x128", "varlen-8x1024", "varlen-mixed-short", "varlen-mixed"),
        *("prefix-1x128x8192", "prefix-8x128x8192", "prefix-8x512x8192"),
    )
    fp8: dict[str, Any] = {"arch": "gfx950", "dtype": torch.float8_e4m3fn, "rounding": "rtne"}
    chosen = (case for case in _gfx942_sweep() if case.name in names)
    return [case._replace(problem=replace(case.problem, **fp8)) for case in chosen]


CASES = {
    "gfx942": [*_gfx942_loops(), *_gfx942_calls(), *_gfx942_serving(), *_gfx942_sweep()],
    "gfx950": [*_gfx950_loops(), *_gfx950_calls(), *_gfx950_sweep()],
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
        "causal": _dense(
            "gfx950", 1, 1, 3000, 3000, causal=True, dtype=torch.float8_e4m3fn, compute_units=2
        ),
    },
}
