"""The error of every reduced precision on real activations, beside AITER's binaries.

All run in the simulator. See docs/reference/errors.md.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

sys.path.insert(1, str(Path(__file__).parents[1]))  # for toolchain/ and examples/

import aiter_binaries
import aiter_operands
import cdnasim
import real_inputs
from examples.activations import Activations
from modelled import tables
from modelled.cases import REDUCED
from wavepair.api.request import Request
from wavepair.core.devices import Chip
from wavepair.dispatch.accuracy import relative_error
from wavepair.paths import hip

MANUAL = Path(__file__).parents[1] / "docs/reference/errors.md"
_INPUTS = ("text", "unmasked", "video")
_QUERIES = 256  # of a call with no mask
_AITER_CHECKS = cdnasim.Check.BARRIERS  # docs/reference/simulator.md says what the others flag


class NoKernel(Exception):
    pass


class Case(NamedTuple):
    name: str
    table: str  # "total" covers all inputs, and "parts" only the text
    error: Callable[..., float]  # of a layer, given `causal`
    settings: tuple[tuple[str, str], ...] = ()


def total(
    layer: Activations, arch: str = "gfx950", precision: str = "fp8", causal: bool = True
) -> float:
    out = _ours(arch, precision, layer[:3], layer.scale, causal)
    return relative_error(out, _exact(layer, causal))


def total_of_aiter(
    layer: Activations, arch: str, precision: str, version: int, causal: bool = True
) -> float:
    recipe = aiter_binaries.RECIPES[precision]
    tensors, descales, _ = aiter_operands.from_bf16(recipe, arch, *layer)
    out = _aiter(arch, recipe, version, tensors, descales, layer.scale, causal)
    return relative_error(out, _exact(layer, causal))


def added_by_ours(layer: Activations, arch: str = "gfx950", causal: bool = True) -> float:
    codes, (q, k, v), values = _in_fp8(layer, arch)
    out = _ours(arch, "fp8", codes, layer.scale, causal, q_descale=q, k_descale=k, v_descale=v)
    return relative_error(out, _exact(values, causal))


def added_by_aiter(layer: Activations, arch: str = "gfx950", causal: bool = True) -> float:
    codes, descales, values = _in_fp8(layer, arch)
    out = _aiter(arch, "fp8", 3, codes, descales, layer.scale, causal)
    return relative_error(out, _exact(values, causal))


def _exact(layer: Activations, causal: bool) -> Tensor:
    q, k, v = (x.double().transpose(1, 2) for x in layer[:3])
    out = scaled_dot_product_attention(q, k, v, scale=layer.scale, is_causal=causal)
    return out.transpose(1, 2)


def _in_fp8(layer: Activations, arch: str) -> tuple[list[Tensor], tuple[Tensor, ...], Activations]:
    """Codes, per-tensor power-of-two descales, and the values that they stand for."""
    dtype = aiter_operands.fp8_type(arch)
    peaks = (x.float().abs().max().reshape(1) / torch.finfo(dtype).max for x in layer[:3])
    descales = tuple(x.log2().ceil().exp2() for x in peaks)
    codes = [(x / d).to(dtype) for x, d in zip(layer[:3], descales, strict=True)]
    q, k, v = (x.float() * d for x, d in zip(codes, descales, strict=True))
    return codes, descales, Activations(q, k, v, layer.scale)


def _ours(
    arch: str, precision: str, inputs: Sequence[Tensor], scale: float, causal: bool, **descales: Any
) -> Tensor:
    q, k, v = inputs
    request = Request(q, k, v, softmax_scale=scale, causal=causal, precision=precision, **descales)
    units = q.shape[2] * (2 if causal else 1)  # so few that no tile is split, as in long calls
    call = request.describe()._replace(chip=Chip(arch, units, simulated=True))
    plan = hip.plan(call)
    if isinstance(plan, str):
        raise NoKernel(plan)
    return plan.run(request.operands(call, None)).out


def _aiter(
    arch: str,
    recipe: str,
    version: int,
    inputs: Sequence[Tensor],
    descales: tuple[Tensor, ...],
    scale: float,
    causal: bool,
) -> Tensor:
    q, k, v = inputs
    if version == 4 and causal:
        raise NoKernel("v4 has no mask")
    if (arch, causal) == ("gfx942", True):  # it would descale its second tile's scores twice
        scale *= float(descales[0] * descales[1])
        descales = torch.ones(1), torch.ones(1), descales[2]
    try:
        if version == 4:
            launch = aiter_binaries.v4_launch(recipe, q, k, v, descales, arch, scale=scale)
        else:
            options: dict[str, Any] = {"scale": scale, "causal": causal, "descales": descales}
            launch = aiter_binaries.v3_launch(arch, q, k, v, **options)
    except FileNotFoundError as error:
        raise NoKernel(error) from error
    launch.run(checks=_AITER_CHECKS)
    return launch.out


def _cases() -> Iterator[Case]:
    for arch, precisions in REDUCED.items():
        for precision in precisions:
            name = f"{arch} {precision}"
            yield Case(name, "total", partial(total, arch=arch, precision=precision))
            for version in (3, 4) if precision == "fp8" else (4,):
                theirs = partial(total_of_aiter, arch=arch, precision=precision, version=version)
                yield Case(f"{name}, AITER v{version}", "total", theirs)
    for arch in REDUCED:
        added = partial(added_by_ours, arch=arch)
        yield Case(f"{arch} added by lean P", "parts", added)
        yield Case(f"{arch} added by exact P", "parts", added, (("WAVEPAIR_FP8_P", "exact"),))
        yield Case(f"{arch} added by AITER v3", "parts", partial(added_by_aiter, arch=arch))
    unrotated, with_mean = ("WAVEPAIR_FP8_ROTATE", "off"), ("WAVEPAIR_FP8_MEAN_KEY", "keep")
    for precision, setting in ("fp8", unrotated), ("fp8", with_mean), ("mxfp4", unrotated):
        ours = partial(total, precision=precision)
        yield Case(f"gfx950 {precision}, `{'='.join(setting)}`", "parts", ours, (setting,))


def _layers(inputs: str) -> list[Activations]:
    if inputs == "video":
        chosen = torch.randperm(8192, generator=torch.Generator().manual_seed(0))[:_QUERIES]
        return [x._replace(q=x.q[:, chosen]).padded() for x in real_inputs.video().values()]
    layers = [x.padded().ungrouped() for x in real_inputs.text().values()]
    if inputs == "unmasked":
        return [x._replace(q=x.q[:, -_QUERIES:]) for x in layers]
    return layers


def _measure(case: Case, inputs: str) -> str:
    with mock.patch.dict(os.environ, case.settings):
        errors = [case.error(layer, causal=inputs == "text") for layer in _layers(inputs)]
    return f"{mean(errors):.2e} ({max(errors):.2e})"


def _record(case: Case, inputs: str, cell: str) -> None:
    rows = tables.rows_in(MANUAL, case.table)
    rows.setdefault(case.name, {"case": case.name})[inputs] = cell
    ordered = [rows[x.name] for x in _cases() if x.name in rows]
    columns = [x for x in ("case", *_INPUTS) if any(row.get(x) for row in ordered)]
    tables.replace_in(MANUAL, case.table, tables.markdown(ordered, columns))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--case", nargs="+", default=["*"], metavar="PATTERN", help="such as 'gfx942 int8*'")
    add("--inputs", nargs="+", choices=_INPUTS, default=_INPUTS[:2])
    add("--record", action="store_true", help=f"update these cells of {MANUAL.name}")
    options = parser.parse_args(argv)
    cases = [case for case in _cases() if any(fnmatch(case.name, x) for x in options.case)]
    if not cases:
        parser.error("no such case; there are:\n  " + "\n  ".join(x.name for x in _cases()))
    torch.set_num_threads(1)

    print("Relative L2 error, measured in the simulator: mean (worst layer)")
    for inputs in options.inputs:
        for case in (x for x in cases if x.table == "total" or inputs == "text"):
            try:
                cell = _measure(case, inputs)
            except NoKernel as reason:
                print(f"{inputs:9} {case.name:42} skipped: {reason}", flush=True)
                continue
            print(f"{inputs:9} {case.name:42} {cell}", flush=True)
            if options.record:
                _record(case, inputs, cell)


if __name__ == "__main__":
    main()
