"""The bf16 kernels' error against float64, beside AITER's binaries. All run in the simulator.

Run it from the checkout's root, as `PYTHONPATH=. python benchmarks/errors.py`.
"""

import argparse
import os
from statistics import mean

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import aiter_binaries
import real_inputs
import wavepair
from examples import activations
from wavepair.dispatch.accuracy import relative_error

_TOKENS = 1024
_ROUNDINGS = {"gfx942": ("rtne", "rtna", "rtz"), "gfx950": ("rtne",)}  # those that AITER has


def errors(
    arch: str, rounding: str, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[float, float]:
    """Ours, then AITER's. WAVEPAIR_SIMULATE must name the same chip."""
    wide_q, wide_k, wide_v = (x.double().transpose(1, 2) for x in (q, k, v))
    exact = scaled_dot_product_attention(wide_q, wide_k, wide_v, scale=scale).transpose(1, 2)
    ours = wavepair.flash_attn_func(q, k, v, softmax_scale=scale, rounding=rounding)
    aiter = aiter_binaries.v3_launch(arch, q, k, v, scale=scale, rounding=rounding)
    aiter.run()
    return relative_error(ours, exact), relative_error(aiter.out, exact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=_ROUNDINGS, default="gfx942")
    arch = parser.parse_args().arch
    os.environ.update(WAVEPAIR_SIMULATE=arch, WAVEPAIR_PATH="hip")
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, _TOKENS, 1, 128).bfloat16()
    layers = real_inputs.text().values()
    inputs = {
        "normal": [activations.Activations(q, k, v, 128**-0.5)],
        "real": [layer.first(_TOKENS).padded().ungrouped() for layer in layers],
    }
    print("| Inputs | Rounding | wavepair | AITER | Worst ratio |\n|---|---|---|---|---|")
    for name, cases in inputs.items():
        for rounding in _ROUNDINGS[arch]:
            pairs = [errors(arch, rounding, *case) for case in cases]
            ours, aiter = map(mean, zip(*pairs, strict=True))
            worst = max(mine / theirs for mine, theirs in pairs)
            print(f"| {name} | `{rounding}` | {ours:.2e} | {aiter:.2e} | {worst:.2f} |", flush=True)


if __name__ == "__main__":
    main()
