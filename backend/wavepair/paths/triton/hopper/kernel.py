"""The Hopper kernel: one persistent program for each multiprocessor, with specialised warps.

Two consumer warp groups ping-pong on the tensor cores:

    consumer 0   QK(j+1) PV(j) | softmax(j+1)  | QK(j+2) PV(j+1) | softmax(j+2)
    consumer 1   softmax(j)    | QK(j+1) PV(j) | softmax(j+1)    | QK(j+2) PV(j+1)

The steps run on from tile to tile: a tile's first QK goes with the previous tile's last PV. A
program's first step has no PV to do and its last has no QK; each does it anyway, and drops it.
The other warps are in `scheduler` and `producer`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from wavepair.paths.triton.arguments import Pages, Problem, Rows, Table
from wavepair.paths.triton.hopper import fp8, native, ptx
from wavepair.paths.triton.hopper.consumer import Consumer
from wavepair.paths.triton.hopper.producer import load_kv, load_q_store_out, relay
from wavepair.paths.triton.hopper.quantize import unpack_blocks
from wavepair.paths.triton.hopper.queries import Scales
from wavepair.paths.triton.hopper.scheduler import schedule
from wavepair.paths.triton.hopper.shared import Shared, allocate
from wavepair.paths.triton.sparse.lists import Lists

_FIRST, _SECOND = gl.constexpr(0), gl.constexpr(1)
_K, _V = gl.constexpr(False), gl.constexpr(True)


@gluon.jit
def attend(
    problem: Problem, q: Rows, k: Rows, v: Rows, k_descale: Table, v_descale: Table,
    smoothing: gl.tensor, pages: Pages, key_mask: Table, mask_bits: gl.tensor, work: gl.tensor,
    partials: gl.tensor, lists: Lists, out: Rows, lse: Table, sinks: Table, variant: gl.constexpr,
) -> None:  # fmt: skip
    """If the call quantized K and V, k is the buffer of `quantize`, and v is None."""
    shared = allocate(variant)
    if variant.quantized:
        keys, values, k_units, v_units = unpack_blocks(k, problem, variant.int8)
    else:
        keys, values, k_units, v_units = k, v, k_descale, v_descale
    tensors = lse, sinks, mask_bits, partials, lists, k_units, v_units, smoothing
    gl.warp_specialize(
        [
            (_consume, (problem, shared, tensors, _FIRST, variant)),
            (_consume, (problem, shared, tensors, _SECOND, variant)),
            (load_kv, (shared, keys, pages, key_mask, lists, _K, variant)),
            (load_kv, (shared, values, pages, key_mask, lists, _V, variant)),
            (load_q_store_out, (problem, shared, q, out, smoothing, lists, variant)),
            (schedule, (problem, shared, work, lists, variant)),
            (relay, (shared, variant)),
        ][: 6 + variant.relayed],
        variant.warps,
        variant.registers,
    )


@gluon.jit
def _consume(
    problem: Problem, shared: Shared, tensors: gl.tuple, half: gl.constexpr, variant: gl.constexpr
) -> None:
    lse, sinks, bits, partials, lists, k_descale, v_descale, smoothing = tensors
    if half == _SECOND:
        ptx.give_turn(_FIRST)
    if variant.fp8:
        fp8.mainloop(
            Consumer(problem, shared, lse, sinks, bits, partials, lists, half, variant),
            Scales(k_descale, v_descale, smoothing),
        )
    else:
        native.mainloop(Consumer(problem, shared, lse, sinks, bits, partials, lists, half, variant))
    if half == _FIRST:
        ptx.await_turn(_FIRST)  # so that no barrier is left half entered
