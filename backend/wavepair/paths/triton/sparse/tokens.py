"""Where the passes keep what they know of each token: head after head, all of Q's and then K's."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from wavepair.core import sparse_method
from wavepair.paths.triton.arguments import Problem
from wavepair.paths.triton.numerics import INTERPRETED

DIM = tl.constexpr(128)
UNIT = tl.constexpr(128)  # the queries of a tile, and the keys of a block
FEATURES = tl.constexpr(sparse_method.FEATURES // 2)  # that the tree goes by, to read fewer bytes
PART = tl.constexpr(1024)  # the most tokens that one program takes
GOLDEN = tl.constexpr(sparse_method.GOLDEN)

_COMPILED = tl.constexpr(not INTERPRETED)


class Head(NamedTuple):
    is_k: Any
    sequence: Any
    index: Any  # among its sequence's heads of Q, or of K
    tokens: Any
    start: Any  # its first token's place


@triton.jit
def follow() -> None:
    """Each pass starts early, to hide its launch. This waits until the one before has ended."""
    if _COMPILED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def nth_head(problem: Problem, nth: tl.tensor) -> Head:
    is_k = nth >= problem.batch * problem.heads
    heads = tl.where(is_k, problem.heads // problem.group, problem.heads)
    nth -= tl.where(is_k, problem.batch * problem.heads, 0)
    sequence, index = nth // heads, nth % heads
    start = k_start(problem, problem.seqlen_k, sequence, index)
    start = tl.where(is_k, start, q_start(problem, sequence, index))
    return Head(is_k, sequence, index, tl.where(is_k, problem.seqlen_k, problem.seqlen_q), start)


@triton.jit
def q_start(problem: Problem, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.cast(sequence * problem.heads + head, tl.int64) * problem.seqlen_q


@triton.jit
def k_start(
    problem: Problem, keys: tl.tensor, sequence: tl.tensor, kv_head: tl.tensor
) -> tl.tensor:
    head = tl.cast(sequence * (problem.heads // problem.group) + kv_head, tl.int64)
    return q_start(problem, problem.batch, 0) + head * keys


@triton.jit
def sample(run: tl.tensor, count: tl.constexpr, tokens: tl.tensor) -> tl.tensor:
    """The token that stands for each run, of `count` equal ones."""
    return ((run << 16 | run * GOLDEN & 0xFFFF).to(tl.int64) * tokens // (count << 16)).to(tl.int32)
