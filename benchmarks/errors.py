"""The gfx942 kernel's error against float64, beside AITER's binary. Both run in the simulator.

Run it from the checkout's root, as `PYTHONPATH=. python benchmarks/errors.py`.
"""

import os
from statistics import mean

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import aiter_binaries
import wavepair
from examples import activations
from wavepair.dispatch.accuracy import relative_error

_TOKENS = 1024


def _errors(q: Tensor, k: Tensor, v: Tensor, scale: float, rounding: str) -> tuple[float, float]:
    wide_q, wide_k, wide_v = (x.double().transpose(1, 2) for x in (q, k, v))
    exact = scaled_dot_product_attention(wide_q, wide_k, wide_v, scale=scale).transpose(1, 2)
    ours = wavepair.flash_attn_func(q, k, v, softmax_scale=scale, rounding=rounding)
    aiter = aiter_binaries.v3_launch("gfx942", q, k, v, scale=scale, rounding=rounding)
    aiter.run()
    return relative_error(ours, exact), relative_error(aiter.out, exact)


def main() -> None:
    os.environ.update(WAVEPAIR_SIMULATE="gfx942", WAVEPAIR_PATH="hip")
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, _TOKENS, 1, 128).bfloat16()
    layers = activations.capture().values()
    inputs = {
        "normal": [activations.Activations(q, k, v, 128**-0.5)],
        "real": [layer.first(_TOKENS).padded().ungrouped() for layer in layers],
    }
    print("| Inputs | Rounding | wavepair | AITER | Worst ratio |\n|---|---|---|---|---|")
    for name, cases in inputs.items():
        for rounding in ("rtne", "rtna", "rtz"):
            pairs = [_errors(*case, rounding) for case in cases]
            ours, aiter = map(mean, zip(*pairs, strict=True))
            worst = max(mine / theirs for mine, theirs in pairs)
            print(f"| {name} | `{rounding}` | {ours:.2e} | {aiter:.2e} | {worst:.2f} |", flush=True)


if __name__ == "__main__":
    main()
