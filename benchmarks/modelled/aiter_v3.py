"""AITER's v3 binaries as a contender."""

import itertools

import aiter_binaries
from modelled.problem import EMPTY, WHOLE, Inputs, Job, Problem, Step, Tile

name = "AITER v3"

_QUERIES = aiter_binaries.QUERIES_PER_WORKGROUP
_HEADS_PER_ROUND = 8  # one for each XCD


def why_not(problem: Problem) -> str | None:
    if problem.page_size or problem.window or problem.precision != "native":
        return "AITER v3 has no binary for it"
    if problem.head_dims != (128, 128) and not _is_latent(problem):
        return "AITER v3 has no binary for these head dims, or its jobs are not listed here"
    path = aiter_binaries.v3_path(
        problem.arch, "fp8" if problem.fp8 else "bf16", latent=_is_latent(problem)
    )
    return None if aiter_binaries.find(path) else f"{path} needs AITER_DIR"


def tile(problem: Problem) -> Tile:
    if _is_latent(problem):
        return Tile(_QUERIES // 2, 32 if problem.arch == "gfx942" else 128)
    return Tile(_QUERIES, (32 if problem.arch == "gfx942" else 64) * (1 + problem.fp8))


def steps(problem: Problem, inputs: Inputs) -> list[Step]:
    launch = aiter_binaries.v3_launch(
        problem.arch,
        *inputs[:3],
        rounding=problem.rounding,
        causal=problem.causal,
        descales=inputs.descales,
        cu_seqlens=inputs.cu_seqlens,
        write_lse=False,
        poison_outputs=False,
    )
    ids = itertools.product(*map(range, reversed(launch.grid)))
    jobs = [_job(problem, *_place(problem, launch.grid[0], x, y, z)) for z, y, x in ids]
    shared = launch.kernel, launch.arguments, launch.grid, launch.block, launch.buffers
    return [Step(*shared, launch, jobs, launch.buffers[1:3])]


def _is_latent(problem: Problem) -> bool:
    plain = not (problem.causal or problem.varlen or problem.fp8)
    return plain and problem.head_dims == (aiter_binaries.LATENT_DIM, 128)


def _place(problem: Problem, width: int, x: int, y: int, z: int) -> tuple[int, int, int]:
    """A workgroup's sequence, head and tile, as the binaries' first instructions work them out."""
    if problem.varlen:
        return y, x, z
    if _is_latent(problem) and problem.arch == "gfx942":
        return z, x, y
    if not problem.causal:
        return z, y, x
    if aiter_binaries.keeps_heads_apart(problem.heads, problem.longest[0]):
        index, head = divmod(x + width * (y % _HEADS_PER_ROUND), _HEADS_PER_ROUND)
        return z, y - y % _HEADS_PER_ROUND + head, index
    run, (turn, xcd) = width // _HEADS_PER_ROUND, divmod(x, _HEADS_PER_ROUND)
    return z, y, xcd * run + turn if turn < run else x


def _job(problem: Problem, sequence: int, head: int, index: int) -> Job:
    (len_q, len_k), rows = problem.lengths[sequence], tile(problem).queries
    last, stream = (len_q - 1) // rows, (sequence, head * problem.kv_heads // problem.heads)
    if index > (last // 2 if problem.causal else last):
        return Job(EMPTY, 0, 0, stream)
    queries, keys = min(rows, len_q - index * rows), [len_k]
    if problem.causal and last:  # a tile and its mirror, even if that is the same tile
        keys = [min(len_k, (n + 1) * rows + len_k - len_q) for n in (index, last - index)]
    blocks = sum(-(-n // tile(problem).keys) for n in keys)
    return Job(WHOLE if len(keys) == 1 else "pair", queries, blocks, stream)
