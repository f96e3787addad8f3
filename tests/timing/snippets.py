"""Times assembly snippets."""

import struct
from functools import cache

import numpy as np

import cdnasim
from cdnasim import timing
from tests.support import assembly

MEMORY = np.zeros(6 << 20, np.uint8)
BUFFER = cdnasim.Buffer.of(MEMORY)
LDS_BYTES = 64 << 10


@cache
def _kernels(arch, bodies):
    return assembly.from_snippets(
        {n: f"v_readfirstlane_b32 s16, v0; {body}" for n, body in enumerate(bodies)},
        arch,
        group_segment_fixed_size=LDS_BYTES,
    )


def build(snippets, arch="gfx942"):
    """Kernels that start with the address of `MEMORY` in s[8:9], a count in s10 and the first
    thread's id in s16."""
    return dict(zip(snippets, _kernels(arch, tuple(snippets.values())).values(), strict=True))


def trace(kernel, waves=1, count=0, workgroups=1):
    arguments = struct.pack("<QI20x", BUFFER.address, count)
    return timing.record(kernel, arguments, [workgroups], [64 * waves], [BUFFER])


def loop(body):
    """Runs `body` s10 times."""
    return f"1:; {body}; s_sub_u32 s10, s10, 1; s_cmp_lg_u32 s10, 0; s_cbranch_scc1 1b"


@cache
def _looped(kernel, waves):
    return [trace(kernel, waves, count) for count in (4, 12)]


def cycles_per_iteration(kernel, waves, company=None, **overrides):
    chip = timing.parameters(kernel.arch, **overrides)
    few, many = (timing.run(x, chip, company).cycles for x in _looped(kernel, waves))
    return (many - few) / 8


def upper_waves(body):
    """Only waves 4 to 7 run `body`."""
    return f"s_cmp_lt_u32 s16, 256; s_cbranch_scc1 2f; {body}; 2:"


def lower_waves(body):
    return f"s_cmp_ge_u32 s16, 256; s_cbranch_scc1 2f; {body}; 2:"


def times(count, text):
    return f"{text}; " * count
