"""The total error of each precision on SmolLM2's activations, against float64.

Run from the repository's root: `python -m benchmarks.gpu.errors`.
"""

import argparse
import os
from pathlib import Path
from statistics import mean

from torch.nn.functional import scaled_dot_product_attention

import wavepair
from examples import activations
from examples.activations import Activations
from wavepair.cli import display
from wavepair.dispatch.accuracy import relative_error

from .speed import machine


def total_error(layer: Activations, precision: str) -> float:
    q, k, v = (x.cuda() for x in layer.padded().ungrouped()[:3])
    a, b, c = (x.double().transpose(1, 2) for x in (q, k, v))
    exact = scaled_dot_product_attention(a, b, c, scale=layer.scale, is_causal=True).transpose(1, 2)
    out = wavepair.flash_attn_func(
        q, k, v, softmax_scale=layer.scale, causal=True, precision=precision
    )
    return relative_error(out, exact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--activations", type=Path, help="from the demo; else SmolLM2 is run")
    path = parser.parse_args().activations
    os.environ["WAVEPAIR_PATH"] = "triton"
    layers = activations.load(path) if path else activations.capture()
    rows = []
    for precision in ("native", "int8", "fp8"):
        errors = [total_error(layer, precision) for layer in layers.values()]
        rows.append([precision, f"{mean(errors):.2e}", f"{max(errors):.2e}"])
    print(machine())
    print(display.table(["", "mean", "worst layer"], rows))


if __name__ == "__main__":
    main()
