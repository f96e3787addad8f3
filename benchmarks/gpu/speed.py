"""Times whole public calls beside cuDNN and FlashAttention-4, and measures their error.

Run from the repository's root: `python -m benchmarks.gpu.speed`.
"""

import argparse
import json
import os
import statistics
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import wavepair
from examples import activations
from wavepair.cli import display, peers, plot, scoring, timing, workloads
from wavepair.cli.timing import Contender
from wavepair.core import devices
from wavepair.core.call import Call, Operands
from wavepair.dispatch import samples

SHAPES = (
    "2x24x8192",
    "1x12x32760",
    "1x40x75600",
    "1x24x4608",
    "1x32x16384,kv_heads=8,causal",
    "4x32x2048,kv_heads=8,causal",
)
PEERS = ("sdpa", "sdpa cudnn", "flash-attn 4")  # SDPA's flash backend is far behind these
DEVICE = torch.device("cuda", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help=workloads.SYNTAX)
    parser.add_argument("--activations", type=Path, help="from the demo; else SmolLM2 is run")
    parser.add_argument(
        "--inputs", nargs="+", choices=["normal", "real"], default=["normal", "real"]
    )
    parser.add_argument("--seconds", type=float, default=1.2, help="for each contender and shape")
    parser.add_argument("--json", type=Path, help="a file for all the figures")
    parser.add_argument("--plot", type=Path, help="a picture of those on the first kind of input")
    options = parser.parse_args()

    report: dict[str, Any] = {"machine": machine(), "inputs": {}}
    print(report["machine"])
    for kind in options.inputs:
        if kind == "real":
            path = options.activations
            layers = activations.load(path) if path else activations.capture()
        results = report["inputs"][kind] = {}
        for shape in options.shapes:
            call = workloads.parse(shape, devices.chip_of(DEVICE)).call
            operands = (
                real_operands(call, layers) if kind == "real" else samples.operands(call, DEVICE)
            )
            results[shape] = measure(call, operands, options.seconds)
        print(f"\n{kind} inputs: TFLOP/s, speed over the faster peer, spread, relative error")
        print(render(results), flush=True)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1))
    if options.plot:
        draw(report["machine"], report["inputs"][options.inputs[0]], options.plot)


def machine() -> str:
    import triton

    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    return f"{torch.cuda.get_device_name()}, {versions}, cuDNN {torch.backends.cudnn.version()}"


def real_operands(call: Call, layers: dict[int, activations.Activations]) -> Operands:
    """SmolLM2's heads joined in pairs, with the passage repeated to the call's length.

    Padding its 64 channels with zeros instead would save power, and so flatter every kernel.
    """
    captured = [layer[:3] for layer in layers.values()]
    q, k, v = (torch.cat([layer[at][0] for layer in captured], dim=1).to(DEVICE) for at in range(3))
    own_group, group = q.shape[1] // k.shape[1], call.heads // call.kv_heads
    parts = call.head_dim // q.shape[2]
    kv_head = (
        torch.arange(call.batch * call.kv_heads * parts).view(call.batch, -1, parts) % k.shape[1]
    )
    in_group = torch.arange(call.heads)[:, None] % group % own_group
    q_head = kv_head.repeat_interleave(group, dim=1) * own_group + in_group

    def gather(x: torch.Tensor, heads: torch.Tensor, length: int) -> torch.Tensor:
        passage = x[:, heads].flatten(-2).transpose(0, 1)
        return passage[:, torch.arange(length) % len(x)].contiguous()

    return Operands(
        gather(q, q_head, call.seqlen_q),
        gather(k, kv_head, call.seqlen_k),
        gather(v, kv_head, call.seqlen_k),
    )


def measure(call: Call, operands: Operands, seconds: float) -> dict[str, dict[str, Any]]:
    def ours(name: str, precision: str, **settings: str) -> Contender:
        attend = partial(wavepair.flash_attn_func, *operands[:3], causal=call.causal)
        context = partial(mock.patch.dict, os.environ, WAVEPAIR_PATH="triton", **settings)
        return Contender(name, partial(attend, precision=precision), context)

    rivals = [x.contender for x in peers.installed(call, operands) if x.contender.name in PEERS]
    contenders = [
        *rivals,
        ours("16-bit", "native"),
        ours("INT8", "int8"),
        ours("FP8", "fp8"),
        ours("FP8, exact P", "fp8", WAVEPAIR_FP8_P="exact"),
    ]
    judge = scoring.judge(call, operands)
    errors = {each.name: judge(each) for each in contenders}
    times = timing.interleaved(contenders, seconds, torch.cuda.synchronize)
    fastest = min(times[each.name].microseconds for each in rivals)
    return {
        name: {
            "tflops": scoring.operations(call) / time.microseconds / 1e6,
            "speed": fastest / time.microseconds,
            "spread": time.spread,
            "error": errors[name],
        }
        for name, time in times.items()
    }


def render(results: dict[str, dict[str, dict[str, Any]]]) -> str:
    names = list(next(iter(results.values())))
    cell = "{tflops:4.0f} {speed:.2f}x {spread:4.1%} {error:.2e}"
    rows = [
        [shape, *(cell.format(**row[name]) for name in names)] for shape, row in results.items()
    ]
    means = (statistics.geometric_mean(row[n]["speed"] for row in results.values()) for n in names)
    rows.append(["geometric mean", *(f"     {mean:.2f}x" for mean in means)])
    return display.table(["", *names], rows)


def draw(title: str, results: dict[str, dict[str, dict[str, Any]]], path: Path) -> None:
    shapes = [
        {"name": shape, "results": [{"name": name, **figures} for name, figures in row.items()]}
        for shape, row in results.items()
    ]
    summary = {"name": title, "compute_units": 0, "simulated": False}  # the title as it is
    plot.save({"machine": summary, "workloads": shapes}, path)


if __name__ == "__main__":
    main()
