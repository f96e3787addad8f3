"""Times one denoising step of Wan2.1 1.3B at 480p and 81 frames, with random weights.

Run from the repository's root: `python -m benchmarks.gpu.wan_step`.
"""

import argparse
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import wavepair
from wavepair.cli import display, timing, wan_step
from wavepair.cli.advice import Choice
from wavepair.cli.timing import Contender
from wavepair.dispatch.accuracy import relative_error

from .speed import DEVICE, machine


@contextmanager
def through_wavepair(
    model: Any, precision: str, density: float = 1.0, **settings: str
) -> Iterator[None]:
    with (
        mock.patch.dict(os.environ, settings),
        wan_step.late_step(model, Choice(precision, density)),
    ):
        yield


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sparse", action="store_true", help="leave out wavepair's dense steps")
    options = parser.parse_args(argv)
    model = wan_step.transformer(DEVICE)
    latents = torch.randn(wan_step.LATENTS, device="cuda").bfloat16()
    text = torch.randn(1, 512, 4096, device="cuda").bfloat16()
    step = partial(model, latents, torch.tensor([512.0], device="cuda"), text)
    ours = partial(partial, through_wavepair, model)
    timed = [
        Contender("PyTorch's default", step),
        Contender("wavepair", step, ours("native")),
        Contender("wavepair INT8", step, ours("int8")),
        Contender("wavepair FP8", step, ours("fp8")),
        Contender("wavepair, density 0.25", step, ours("native", 0.25)),
        Contender("wavepair INT8, density 0.25", step, ours("int8", 0.25)),
        Contender("wavepair FP8, density 0.25", step, ours("fp8", 0.25)),
    ]
    untimed = [
        Contender("wavepair FP8, exact P", step, ours("fp8", WAVEPAIR_FP8_P="exact")),
        # How far two right answers lie apart.
        Contender("PyTorch's flash", step, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)),
    ]
    if options.sparse:
        timed, untimed = [timed[0], *(x for x in timed if "density" in x.name)], []
    with torch.profiler.profile() as profile:
        stock = step().sample.double()
    backends = {e.key for e in profile.key_averages() if e.key.startswith("aten::_scaled_dot")}
    print(f"{machine()}\nPyTorch's default is {', '.join(backends)}")

    times = timing.interleaved(timed, 0.1, torch.cuda.synchronize)
    rows = []
    for name, call, context in timed + untimed:
        before = Counter(wavepair.stats())
        with context():
            distance = relative_error(call().sample, stock)
        cells = ["-"] * 3
        if time := times.get(name):
            speed = times[timed[0].name].microseconds / time.microseconds
            cells = [f"{time.microseconds / 1e3:.1f}", f"{time.spread:.1%}", f"{speed:.3f}x"]
        rows.append(
            [name, *cells, f"{distance:.2e}", str(dict(Counter(wavepair.stats()) - before))]
        )
    print(display.table(["", "ms", "spread", "speed", "distance", "calls"], rows, range(1, 5)))


if __name__ == "__main__":
    main()
