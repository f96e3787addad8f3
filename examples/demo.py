"""Runs a Wan transformer and real activations through the diffusers plugin, and a sparse call.

Uses the GPU if there is one, and otherwise the MI300X and MI355X binaries in the simulator.
Run it from the repository's root: `python -m examples.demo`.
"""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

import wavepair
from examples import activations, small_wan
from wavepair.plugins.diffusers import enable

# We fail if our error exceeds that of PyTorch's own bf16 attention by more than this factor.
TOLERANCE = 2
DENSITY, SPARSE_TOLERANCE = 0.25, 0.1
SPARSE_TOKENS = {"cpu": 1024, "cuda": 65536}
CHIPS = {"gfx942": "MI300X", "gfx950": "MI355X"}


def main() -> None:
    arguments = parse_arguments()
    captured = real_activations(arguments)
    print("Errors are relative L2 against float64; `torch` is PyTorch's own attention in bf16.")
    simulated = os.environ.get("WAVEPAIR_SIMULATE", "").strip().lower()
    passed = []
    if torch.cuda.is_available() and not simulated:
        passed += run_all(torch.cuda.get_device_name(), "cuda", captured, arguments.tokens)
    else:
        for arch in [simulated] if simulated else CHIPS:
            os.environ["WAVEPAIR_SIMULATE"] = arch
            title = f"{CHIPS.get(arch, arch)} machine code, in the simulator"
            passed += run_all(title, "cpu", captured, arguments.tokens)
    if not all(passed):
        sys.exit(
            f"\nFAILED: an error is more than {TOLERANCE} times PyTorch's, or a needle is lost."
        )


def run_all(
    title: str, device: str, captured: dict[int, activations.Activations], tokens: int
) -> list[bool]:
    print(f"\n{title:44}{'served by':18}{'error':>10}{'torch':>10}")
    passed = [report("Wan transformer, 2 blocks, random weights", partial(run_wan, device))]
    for layer, heads in captured.items():
        heads = heads.first(tokens).padded().ungrouped()
        label = f"SmolLM2 layer {layer}, 3 heads, {tokens} tokens"
        passed.append(report(label, partial(run_attention, heads, device)))
    return [*passed, report_sparse(device)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=activations.MODEL, help="SmolLM2's Hub name or folder")
    source.add_argument("--activations", type=Path, help="load these instead of running SmolLM2")
    parser.add_argument("--save-activations", type=Path, help="a file for --activations")
    parser.add_argument("--tokens", type=int, default=512, help="up to 2048 (default: 512)")
    arguments = parser.parse_args()
    if not 1 <= arguments.tokens <= 2048:
        parser.error("--tokens must be from 1 to 2048")
    return arguments


def real_activations(arguments: argparse.Namespace) -> dict[int, activations.Activations]:
    try:
        if arguments.activations:
            return activations.load(arguments.activations)
        captured = activations.capture(arguments.tokens, (2, 12, 27), arguments.model)
    except OSError as error:
        sys.exit(f"{error}\nOffline, give --model a folder or --activations a saved file.")
    if arguments.save_activations:
        activations.save(captured, arguments.save_activations)
    return captured


def run_wan(device: str, dtype: torch.dtype, backend: str) -> Tensor:
    model = small_wan.transformer().bfloat16()  # every run gets the same rounded values
    if backend == "wavepair":
        enable(model)
    inputs = {name: x.bfloat16().to(device, dtype) for name, x in small_wan.inputs().items()}
    return torch.nn.Module.to(model, device, dtype)(**inputs).sample


def run_attention(
    heads: activations.Activations, device: str, dtype: torch.dtype, backend: str
) -> Tensor:
    q, k, v = (x.to(device, dtype) for x in heads[:3])
    return dispatch_attention_fn(q, k, v, scale=heads.scale, backend=backend)  # type: ignore[arg-type]


@torch.no_grad()
def report(label: str, run: Callable[[torch.dtype, str], Tensor]) -> bool:
    before = Counter(wavepair.stats())
    results = run(torch.bfloat16, "wavepair"), run(torch.bfloat16, "native")
    paths = served_since(before)
    exact = run(torch.float64, "native")
    ours, stock = (((x - exact).norm() / exact.norm()).item() for x in results)
    print(f"  {label:42}{paths:18}{ours:10.2e}{stock:10.2e}", flush=True)
    return ours <= TOLERANCE * stock


@torch.no_grad()
def report_sparse(device: str) -> bool:
    """Each query seeks one of 32 scattered keys, which the sparse call has to find."""
    generator = torch.Generator().manual_seed(0)
    tokens = SPARSE_TOKENS[device]
    noise, k, v = torch.randn(3, 1, tokens, 1, 128, generator=generator)
    needles = torch.randperm(tokens, generator=generator)[:32]
    k[:, needles] *= 2
    q = k[:, needles[torch.randint(32, (tokens,), generator=generator)]] / 4 + noise / 4
    q, k, v = (x.to(device, torch.bfloat16) for x in (q, k, v))
    before = Counter(wavepair.stats())
    # Routing would keep so short a call dense.
    with mock.patch.dict(os.environ, {"WAVEPAIR_PATH": "hip"} if device == "cpu" else {}):
        ours = wavepair.flash_attn_func(q, k, v, density=DENSITY)
    exact = dispatch_attention_fn(q[:, :256].double(), k.double(), v.double())
    error = ((ours[:, :256] - exact).norm() / exact.norm()).item()
    label = f"Needles in {tokens} tokens, density {DENSITY}"
    print(f"  {label:42}{served_since(before):18}{error:10.2e}", flush=True)
    return error <= SPARSE_TOLERANCE


def served_since(before: Counter[str]) -> str:
    return " ".join(f"{path} x{n}" for path, n in (Counter(wavepair.stats()) - before).items())


if __name__ == "__main__":
    main()
