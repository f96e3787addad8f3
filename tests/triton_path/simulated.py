"""Runs the portable kernel's AMD machine code in the simulator, and prints its errors."""

import json
import struct
import sys

import torch

import cdnasim
from tests.support.reference import attention, normal_inputs, relative_error
from tests.triton_path import offline
from wavepair import memory


def flatten(values):
    for x in values:
        yield from flatten(x) if isinstance(x, tuple) else [] if x is None else [x]


def simulate(arch, kernel, programs, arguments):
    binary = kernel.compile(offline.TARGETS[arch], arguments)
    entry = cdnasim.CodeObject(binary.asm["hsaco"]).kernel()
    fields = [x for x in entry.metadata[".args"] if not x[".value_kind"].startswith("hidden")]
    values = [*flatten(arguments), 0, 0]  # Triton adds two scratch pointers
    segment, buffers = bytearray(fields[-1][".offset"] + 8), []
    for field, x in zip(fields, values, strict=True):
        if isinstance(x, torch.Tensor):
            buffers.append(cdnasim.Buffer(x.data_ptr(), memory.span_bytes(x), writable=True))
            x = x.data_ptr()
        code = "<f" if isinstance(x, float) else "<i" if field[".size"] == 4 else "<q"
        struct.pack_into(code, segment, field[".offset"], x)
    block = [64 * binary.metadata.num_warps]
    cdnasim.launch(
        entry, bytes(segment), [programs], block, buffers, dynamic_lds_bytes=binary.metadata.shared
    )


if __name__ == "__main__":
    arch = sys.argv[1]
    inputs = normal_inputs(150, 333, heads=2, kv_heads=1)
    (out, lse), (launch,) = offline.launches(arch, *inputs, causal=True, return_lse=True)
    out.fill_(torch.nan)
    simulate(arch, *launch)
    exact, exact_lse = attention(*inputs, causal=True)
    print(json.dumps({"output": relative_error(out, exact), "lse": relative_error(lse, exact_lse)}))
