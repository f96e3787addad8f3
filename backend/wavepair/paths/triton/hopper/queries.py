"""A consumer quantizes its own rows of Q, with a scale for each, as it begins a tile."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from wavepair.paths.triton.formats import int8_scales, magnitude_bits, scales_for, to_int8
from wavepair.paths.triton.hopper import layouts
from wavepair.paths.triton.hopper.consumer import Consumer, wait_for_q
from wavepair.paths.triton.hopper.layouts import DIM, KEYS, ROWS, relabel
from wavepair.paths.triton.hopper.scheduler import Tile
from wavepair.paths.triton.hopper.shared import sync_warps
from wavepair.paths.triton.sequences import head_of
from wavepair.paths.triton.smoothing import MEAN, row_of


class Scales(NamedTuple):
    k_descale: Any
    v_descale: Any
    smoothing: Any


class Queries(NamedTuple):
    tile: Any
    q: Any  # FP8 in registers, or INT8 in shared memory
    descale: Any  # of each row, times the softmax scale
    # A cache's one descale of V, or a pointer to the descales of K and V in the tile's block 0.
    kv_descales: Any
    bias: Any  # what each row's logits lack: q . mean(K), times the softmax scale


@gluon.jit
def take_queries(consumer: Consumer, nth: gl.tensor, tile: Tile, scales: Scales) -> Queries:
    variant: gl.constexpr = consumer.variant
    layout: gl.constexpr = layouts.accumulator(DIM, 8)
    kv_descales = head_of(scales.k_descale, tile.sequence, tile.kv_head)
    if variant.quantized:
        kv_descales += 2 * (tile.k_start + tile.first_key // KEYS)
        gain, sign = 1 / DIM if variant.rotate else 1.0, 1.0
    else:  # a row's largest score must be its largest logit, so Q takes the descale's sign
        gain = gl.load(kv_descales)
        sign = gl.fma(gain, 0.0, (gain > 0).to(gl.float32) - (gain < 0).to(gl.float32))
        kv_descales = gl.load(head_of(scales.v_descale, tile.sequence, tile.kv_head))
    rows = wait_for_q(consumer, nth)

    bias = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, layout))
    if variant.restores_mean:
        mean = row_of(scales.smoothing, consumer.problem, tile.sequence, tile.kv_head, MEAN, DIM)
        mean = gl.load(mean + gl.arange(0, DIM, gl.SliceLayout(0, layout)))
        bias = gl.sum(rows.load(layout).to(gl.float32) * mean[None, :], 1) * consumer.problem.scale
    x = _rotated(consumer, rows) if variant.rotate else rows.load(layout).to(gl.float32) * sign
    if variant.int8:
        scale, descale = int8_scales(gl.max(magnitude_bits(x), 1))
        q = consumer.shared.q_int8.index(consumer.half)
        codes = to_int8(x, scale[:, None])
        q.store(layouts.in_runs(codes) if variant.rotate else codes)
        fence_async_shared()
        sync_warps()
    else:  # the scale keeps every score within fp16
        x = gl.fma(x, 0.0, x)  # Inf would saturate, not NaN
        if variant.rotate:
            scale, descale = scales_for(gl.max(gl.abs(x), 1), 0)  # |q| <= 1 and |k| <= 256
        else:  # |k| <= 448, and |q| sums to 128 at most: more range below an outlier channel
            scale, descale = scales_for(gl.sum(gl.abs(x), 1), 7)
        codes = (x * scale[:, None]).to(gl.float8e4nv)
        if variant.rotate:
            q = layouts.as_operand(codes)
        else:
            q = gl.convert_layout(codes, layouts.operand(KEYS, 8))
    return Queries(tile, q, descale * gl.abs(gain) * consumer.problem.scale, kv_descales, bias)


@gluon.jit
def _rotated(consumer: Consumer, rows: gl.shared_memory_descriptor) -> gl.tensor:
    """Balanced first, as K was."""
    layout: gl.constexpr = layouts.operand(DIM, 16)
    factors = consumer.shared.q_factors.index(consumer.half).load(gl.SliceLayout(0, layout))
    x = rows.load(layout).to(gl.bfloat16) * factors[None, :]
    blank = gl.zeros([ROWS, DIM], gl.float32, layouts.accumulator(DIM, 16))
    x = warpgroup_mma(x, consumer.shared.rotation, blank, use_acc=False)
    return relabel(x, layouts.accumulator(DIM, 8))
