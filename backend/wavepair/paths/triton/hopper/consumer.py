"""What a consumer warp group does in either precision: take Q, and run the epilogue."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from wavepair.paths.triton.hopper import ptx
from wavepair.paths.triton.hopper.combine import PARTIAL_ROW
from wavepair.paths.triton.hopper.layouts import DIM, ROWS, relabel_as, token_and_head
from wavepair.paths.triton.hopper.listed import callers_rows
from wavepair.paths.triton.hopper.scheduler import read_tile
from wavepair.paths.triton.hopper.shared import arrive_together
from wavepair.paths.triton.numerics import LN_2, add_sink
from wavepair.paths.triton.sequences import head_of


class Consumer(NamedTuple):
    problem: Any
    shared: Any
    lse: Any
    sinks: Any
    mask_bits: Any
    partials: Any
    lists: Any
    half: Any  # of each tile's rows
    variant: Any


@gluon.jit
def wait_for_q(consumer: Consumer, nth: gl.tensor) -> gl.shared_memory_descriptor:
    mbarrier.wait(consumer.shared.q_full.index(consumer.half), nth & 1)
    return consumer.shared.q.index(consumer.half)


@gluon.jit
def epilogue(
    consumer: Consumer, nth: gl.tensor, acc: gl.tensor, row_sum: gl.tensor, row_max: gl.tensor
) -> None:
    """Of the tile before the nth. In its sums, a key whose logit is `row_max` weighs 2^lift."""
    variant: gl.constexpr = consumer.variant
    tile = read_tile(consumer.shared, gl.maximum(nth - 1, 0))
    row = gl.arange(0, ROWS, gl.SliceLayout(1, acc.type.layout))
    token, head = token_and_head(row, consumer.half, variant.tiling.pack)
    present = (token < tile.tokens) & (nth > 0)

    row_sum = relabel_as(gl.sum(row_sum, 1), row_max)
    factor = ptx.reciprocal(gl.where(row_sum == 0, 1.0, row_sum))
    lse = row_max + (gl.log2(row_sum) - variant.lift) * LN_2
    if consumer.sinks is not None:
        sink = gl.load(consumer.sinks.base + (tile.head + head) * consumer.sinks.head)
        share, with_sink = add_sink(lse, sink)
        if tile.partial < 0:  # or else `combine` adds it
            factor, lse = factor * share, with_sink
    acc *= factor[:, None]
    if variant.fp8_cache:  # see `producer._transpose`
        acc = acc.reshape([ROWS, DIM // 16, 2, 8]).permute((0, 1, 3, 2)).reshape([ROWS, DIM])
    consumer.shared.q.index(consumer.half).store(acc.to(variant.dtype))
    fence_async_shared()
    arrive_together(consumer.shared.out_full.index(consumer.half))

    if consumer.lse is not None:
        if consumer.lists is None:
            q_row = tile.q_row + token
        else:
            q_row = callers_rows(consumer.problem, consumer.lists, tile, token)
        target = head_of(consumer.lse, tile.sequence, tile.head + head) + q_row
        gl.store(target, lse, present & (tile.partial < 0))
    if consumer.partials is not None:  # noqa: SIM102 (the first is decided at compile time)
        if tile.partial >= 0:
            rows = (
                consumer.partials + ((2 * tile.partial + consumer.half) * ROWS + row) * PARTIAL_ROW
            )
            gl.store(rows + DIM, lse, present)
            by_row: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
            rows = gl.convert_layout(rows, by_row, assert_trivial=True)
            channel = gl.arange(0, DIM, gl.SliceLayout(0, acc.type.layout))
            present_rows = gl.convert_layout(present, by_row, assert_trivial=True)
            pointers = rows[:, None] + channel[None, :]
            gl.store(pointers, acc, present_rows[:, None])
