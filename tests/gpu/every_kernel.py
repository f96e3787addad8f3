"""Launches each kind of kernel on ragged sizes, for `compute-sanitizer` to watch."""

import torch

import wavepair
from tests.support.ragged import paged, starts
from tests.support.reference import normal_inputs
from wavepair.paths.triton import launch


def run_with_clean_scratch(run, arguments, scratch, original=launch._run_with_scratch):
    """A descriptor is published by an atomic exchange, whose unused result initcheck reports."""
    scratch[: launch.SCRATCH_BYTES].view(torch.uint8).zero_()
    original(run, arguments, scratch)


launch._run_with_scratch = run_with_clean_scratch

for precision in ("native", "fp8"):
    # More tiles than an H100 has multiprocessors, so that programs cross a seam.
    q, k, v = normal_inputs(300, 333, batch=2, heads=24, kv_heads=2, device="cuda")
    for causal in (False, True):
        wavepair.flash_attn_func(q, k, v, causal=causal, precision=precision, return_lse=causal)

    q, k, v = (x[0] for x in normal_inputs(150, 333, heads=2, kv_heads=1, device="cuda"))
    lengths = starts([9, 0, 141]).cuda(), starts([200, 3, 130]).cuda(), 141, 200
    wavepair.flash_attn_varlen_func(q, k, v, *lengths, causal=True, precision=precision)

k, v, table = (x.cuda() for x in paged(k.cpu(), v.cpu(), [200, 3, 130], 16))
wavepair.flash_attn_varlen_func(q, k, v, *lengths, block_table=table, window_size=(50, 0))
torch.cuda.synchronize()
print(wavepair.stats())
