"""An attention problem, and what a contender must say about its way of solving one."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

import aiter_operands
import cdnasim
import real_inputs
from cdnasim import timing

_FLOPS_PER_CU_CYCLE = {"gfx942": 2048, "gfx950": 4096}  # in 16 bits; 8 bits double them
_REAL_LAYER = 12


@dataclass(frozen=True)
class Problem:
    arch: str
    lengths: tuple[tuple[int, int], ...]  # queries and keys of each sequence
    heads: int
    kv_heads: int
    causal: bool = False
    rounding: str = "rtne"
    varlen: bool = False
    page_size: int = 0
    dtype: torch.dtype = torch.bfloat16  # of the inputs
    fp8_cache: bool = False  # K and V have 8 bits, though Q has 16
    precision: str = "native"
    head_dims: tuple[int, int] = (128, 128)
    real_inputs: bool = False  # a language model's activations; otherwise normal random numbers
    window: int = 0  # of a causal call: the keys that a query sees, its own included; 0 is all
    density: float = 1
    all_means: bool = False  # a sparse probe takes all but its last block for blocks of means
    compute_units: int = 0  # 0 is the whole chip

    @property
    def units(self) -> int:
        return self.compute_units or int(timing.parameters(self.arch).compute_units)

    @property
    def fp8(self) -> bool:
        """Whether P and V are in FP8, as in every reduced precision."""
        return self.precision != "native" or self.dtype.itemsize == 1

    @property
    def longest(self) -> tuple[int, int]:
        return max(q for q, _ in self.lengths), max(k for _, k in self.lengths)

    @property
    def scores(self) -> float:
        """Those that the mask keeps, or that are exact."""
        if self.window:
            seen = (np.arange(k - q, k).clip(-1, self.window - 1) + 1 for q, k in self.lengths)
            return self.heads * float(sum(map(np.sum, seen)))
        kept = sum(q * k - self.causal * q * (q - 1) / 2 for q, k in self.lengths)
        return self.density * self.heads * kept

    def matrix_cycles(self, queries: int, keys: int) -> float:
        """What the QK and PV products alone take on one CU."""
        dim, dim_v = self.head_dims
        channels = dim / (2 if self.precision in ("mxfp6", "mxfp4") else 1) + dim_v
        return 2 * queries * keys * channels / (_FLOPS_PER_CU_CYCLE[self.arch] * (1 + self.fp8))


class Inputs(NamedTuple):
    """q, k and v are [B, S, H, D], with B = 1 and the sequences end to end if they are packed."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens: tuple[Tensor, ...]
    descales: tuple[Tensor, ...]


def inputs(problem: Problem, filled: bool) -> Inputs:
    """Unless `filled`, they are zeros that take no memory until they are read."""
    random = torch.Generator().manual_seed(0)
    starts = [[0, *accumulate(each)] for each in zip(*problem.lengths, strict=True)]
    batch = 1 if problem.varlen else len(problem.lengths)
    len_q, len_k = (each[-1] // batch for each in starts)
    dim, dim_v = problem.head_dims
    shapes = [
        (batch, len_q, problem.heads, dim),
        (batch, len_k, problem.kv_heads, dim),
        (batch, len_k, problem.kv_heads, dim_v),
    ]
    kv_dtype = aiter_operands.fp8_type(problem.arch) if problem.fp8_cache else problem.dtype
    dtypes = problem.dtype, kv_dtype, kv_dtype
    if not filled:
        q, k, v = map(_untouched, shapes, dtypes)
    elif problem.real_inputs:
        real_q, real_k, real_v = (x[:, :len_k] for x in _real_heads())
        heads = torch.arange(problem.heads) % real_q.shape[2]
        q, k, v = real_q[:, -len_q:, heads].contiguous(), real_k, real_v
    else:
        q, k, v = (torch.randn(shape, generator=random) for shape in shapes)
    q, k, v = map(Tensor.to, (q, k, v), dtypes)
    cu_seqlens = tuple(torch.tensor(each, dtype=torch.int32) for each in starts)
    descales = tuple(torch.ones(1) for _ in shapes if problem.dtype.itemsize == 1)
    return Inputs(q, k, v, cu_seqlens if problem.varlen else (), descales)


def _untouched(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    memory = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)


@cache
def _real_heads() -> tuple[Tensor, Tensor, Tensor]:
    """The heads of one KV head, with the model's softmax scale folded into q."""
    q, k, v, scale = real_inputs.text()[_REAL_LAYER].padded()
    q = q * (scale * math.sqrt(q.shape[-1]))
    return q[:, :, : q.shape[2] // k.shape[2]], k[:, :, :1].contiguous(), v[:, :, :1].contiguous()


class Job(NamedTuple):
    """A workgroup's work, or one turn of it. Jobs of one kind have the same fixed cost."""

    kind: str  # WHOLE, EMPTY, or another name for jobs with another fixed cost
    queries: int  # in its tile
    blocks: int  # iterations of the loop over keys
    stream: Hashable  # equal for jobs that read the same keys
    padding: int = 0  # further rows that it multiplies, in the middle of its tile
    mean_blocks: int = 0  # among `blocks`, in a sparse call


WHOLE, EMPTY = "whole", "empty"


@dataclass(frozen=True, eq=False)
class Step:
    """A launch. Only the attention kernel has `jobs`; the workgroups of any other are alike."""

    kernel: cdnasim.Kernel
    arguments: bytes
    grid: Sequence[int]
    block: Sequence[int]
    buffers: Sequence[cdnasim.Buffer]
    owner: Any  # keeps the buffers alive
    jobs: Sequence[Job] = ()
    streamed: Sequence[cdnasim.Buffer] = ()  # K and V
    queues: Sequence[Sequence[int]] = ()  # of a persistent kernel: each workgroup's jobs, by place
    sampled: Sequence[int] = ()  # workgroups that stand for one CU's, if they are not all alike
    prepare: Callable[[], None] = lambda: None  # writes what the launch reads

    @property
    def workgroups(self) -> int:
        return math.prod(self.grid)

    def record(self, workgroups: Sequence[int] | None = None) -> timing.Trace:
        self.prepare()
        launch = self.kernel, self.arguments, self.grid, self.block, self.buffers
        return timing.record(*launch, workgroups=workgroups)


class Tile(NamedTuple):
    queries: int  # at most, over all its heads
    keys: int  # of an iteration
    step: int = 64  # a partly filled tile is priced as a multiple of so many queries
    heads: int = 1


class Contender(Protocol):
    @property
    def name(self) -> str: ...

    def __hash__(self) -> int: ...

    def why_not(self, problem: Problem) -> str | None: ...

    def tile(self, problem: Problem) -> Tile: ...

    def steps(self, problem: Problem, inputs: Inputs) -> list[Step]: ...
