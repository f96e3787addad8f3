"""Finds each head's basis, and gives each token its features in that basis."""

import triton
import triton.language as tl

from wavepair.core import sparse_method
from wavepair.paths.triton.arguments import Problem, Rows
from wavepair.paths.triton.numerics import convert, dot, steps
from wavepair.paths.triton.sequences import head_of, load_rows
from wavepair.paths.triton.sparse.tokens import (
    DIM,
    FEATURES,
    GOLDEN,
    PART,
    Head,
    follow,
    nth_head,
    sample,
)

_COLUMNS = tl.constexpr(sparse_method.FEATURES)  # all of which count towards being an outlier
BASIS = tl.constexpr((_COLUMNS + 1) * DIM)  # a head's columns, and then its mean token

_SAMPLES = tl.constexpr(sparse_method.MOMENT_SAMPLES)
_RIDGE = tl.constexpr(sparse_method.RIDGE)
_ROWS, _RUN = tl.constexpr(64), tl.constexpr(256)  # in one step of `project`, and of `_moments`


@triton.jit
def find_basis(bases: tl.tensor, problem: Problem, q: Rows, k: Rows, variant: tl.constexpr) -> None:
    follow()
    head, channel = nth_head(problem, tl.program_id(0)), tl.arange(0, DIM)
    basis = bases + tl.program_id(0).to(tl.int64) * BASIS + channel
    # A KV head is measured by all of its query heads, and a query head by its KV head.
    first = tl.where(head.is_k, head.index * problem.group, head.index // problem.group)
    count = tl.where(head.is_k, problem.group, 1)
    mean, metric = _moments(problem, q, k, ~head.is_k, head.sequence, first, count)
    mean = tl.where(head.is_k, 0.0, mean)
    metric = _with_unit_trace(metric - mean[:, None] * mean[None, :])
    mean, covariance = _moments(problem, q, k, head.is_k, head.sequence, head.index, 1)
    covariance = _with_unit_trace(covariance - mean[:, None] * mean[None, :])
    tl.store(basis + _COLUMNS * DIM, mean)

    for column in range(_COLUMNS):
        bits = (column + 1) * (channel + 1) * (channel + 1) * GOLDEN
        z = _times(covariance, _times(metric, tl.where(bits & 0x8000 == 0, 1.0, -1.0)))
        w = _times(metric, z)
        weight, length = tl.split(tl.sum(tl.join(z * w, z * z), 0))
        w *= tl.rsqrt(tl.maximum(weight, 0.0) + _RIDGE * length + 1e-30)
        metric -= w[:, None] * w[None, :]
        tl.store(basis + column * DIM, w)


@triton.jit
def project(
    points: tl.tensor, norms: tl.tensor, bases: tl.tensor, problem: Problem, q: Rows, k: Rows,
    parts: int, variant: tl.constexpr,
) -> None:  # fmt: skip
    """`norms` gets log2 of each token's squared distance from the mean."""
    follow()
    nth, first = tl.program_id(0) // parts, tl.program_id(0) % parts * PART
    head, feature = nth_head(problem, nth), tl.arange(0, _COLUMNS)
    basis = bases + nth.to(tl.int64) * BASIS + tl.arange(0, DIM)
    columns = convert(tl.load(basis[:, None] + feature[None, :] * DIM), tl.bfloat16)
    mean = tl.load(basis + _COLUMNS * DIM)
    offset = tl.sum(mean[:, None] * convert(columns, tl.float32), 0)
    source, stride = _rows_of(q, k, head.is_k, head.sequence, head.index)
    for start in steps(first, tl.minimum(first + PART, head.tokens), _ROWS):
        token = start + tl.arange(0, _ROWS)
        x = load_rows(source + token * stride, token < head.tokens, 0, DIM, DIM)
        point = dot(convert(x, tl.bfloat16), columns) - offset[None, :]
        norm = tl.log2(tl.sum(point * point, 1) + 1e-30)
        tl.store(norms + head.start + token, norm, token < head.tokens)
        halves = point.reshape([_ROWS, 2, FEATURES]).permute((0, 2, 1))
        point = convert(tl.split(halves)[0], tl.bfloat16)
        tl.store(rows_at(points, head, token), point, (token < head.tokens)[:, None])


@triton.jit
def rows_at(points: tl.tensor, head: Head, token: tl.tensor) -> tl.tensor:
    return points + head.start * FEATURES + (token[:, None] * FEATURES + tl.arange(0, FEATURES))


@triton.jit
def _rows_of(q: Rows, k: Rows, is_k: tl.tensor, sequence: tl.tensor, head: tl.tensor) -> tl.tuple:
    """A head's first row, and the stride to the next."""
    start = tl.where(is_k, head_of(k, sequence, head), head_of(q, sequence, head))
    return start, tl.where(is_k, k.token, q.token)


@triton.jit
def _moments(
    problem: Problem, q: Rows, k: Rows, is_k: tl.tensor, sequence: tl.tensor, first: tl.tensor,
    heads: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The mean of x and of x^T x, each summed over those heads."""
    tokens = tl.where(is_k, problem.seqlen_k, problem.seqlen_q)
    sums, products = tl.zeros([DIM, 16], tl.float32), tl.zeros([DIM, DIM], tl.float32)
    for start in steps(0, heads * _SAMPLES, _RUN):
        source, stride = _rows_of(q, k, is_k, sequence, first + start // _SAMPLES)
        token = sample((start + tl.arange(0, _RUN)) % _SAMPLES, _SAMPLES, tokens)
        x = load_rows(source + token * stride, None, 0, DIM, DIM)
        sums = dot(tl.trans(x), convert(tl.full([_RUN, 16], 1, tl.float32), x.dtype), sums)
        products = dot(tl.trans(x), x, products)
    return tl.max(sums, 1) / _SAMPLES, products / _SAMPLES


@triton.jit
def _with_unit_trace(x: tl.tensor) -> tl.tensor:
    on_diagonal = tl.arange(0, DIM)[:, None] == tl.arange(0, DIM)[None, :]
    return x * (1 / tl.maximum(tl.sum(tl.sum(tl.where(on_diagonal, x, 0.0), 1)), 1e-30))


@triton.jit
def _times(matrix: tl.tensor, vector: tl.tensor) -> tl.tensor:
    return tl.sum(matrix * vector[None, :], 1)
