"""What the accuracy guard finds in every layer of SmolLM2 and V-JEPA 2, in the simulator.

python benchmarks/guard.py [--tokens 256] [--frames 8]
"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import wavepair
from wavepair.api import excerpt, guard
from wavepair.api.request import Request
from wavepair.cli import display

sys.path.append(str(Path(__file__).parents[1]))
import real_inputs
from examples import activations
from examples.activations import Activations

CASES = [(arch, precision) for arch in ("gfx942", "gfx950") for precision in ("int8", "fp8")]


def video(frames: int) -> list[Activations]:
    """Every head of all 24 layers, on the clip's first frames."""
    from transformers import AttentionInterface, AutoModel

    seen = []

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        a, b, c = (x.transpose(1, 2).bfloat16() for x in (q, k, v))
        seen.append(Activations(a, b, c, options["scaling"]))
        return AttentionInterface()["sdpa"](module, q, k, v, *rest, **options)

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(
        "facebook/vjepa2-vitl-fpc64-256", attn_implementation="record"
    )
    model.encoder(real_inputs._pixels("bikes")[:, :frames])
    return seen


def errors(layer: Activations, causal: bool) -> Iterator[float]:
    q, k, v, scale = layer
    if not causal:  # the simulator need run only the rows that the guard would read
        whole = Request(q, k, v)
        q = q[:, excerpt.spread_rows(excerpt.largest(whole.describe(), whole.tensors), guard.ROWS)]
    for os.environ["WAVEPAIR_SIMULATE"], precision in CASES:
        options: dict[str, Any] = {"softmax_scale": scale, "causal": causal, "precision": precision}
        request, out = Request(q, k, v, **options), wavepair.flash_attn_func(q, k, v, **options)
        yield guard.error(request.describe(), request.tensors, out)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256, help="of SmolLM2")
    parser.add_argument("--frames", type=int, default=8, help="of V-JEPA 2, at 128 tokens each")
    options = parser.parse_args()
    os.environ.update(WAVEPAIR_PATH="hip", WAVEPAIR_SELF_CHECK="off")
    text = list(activations.capture(options.tokens, range(30)).values())
    rows = []
    for name, layers in (("SmolLM2", text), ("V-JEPA 2", video(options.frames))):
        found = torch.tensor([list(errors(layer, causal=layers is text)) for layer in layers])
        worst = zip(*(x.tolist() for x in found.max(0)), strict=True)
        rows.append([f"{name}, {len(layers)} layers", *(f"{x:.1%} in {n}" for x, n in worst)])
    print(display.table(["the worst layer", *map(" ".join, CASES)], rows))
    print(f"The limit is {guard.RUINOUS_ERROR[8]:.0%}.")


if __name__ == "__main__":
    main()
