"""The gfx950 kernel's error on real activations, beside AITER's. All run in the simulator.

Run it from the checkout's root, as `PYTHONPATH=. python benchmarks/fp8_errors.py`.
"""

import os
from statistics import mean
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import aiter_binaries
import cdnasim
from examples import activations
from examples.activations import Activations
from wavepair.api.request import Request
from wavepair.core.devices import Chip
from wavepair.dispatch.accuracy import relative_error
from wavepair.paths import hip

_FP8 = torch.float8_e4m3fn
_CHIP = Chip("gfx950", 12, simulated=True)  # few enough CUs that no tile is split, as in long calls


def exact(layer: Activations) -> Tensor:
    q, k, v = (x.double().transpose(1, 2) for x in layer[:3])
    return scaled_dot_product_attention(q, k, v, scale=layer.scale, is_causal=True).transpose(1, 2)


def quantized(layer: Activations) -> tuple[list[Tensor], tuple[Tensor, ...], Tensor]:
    """Codes, per-tensor power-of-two descales, and the exact result on those inputs."""
    descales = [(x.float().abs().max() / 448).log2().ceil().exp2().reshape(1) for x in layer[:3]]
    q, k, v = ((x / d).to(_FP8) for x, d in zip(layer[:3], descales, strict=True))
    a, b, c = (x.float() * d for x, d in zip((q, k, v), descales, strict=True))
    return [q, k, v], tuple(descales), exact(Activations(a, b, c, layer.scale))


def added_by_ours(layer: Activations) -> float:
    codes, (q, k, v), expected = quantized(layer)
    out = _run(codes, layer.scale, q_descale=q, k_descale=k, v_descale=v)
    return relative_error(out, expected)


def added_by_aiter(layer: Activations) -> float:
    codes, descales, expected = quantized(layer)
    launch = aiter_binaries.v3_launch(
        "gfx950", *codes, scale=layer.scale, causal=True, descales=descales
    )
    launch.run(
        checks=cdnasim.Check.BARRIERS
    )  # docs/reference/simulator.md says what the others flag
    return relative_error(launch.out, expected)


def total(layer: Activations) -> float:
    return relative_error(_run(list(layer[:3]), layer.scale), exact(layer))


def _run(inputs: list[Tensor], scale: float, **descales: Any) -> Tensor:
    q, k, v = inputs
    request = Request(q, k, v, softmax_scale=scale, causal=True, precision="fp8", **descales)
    call = request.describe()._replace(chip=_CHIP)
    plan = hip.plan(call)
    assert not isinstance(plan, str), plan
    return plan.run(request.operands(call, None)).out


def main() -> None:
    layers = [layer.padded().ungrouped() for layer in activations.capture().values()]
    rows = [
        ("Added by lean P", added_by_ours, {}),
        ("Added by exact P", added_by_ours, {"WAVEPAIR_FP8_P": "exact"}),
        ("Total", total, {}),
        ("Total without the rotation", total, {"WAVEPAIR_FP8_ROTATE": "off"}),
        ("Total with the mean key removed", total, {"WAVEPAIR_FP8_MEAN_KEY": "remove"}),
    ]
    if aiter_binaries.find(aiter_binaries.v3_path("gfx950", "fp8", causal=True)):
        rows.insert(2, ("Added by AITER v3", added_by_aiter, {}))
    print("| Error | Mean | Worst layer |\n|---|---|---|")
    for name, measure, settings in rows:
        with mock.patch.dict(os.environ, settings):
            errors = list(map(measure, layers))
        print(f"| {name} | {mean(errors):.2e} | {max(errors):.2e} |", flush=True)


if __name__ == "__main__":
    main()
