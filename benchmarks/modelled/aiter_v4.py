"""AITER's v4 binaries as a contender. They are handed quantized inputs."""

from torch import Tensor

import aiter_binaries
import aiter_operands
from modelled.problem import WHOLE, Inputs, Job, Problem, Step, Tile

name = "AITER v4"

_QUERIES = aiter_binaries.QUERIES_PER_WORKGROUP
_XCDS = 8
_MOST_REMAPPED_HEADS = 32
_RECIPES = aiter_binaries.RECIPES | {"native": "fp8"}


def why_not(problem: Problem) -> str | None:
    plain = not (problem.causal or problem.varlen) and problem.heads == problem.kv_heads
    if not plain or problem.head_dims != (128, 128) or not problem.fp8:
        return "AITER v4 has no binary for it"
    path = aiter_binaries.v4_path(_RECIPES[problem.precision], problem.arch)
    return None if aiter_binaries.find(path) else f"{path} needs AITER_DIR"


def tile(problem: Problem) -> Tile:
    return Tile(_QUERIES, 64 if problem.arch == "gfx942" else 128)


def steps(problem: Problem, inputs: Inputs) -> list[Step]:
    recipe = _RECIPES[problem.precision]
    tensors: tuple[Tensor, ...] = inputs[:3]
    descales = inputs.descales
    if not descales:
        tensors, descales, _ = aiter_operands.quantize(recipe, problem.arch, *inputs[:3])
    q, k, v = tensors
    launch = aiter_binaries.v4_launch(recipe, q, k, v, descales, problem.arch, poison_outputs=False)
    (len_q, len_k), (width, heads, batch) = problem.longest, launch.grid
    count, blocks = width * heads, -(-len_k // tile(problem).keys)
    order = list(range(count))
    if count % _XCDS == 0 and heads <= _MOST_REMAPPED_HEADS:  # as its first instructions do
        order = [n % _XCDS * (count // _XCDS) + n // _XCDS for n in order]
    jobs = [
        Job(WHOLE, min(_QUERIES, len_q - n % width * _QUERIES), blocks, (sequence, n // width))
        for sequence in range(batch)
        for n in order
    ]
    shared = launch.kernel, launch.arguments, launch.grid, launch.block, launch.buffers
    return [Step(*shared, launch, jobs, launch.buffers[1:3])]
