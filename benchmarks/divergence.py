"""Measures how far each precision moves a language model's predictions, in the simulator.

    python benchmarks/divergence.py [--arch gfx942] [--precision int8 ...] [--tokens 300]

All 30 layers of SmolLM2 run in bf16 over an English passage, with heads padded to 128 channels.
The figure is KL(stock || ours) over the whole vocabulary, in nats, averaged over the positions.
The stock attention is PyTorch's SDPA.
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div, pad
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import wavepair
from wavepair.core.precision import PRECISIONS

sys.path.append(str(Path(__file__).parents[1]))
from examples.activations import HEAD_DIM, MODEL, PASSAGE

ARCHS = ("gfx942", "gfx950")


def attend(precision: str, module: Any, *tensors: Tensor, scaling: float, **options: Any) -> Any:
    """Takes [B, H, S, D] and returns [B, S, H, D], as transformers' attention functions do."""
    dim = tensors[0].shape[-1]
    q, k, v = (pad(x.transpose(1, 2), (0, HEAD_DIM - dim)) for x in tensors[:3])
    out = wavepair.flash_attn_func(q, k, v, 0.0, scaling, causal=True, precision=precision)
    return out[..., :dim], None


@torch.no_grad()
def log_probabilities(model: Any, attention: str, ids: Tensor) -> Tensor:
    model.set_attn_implementation(attention)
    return model(ids, use_cache=False).logits[0].float().log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", nargs="+", choices=ARCHS, default=ARCHS)
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--tokens", type=int, default=300)
    options = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(MODEL)(PASSAGE.read_text(encoding="utf-8")).input_ids
    if not 0 < options.tokens <= len(ids):
        parser.error(f"--tokens must be from 1 to {len(ids)}, the length of the passage")
    ids = torch.tensor([ids[: options.tokens]])
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    stock = log_probabilities(model, "sdpa", ids)

    # Forced, since calls this short would otherwise run in 16 bits.
    os.environ.update(WAVEPAIR_PATH="hip", WAVEPAIR_SELF_CHECK="off")
    print("| Chip | Precision | KL, nats | Same likeliest token |\n|---|---|--:|--:|")
    for arch in options.arch:
        os.environ["WAVEPAIR_SIMULATE"] = arch
        for precision in options.precision:
            AttentionInterface.register("wavepair", partial(attend, precision))
            try:
                ours = log_probabilities(model, "wavepair", ids)
            except wavepair.UnsupportedCallError:  # the chip lacks the format
                continue
            nats = kl_div(ours, stock, reduction="batchmean", log_target=True)
            same = (ours.argmax(-1) == stock.argmax(-1)).float().mean()
            print(f"| {arch} | {precision} | {nats:.1e} | {same:.1%} |", flush=True)


if __name__ == "__main__":
    main()
