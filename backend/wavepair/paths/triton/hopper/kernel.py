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
from wavepair.paths.triton.hopper.schedule import Problem
from wavepair.paths.triton.hopper.transfers import Shared, allocate, stream_keys, trade_rows

_FIRST, _SECOND = gl.constexpr(0), gl.constexpr(1)


@gluon.jit
def attend(
    q: gl.tensor, out: gl.tensor, k: gl.tensor, v: gl.tensor, buffer: gl.tensor, lse: gl.tensor,
    len_q: int, len_k: int, heads: int, group: int, tiles: int, scale: float, variant: gl.constexpr,
) -> None:  # fmt: skip
    """q, out, k and v are descriptors. In FP8, k describes both K and V in `buffer`."""
    problem = Problem(len_q, len_k, heads, group, tiles, scale)
    shared = allocate(q, k, variant)
    if variant.fp8:
        descales = (buffer + k.strides[0] * k.shape[0]).to(gl.pointer_type(gl.float32))
    else:
        descales: gl.constexpr = None  # type: ignore[no-redef]
    gl.warp_specialize(
        [
            (_compute, (problem, shared, lse, descales, _FIRST, variant)),
            (_compute, (problem, shared, lse, descales, _SECOND, variant)),
            (stream_keys, (problem, shared, k, v, variant)),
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
    if index == _SECOND and variant.pingpong:
        ptx.give_turn(_FIRST)
    if variant.fp8:
        fp8.compute(Group(problem, shared, index, variant), lse, descales)
    else:
        native.compute(Group(problem, shared, index, variant), lse)
    if index == _FIRST and variant.pingpong:
        ptx.await_turn(_FIRST)  # so that no barrier is left half entered
