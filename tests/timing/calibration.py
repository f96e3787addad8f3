"""The model beside published results. `python -m tests.timing.calibration` prints the table.

Run it with benchmarks/ on PYTHONPATH. docs/reference/cycle-model.md spells out the sources.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch

import aiter_binaries
from cdnasim import timing
from tests.timing import rebuilt, snippets

FP8_BINARY = aiter_binaries.v3_path("gfx950", "fp8")
# In the GEMMs each CU shares its rows of A with 9 or 10 others and its rows of B with 4.
_GEMM_COMPANY = timing.Company(sharers={snippets.BUFFER: 6})


class Result(NamedTuple):
    what: str
    source: str
    published: float
    model: Callable[..., float]  # takes overrides of the parameters
    role: str  # "predicted", or how it shaped the model
    tolerance: float = 0.05
    needs: str = ""  # one of AITER's binaries that its wheel lacks

    @property
    def available(self):
        return not self.needs or aiter_binaries.find(self.needs) is not None


@cache
def aiter_trace(arch, keys, rounding="rtna", part="MI300"):
    """The measurements on gfx942 are of the varlen binaries, and those on gfx950 are in FP8."""
    random = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, n, 1, 128, generator=random) for n in (256, keys, keys))
    if arch == "gfx942":
        starts = tuple(torch.tensor([0, n], dtype=torch.int32) for n in (256, keys))
        dtype, options = torch.bfloat16, {"rounding": rounding, "part": part, "cu_seqlens": starts}
    else:
        dtype, options = torch.float8_e4m3fn, {"descales": (torch.ones(1),) * 3}
    launch = aiter_binaries.v3_launch(arch, *(x.to(dtype) for x in (q, k, v)), **options)
    return timing.record(launch.kernel, launch.arguments, launch.grid, launch.block, launch.buffers)


def aiter_gfx942_cycles(rounding, part="MI300", **overrides):
    """Per 32 keys, of which 2048 cycles are matrix work, on the 80 CUs of an MI308X."""
    chip, company = timing.parameters("gfx942", **overrides), timing.Company(busy_units=80)
    traces = (aiter_trace("gfx942", keys, rounding, part) for keys in (256, 512))
    short, long = (timing.run(trace, chip, company).cycles for trace in traces)
    return (long - short) / 8


def _rounding_cost(**overrides):
    rtne, rtna = (aiter_gfx942_cycles(x, "MI308", **overrides) for x in ("rtne", "rtna"))
    return rtne - rtna


def aiter_fp8_loop(**overrides):
    """Tiles 3 to 9 of 12, by the first wave's 16 matrix instructions a tile."""
    trace = aiter_trace("gfx950", 12 * 128)
    company = timing.Company(sharers=dict.fromkeys(trace.buffers[1:3], 8))
    run = timing.run(trace, timing.parameters("gfx950", **overrides), company)
    spans = timing.matrix_spans(run.waves[0])
    return timing.profile(run, spans[3 * 16][0], spans[9 * 16][0])


def _fp8_busy(**overrides):
    return 100 * aiter_fp8_loop(**overrides).matrix_busy


def _fp8_idle_at_barriers(**overrides):
    return 100 * aiter_fp8_loop(**overrides).idle[timing.Cause.BARRIER]


@cache
def rebuilt_kernels():
    gfx942 = {
        "8": rebuilt.gemm_8_waves(1),
        "8, conflicts": rebuilt.gemm_8_waves(2),
        "4": rebuilt.gemm_4_waves(1),
        "4, conflicts": rebuilt.gemm_4_waves(2),
        "4, no writes": rebuilt.gemm_4_waves(1, writes=False),
    }
    gfx950 = {
        "128x128": rebuilt.memory_bound_gemm(128, 128),
        "128x64": rebuilt.memory_bound_gemm(128, 64),
        "256x256": rebuilt.memory_bound_gemm(256, 256),
        "gluon": rebuilt.gluon_attention(),
        "zyfa": rebuilt.zyfa(),
    }
    return snippets.build(gfx942) | snippets.build(gfx950, "gfx950")


def _rebuilt(name, waves):
    def cycles(**overrides):
        kernel = rebuilt_kernels()[name]
        return snippets.cycles_per_iteration(kernel, waves, _GEMM_COMPANY, **overrides)

    return cycles


_FIT, _RULE, _FREE = "in the fit", "chose a rule", "predicted"
_aiter = partial(partial, aiter_gfx942_cycles)
# fmt: off
RESULTS = (
    Result("gfx942 AITER `rtna`, cycles per 32 keys", "PSWEEP", 2836, _aiter("rtna"), _FIT, 0.02),
    Result("gfx942 AITER's MI308 binary, `rtna`", "PSWEEP", 3948, _aiter("rtna", "MI308"), _FREE,
           0.13),
    Result("The same, extra cycles of `rtne`", "PUNIT", 259, _rounding_cost, _RULE, 0.12),
    Result("gfx942 GEMM, 8 waves, cycles per step", "G942", 4108, _rebuilt("8", 8),
           "bounds `barrier_cycles`", 0.01),
    Result("The same with bank conflicts", "G942", 4604, _rebuilt("8, conflicts", 8), _FREE, 0.06),
    Result("gfx942 GEMM, 4 waves", "G942", 4507, _rebuilt("4", 4), _RULE, 0.01),
    Result("The same with bank conflicts", "G942", 5375, _rebuilt("4, conflicts", 4), _RULE, 0.02),
    Result("The same without its LDS writes", "G942", 4174, _rebuilt("4, no writes", 4), _FREE,
           0.01),
    Result("gfx950 GEMM, 256 x 256 tile", "GTCP", 2048 / 0.96, _rebuilt("256x256", 4), _FREE),
    Result("gfx950 GEMM, 128 x 128 tile", "GTCP", 512 / 0.69, _rebuilt("128x128", 4),
           "set `memory_latency`"),
    Result("gfx950 GEMM, 128 x 64 tile", "GTCP", 256 / 0.47, _rebuilt("128x64", 4),
           "set `memory_latency`"),
    Result("gfx950 Gluon FP16 attention, cycles per 64 keys", "GATT", 4373 / 2,
           _rebuilt("gluon", 8), _FIT),
    Result("gfx950 ZYFA FP8, cycles per 128 keys", "ZT", 10142 / 4, _rebuilt("zyfa", 8), _FIT),
    Result("gfx950 AITER v3 FP8, % matrix pipe busy", "ZNEWS", 54, _fp8_busy, _FIT,
           needs=FP8_BINARY),
    Result("The same, % idle at barriers", "ZNEWS", 31.7, _fp8_idle_at_barriers, _FREE, 0.3,
           needs=FP8_BINARY),
)
# fmt: on


def table_row(result):
    digits = 1 if result.published < 100 else 0
    values = (result.model(cautious=cautious) for cautious in (False, True))
    figures = [f"{x:.{digits}f} ({x / result.published - 1:+.1%})" for x in values]
    cells = result.what, result.source, f"{result.published:.{digits}f}", *figures, result.role
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("\n".join(table_row(result) for result in RESULTS if result.available))
