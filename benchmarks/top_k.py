"""Modelled cycles of each top-k strategy, from which kernels/sparse/top_k.h has its switch."""

import argparse
import struct
import sys
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

sys.path.insert(1, str(Path(__file__).parents[1]))  # for toolchain/

import cdnasim
from cdnasim import timing
from toolchain import build, compiler

STRATEGIES = ("bitonic", "radix", "adaptive")
ROWS_PER_WORKGROUP = 4
_TIMED_ROWS = 16  # side by side on one CU


@cache
def kernels(arch: str) -> dict[str, cdnasim.Kernel]:
    flags = (*compiler.KERNEL_FLAGS, f"-I{build.KERNELS}")
    assembly = compiler.compile_hip(Path(__file__).with_suffix(".hip"), arch, flags)
    return cdnasim.CodeObject(compiler.assemble(assembly, arch)).kernels


def launch_of(
    scores: NDArray[np.float32], chosen: NDArray[np.int32]
) -> tuple[bytes, list[int], list[int], list[cdnasim.Buffer]]:
    """The arguments of `cdnasim.launch` after the kernel. `chosen` is [rows, k]."""
    (rows, n), k = scores.shape, chosen.shape[1]
    buffers = [cdnasim.Buffer.of(scores, writable=False), cdnasim.Buffer.of(chosen)]
    arguments = struct.pack("<2Q2I", *(x.address for x in buffers), n, k)
    return arguments, [rows // ROWS_PER_WORKGROUP], [64 * ROWS_PER_WORKGROUP], buffers


def cycles(arch: str, strategy: str, n: int, k: int) -> int:
    """Of a CU, for each row of log-normal scores."""
    scores = np.random.default_rng(0).lognormal(0, 4, (_TIMED_ROWS, n)).astype(np.float32)
    chosen = np.zeros((_TIMED_ROWS, k), np.int32)
    trace = timing.record(kernels(arch)[strategy], *launch_of(scores, chosen))
    return timing.run(trace, timing.parameters(arch)).cycles // _TIMED_ROWS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=timing.TABLES, required=True)
    parser.add_argument("--n", type=int, nargs="+", default=[512, 1182, 4096])
    parser.add_argument("--k", type=int, nargs="+", default=[16, 64, 128, 256])
    options = parser.parse_args()
    print("| n | k |", " | ".join(STRATEGIES), "|\n|---|---|---|---|---|")
    for n in options.n:
        for k in (k for k in options.k if k <= n):
            figures = (f"{cycles(options.arch, x, n, k):,}" for x in STRATEGIES)
            print(f"| {n} | {k} |", " | ".join(figures), "|", flush=True)


if __name__ == "__main__":
    main()
