"""Merges the partial results of tiles that were split along the keys, weighting each by its LSE."""

from dataclasses import dataclass

import triton
import triton.language as tl

from wavepair.paths.triton.arguments import Rows, Table
from wavepair.paths.triton.hopper.layouts import DIM, ROWS, token_and_head
from wavepair.paths.triton.hopper.work_list import ENTRY_WORDS, MAX_SPLITS, SPLIT_TILES
from wavepair.paths.triton.launch import Constants
from wavepair.paths.triton.numerics import INF, add_sink

PARTIAL_ROW = tl.constexpr(DIM + 8)  # fp32: the output, its LSE, and padding to a 32-byte sector
PROGRAM_ROWS = tl.constexpr(16)
PROGRAMS_PER_TILE = tl.constexpr(2 * ROWS // PROGRAM_ROWS)


@dataclass(frozen=True)
class Variant(Constants):
    signature: str  # the types, and which optional tensors are given
    pack: int


@triton.jit
def combine(
    work: tl.tensor, partials: tl.tensor, out: Rows, lse: Table, sinks: Table, variant: tl.constexpr
) -> None:
    entry = work + SPLIT_TILES + tl.program_id(0) // PROGRAMS_PER_TILE * ENTRY_WORDS
    splits, first = tl.load(entry) >> 16, tl.load(entry) & 0xFFFF
    if splits == 0:
        return
    row = tl.program_id(0) % PROGRAMS_PER_TILE * PROGRAM_ROWS + tl.arange(0, PROGRAM_ROWS)
    token, head = token_and_head(row % ROWS, row // ROWS, variant.pack)
    present = token < tl.load(entry + 3)
    token, head = (
        (tl.load(entry + 2) + token).to(tl.int64),
        (tl.load(entry + 1) + head).to(tl.int64),
    )
    step: tl.constexpr = 2 * ROWS * PARTIAL_ROW
    rows = partials + first * step + row * PARTIAL_ROW

    each = tl.arange(0, MAX_SPLITS)[None, :]
    lses = tl.load(rows[:, None] + each * step + DIM, present[:, None] & (each < splits), -INF)
    origin = tl.max(lses, 1)
    origin = tl.where(origin == -INF, 0.0, origin)
    total = tl.sum(tl.exp(lses - origin[:, None]), 1)
    channel = tl.arange(0, DIM)[None, :]
    acc = tl.zeros([PROGRAM_ROWS, DIM], tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        weight = tl.exp(tl.load(rows + split * step + DIM, present, 0.0) - origin)
        pointers = rows[:, None] + split * step + channel
        acc += weight[:, None] * tl.load(pointers, present[:, None], 0.0)

    factor, row_lse = 1 / tl.where(total == 0, 1.0, total), origin + tl.log(total)
    if sinks is not None:
        share, row_lse = add_sink(row_lse, tl.load(sinks.base + head * sinks.head))
        factor *= share
    target = out.base + token * out.token + head * out.head
    tl.store(target[:, None] + channel, acc * factor[:, None], present[:, None])
    if lse is not None:
        tl.store(lse.base + head * lse.head + token, row_lse, present)
