"""Quantizes K and V into the one buffer that the Hopper kernel reads.

The buffer begins with that kernel's scratch, which saves an allocation. For each block and head in
turn it then has K as [key, channel] and V as [channel, key], V's keys in `operand_order`. Values
that no query sees are zeros. Last come the fp32 descales, as [head, block, 2].

Programs are persistent, and take all of V before K, so that `smoothing` runs meanwhile.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from wavepair.core.call import Call, Operands
from wavepair.paths.triton import arguments, smoothing
from wavepair.paths.triton.arguments import Problem, Rows, Table, rows
from wavepair.paths.triton.formats import int8_scales, magnitude_bits, scales_for, to_int8
from wavepair.paths.triton.hopper import layouts, ptx
from wavepair.paths.triton.hopper.layouts import DIM, KEYS, in_runs, operand_order, place_in_runs
from wavepair.paths.triton.hopper.shared import cp_async, hadamard, swizzled, sync_warps
from wavepair.paths.triton.launch import SCRATCH_BYTES, Constants, Kernel
from wavepair.paths.triton.sequences import clamp, head_of, is_seen, span_of
from wavepair.paths.triton.smoothing import K_FACTORS, MEAN, Smoother, row_of
from wavepair.paths.triton.sparse import Selected
from wavepair.paths.triton.sparse.tokens import k_start

_JOB_BYTES = 2 * (KEYS.value * DIM.value + 4)  # a block of K and one of V, with their descales
_SCRATCH_BYTES = tl.constexpr(SCRATCH_BYTES)
_WARPS = gl.constexpr(8)


@dataclass(frozen=True)
class _Variant(Constants):
    signature: str  # the type, and which optional tensors are given
    int8: bool  # K
    rotate: bool
    smooths: bool


class _Order(NamedTuple):
    tokens: Any  # `Lists.order`
    keys: Any  # of the caller's; the problem's length counts the means too


class _Source(NamedTuple):
    k: Any
    v: Any
    key_mask: Any
    order: Any  # this and the rest are a sparse call's
    k_means: Any
    v_means: Any


class Quantizer:
    def __init__(self, call: Call, mean_keys: int = 0) -> None:
        self._heads, self._units = call.kv_heads, call.chip.compute_units
        blocks = call.batch * ((mean_keys + call.seqlen_k) // KEYS.value + 2) * call.kv_heads
        self.most_bytes = SCRATCH_BYTES + blocks * _JOB_BYTES + smoothing.most_bytes(call)
        smooths, precision = smoothing.is_wanted(call), call.precision
        self._smooth = Smoother(call, overlaps=True) if smooths else None
        signature = f"{call.dtype} {arguments.locators(call)} {call.sparse}"
        self._kernel = _kernel(
            _Variant(signature, precision.qk == "int8", precision.rotate, smooths)
        )

    def __call__(
        self, problem: Problem, operands: Operands, key_mask: Table | None, sparse: Selected | None
    ) -> tuple[Tensor, Tensor | None]:
        """The buffer, and the result of `smoothing`. A sparse call's means come before its keys."""
        table = self._smooth(problem, operands, key_mask) if self._smooth else None
        k, v, order, k_means, v_means = operands.k, operands.v, None, None, None
        if sparse:
            order = _Order(sparse.lists.order, problem.seqlen_k)
            k_means, v_means = rows(sparse.k), rows(sparse.v)
            problem = sparse.with_means(problem)
        if problem.cu_seqlens_k is None:  # as in `first_block_of`
            jobs = self._heads * problem.batch * -(-problem.seqlen_k // KEYS.value)
        else:
            jobs = self._heads * (problem.seqlen_k // KEYS.value + problem.batch)
        size = SCRATCH_BYTES + jobs * _JOB_BYTES
        buffer = torch.empty(size, dtype=torch.float8_e4m3fn, device=k.device)
        self._kernel.launch(
            k.device, 2 * min(jobs, self._units), problem, rows(k), rows(v), key_mask, order,
            k_means, v_means, table, buffer,
        )  # fmt: skip
        return buffer, table


@cache
def _kernel(variant: _Variant) -> Kernel:
    # The cap on registers fits two programs on a multiprocessor.
    options = {"num_warps": _WARPS.value, "maxnreg": 128, "launch_pdl": bool(variant.smooths)}
    return Kernel(_quantize_blocks, variant, **options)


@triton.jit
def first_block_of(problem: Problem, sequence: tl.tensor, start_k: tl.tensor) -> tl.tensor:
    """In the buffer. With a spare block each, varlen needs no prefix sum."""
    if problem.cu_seqlens_k is None:
        block = sequence * tl.cdiv(problem.seqlen_k, KEYS)
    else:
        block = start_k // KEYS + sequence
    return block


@triton.jit
def unpack_blocks(buffer: tl.tensor, problem: Problem, int8: tl.constexpr) -> tl.tuple:
    """K and V in the buffer, as pages of one block, and their descales."""
    size: tl.constexpr = KEYS * DIM
    blocks = first_block_of(problem, problem.batch, problem.seqlen_k)
    token, head = tl.cast(KEYS, tl.int64), tl.cast(2 * size, tl.int64)
    page, keys = head * (problem.heads // problem.group), buffer + _SCRATCH_BYTES
    descales = (keys + page * blocks).to(tl.pointer_type(tl.float32))
    return (
        Rows(keys.to(tl.pointer_type(tl.int8)) if int8 else keys, page, token, head),
        Rows(keys + size, page, token, head),
        Table(descales, 0, 2 * blocks, 2),
        Table(descales + 1, 0, 2 * blocks, 2),
    )


@gluon.jit
def _quantize_blocks(
    problem: Problem, k: Rows, v: Rows, key_mask: Table, order: _Order, k_means: Rows,
    v_means: Rows, table: gl.tensor, buffer: gl.tensor, variant: gl.constexpr,
) -> None:  # fmt: skip
    ptx.let_next_kernel_start()
    k8, v8, k_descales, v_descales = unpack_blocks(buffer, problem, variant.int8)
    dtype: gl.constexpr = k.base.dtype.element_ty
    ring = gl.allocate_shared_memory(dtype, [2, KEYS, DIM], swizzled(dtype, 2))
    source = _Source(k, v, key_mask, order, k_means, v_means)
    _prefetch(problem, source, ring, 0)
    if variant.rotate:
        matrix = hadamard(True)
        fence_async_shared()

    nth = 0
    while _job(nth) < _jobs(problem):
        _, block, head, _, _ = _locate(problem, _job(nth))
        values = _next_block(problem, source, ring, nth).permute((1, 0))
        values = in_runs(values.load(layouts.accumulator(KEYS, 16, _WARPS)))
        _write(values.to(gl.float32), True, v8, v_descales, block, head)
        nth += 1

    ptx.wait_for_previous_kernel()
    layout: gl.constexpr = layouts.operand(DIM, 16, _WARPS)
    while _job(nth) < 2 * _jobs(problem):
        sequence, block, head, span, first = _locate(problem, _job(nth) - _jobs(problem))
        if variant.smooths:
            channel = gl.arange(0, DIM, gl.SliceLayout(0, layout))
            mean = gl.load(row_of(table, problem, sequence, head, MEAN, DIM) + channel)
            factors = gl.load(row_of(table, problem, sequence, head, K_FACTORS, DIM) + channel)
        x = _next_block(problem, source, ring, nth).load(layout)
        if variant.smooths:
            x = (x if dtype == gl.bfloat16 else x.to(gl.float32)) - mean[None, :]
        if variant.rotate:
            blank = gl.zeros([KEYS, DIM], gl.float32, layouts.accumulator(DIM, 16, _WARPS))
            x = x.to(gl.bfloat16) * factors[None, :]
            keys = in_runs(warpgroup_mma(x, matrix, blank, use_acc=False))
        else:
            keys = gl.convert_layout(x, gl.BlockedLayout([1, 16], [4, 8], [_WARPS, 1], [1, 0]))
        key = first + gl.arange(0, KEYS, gl.SliceLayout(1, keys.type.layout))
        seen = is_seen(problem, span, key_mask, sequence, key)
        _write(keys.to(gl.float32), seen, k8, k_descales, block, head)
        nth += 1


@gluon.jit
def _job(nth: gl.tensor) -> gl.tensor:
    return gl.program_id(0) + nth * gl.num_programs(0)


@gluon.jit
def _jobs(problem: Problem) -> gl.tensor:
    """Of V. K's follow."""
    blocks = first_block_of(problem, problem.batch, problem.seqlen_k)
    return blocks * (problem.heads // problem.group)


@gluon.jit
def _locate(problem: Problem, job: gl.tensor) -> gl.tuple:
    """A job's sequence, its block in the buffer, its head, its `Span` and its first key."""
    heads = problem.heads // problem.group
    block = job // heads
    sequence = _sequence_of(problem, block)
    span = span_of(problem, sequence, False)
    first = (block - first_block_of(problem, sequence, span.start_k)) * KEYS
    return sequence, block, job % heads, span, first


@triton.jit
def _sequence_of(problem: Problem, block: tl.tensor) -> tl.tensor:
    """The last whose first block is not after this one."""
    if problem.cu_seqlens_k is None:
        low = block // tl.cdiv(problem.seqlen_k, KEYS)
    else:
        low, high = 0, problem.batch + 0 * block
        while high - low > 1:
            middle = (low + high) // 2
            start = clamp(tl.load(problem.cu_seqlens_k + middle), 0, problem.seqlen_k)
            later = first_block_of(problem, middle, start) > block
            low, high = tl.where(later, low, middle), tl.where(later, middle, high)
    return low


@gluon.jit
def _next_block(
    problem: Problem, source: _Source, ring: gl.shared_memory_descriptor, nth: gl.tensor
) -> gl.shared_memory_descriptor:
    """Waits for the nth, and starts to load the next."""
    async_copy.wait_group(0)
    sync_warps()
    _prefetch(problem, source, ring, nth + 1)
    return ring.index(nth & 1)


@gluon.jit
def _prefetch(
    problem: Problem, source: _Source, ring: gl.shared_memory_descriptor, nth: gl.tensor
) -> None:
    k, v, job, jobs = source.k, source.v, _job(nth), _jobs(problem)
    if job < 2 * jobs:
        is_v = job < jobs
        sequence, _, head, span, first = _locate(problem, gl.where(is_v, job, job - jobs))
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [_WARPS, 1], [1, 0])
        row = gl.arange(0, KEYS, gl.SliceLayout(1, layout))
        key = first + gl.where(is_v, operand_order(place_in_runs(row)), row)
        start = gl.where(is_v, head_of(v, sequence, head), head_of(k, sequence, head))
        stride, token = gl.where(is_v, v.token, k.token), span.start_k + key
        if source.order is not None:
            order, means = source.order, problem.seqlen_k - source.order.keys
            if first < means:  # the last whole block's mean fills the rest, and so moves no descale
                k_means = head_of(source.k_means, sequence, head)
                start = gl.where(is_v, head_of(source.v_means, sequence, head), k_means)
                stride = source.k_means.token
                token = gl.minimum(key, gl.maximum(order.keys // KEYS - 1, 0))
            else:
                tokens = order.tokens + k_start(problem, order.keys, sequence, head) - means
                token = gl.load(tokens + key, key < problem.seqlen_k, 0)
        starts = start + token.to(gl.int64) * stride
        pointers = starts[:, None] + gl.arange(0, DIM, gl.SliceLayout(0, layout))[None, :]
        seen = is_seen(problem, span, source.key_mask, sequence, key)[:, None]
        cp_async(ring.index(nth & 1), gl.multiple_of(pointers, [16, 16]), seen, ".cg")
    async_copy.commit_group()


@gluon.jit
def _write(
    x: gl.tensor, seen: gl.tensor, target: Rows, descales: Table, block: gl.tensor, head: gl.tensor
) -> None:
    """Only the rows that are `seen` count towards the descale."""
    if target.base.dtype.element_ty == gl.int8:
        scale, descale = int8_scales(gl.max(gl.where(seen, gl.max(magnitude_bits(x), 1), 0), 0))
        codes = to_int8(x, scale)
    else:
        x = gl.fma(x, 0.0, x)  # Inf would saturate; NaN survives, and moves no descale
        scale, descale = scales_for(gl.max(gl.where(seen, gl.max(gl.abs(x), 1), 0.0), 0), 8)
        codes = (x * scale).to(gl.float8e4nv)
    row = gl.arange(0, KEYS, gl.SliceLayout(1, x.type.layout))[:, None]
    column = gl.arange(0, DIM, gl.SliceLayout(0, x.type.layout))[None, :]
    gl.store(head_of(target, block, head) + (row * DIM + column), codes)
    gl.store(descales.base + head * descales.head + block * descales.entry, descale)
