"""The Hopper kernel: two warp groups take turns on the matrix unit, and two warps move data.

    group 0   QK(j+1) PV(j) | softmax(j+1)  | QK(j+2) PV(j+1) | softmax(j+2)
    group 1   softmax(j)    | QK(j+1) PV(j) | softmax(j+1)    | QK(j+2) PV(j+1)

The turns run on from tile to tile: at a seam, a tile's first QK goes with the last tile's last PV.
The first seam has no PV to do and the last has no QK; each does it anyway, and drops the result.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from wavepair.paths.triton.hopper import fp8, native, ptx
from wavepair.paths.triton.hopper.group import Group
from wavepair.paths.triton.hopper.layouts import DIM, KEYS
from wavepair.paths.triton.hopper.schedule import Problem
from wavepair.paths.triton.hopper.transfers import Shared, allocate, stream_keys, trade_rows
from wavepair.paths.triton.launch import Rows
from wavepair.paths.triton.quantize import FIRST_BLOCK

_FIRST, _SECOND = gl.constexpr(0), gl.constexpr(1)


@gluon.jit
def attend(
    q: Rows, out: Rows, k: Rows, v: Rows, lse: gl.tensor, len_q: int, len_k: int, batch: int,
    heads: int, group: int, tiles: int, scale: float, variant: gl.constexpr,
) -> None:  # fmt: skip
    """In FP8, k is the buffer of a `BlockQuantizer`, and v is None."""
    problem = Problem(len_q, len_k, batch, heads, group, tiles, scale)
    shared = allocate(variant)
    if variant.fp8:
        rows = 2 * KEYS * gl.cdiv(len_k, KEYS)
        head = rows.to(gl.int64) * DIM
        keys = Rows(k + FIRST_BLOCK, head * (heads // group), gl.to_tensor(DIM), head, rows)
        descales = (keys.base + keys.batch * batch).to(gl.pointer_type(gl.float32))
    else:
        keys = k
        descales: gl.constexpr = None  # type: ignore[no-redef]
    gl.warp_specialize(
        [
            (_compute, (problem, shared, lse, descales, _FIRST, variant)),
            (_compute, (problem, shared, lse, descales, _SECOND, variant)),
            (stream_keys, (problem, shared, keys, v, variant)),
            (trade_rows, (problem, shared, q, out, variant)),
        ],
        [4, 1, 1],  # the warps of all but the first, and then their registers
        [240, 24, 24],
    )


@gluon.jit
def _compute(
    problem: Problem, shared: Shared, lse: gl.tensor, descales: gl.tensor, index: gl.constexpr,
    variant: gl.constexpr,
) -> None:  # fmt: skip
    if index == _SECOND:
        ptx.give_turn(_FIRST)
    if variant.fp8:
        fp8.compute(Group(problem, shared, index, variant), lse, descales)
    else:
        native.compute(Group(problem, shared, index, variant), lse)
    if index == _FIRST:
        ptx.await_turn(_FIRST)  # so that no barrier is left half entered
