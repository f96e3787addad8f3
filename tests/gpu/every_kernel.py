"""Launches each kind of kernel on ragged sizes, for `compute-sanitizer` to watch."""

import sys

import torch

import wavepair
from tests.support.ragged import paged, starts
from tests.support.reference import normal_inputs
from wavepair.paths.triton import launch


def launch_with_clean_scratch(*arguments, original=launch.Kernel._launch_with_scratch):
    """A descriptor is published by an atomic exchange, whose unused result initcheck reports."""
    arguments[-1][: launch.SCRATCH_BYTES].view(torch.uint8).zero_()
    original(*arguments)


launch.Kernel._launch_with_scratch = launch_with_clean_scratch
precision = sys.argv[1]

# More tiles than an H100 has multiprocessors, so that programs go from one tile to the next.
q, k, v = normal_inputs(300, 333, batch=2, heads=24, kv_heads=6, device="cuda")
key_mask = (torch.arange(333, device="cuda") % 3 > 0).repeat(2, 1)
batched = "int8" if precision == "fp8" else precision
wavepair.flash_attn_func(q, k, v, causal=True, key_mask=key_mask, precision=batched)

wavepair.flash_attn_func(q, k, v, density=0.5, return_lse=True, precision=precision)

# The long sequence is split along its keys.
q_lengths, k_lengths = [9, 0, 141], [2000, 3, 130]
q, k, v = (x[0] for x in normal_inputs(150, 2133, heads=8, kv_heads=2))
lengths = starts(q_lengths).cuda(), starts(k_lengths).cuda(), 141, 2000
options = {"causal": True, "return_lse": True, "precision": precision}
wavepair.flash_attn_varlen_func(q.cuda(), k.cuda(), v.cuda(), *lengths, **options)

k, v, options["block_table"] = (x.cuda() for x in paged(k, v, k_lengths, 16))
if precision == "fp8":
    k, v = (x.to(torch.float8_e4m3fn) for x in (k, v))
    options["k_descale"] = options["v_descale"] = torch.ones(1, device="cuda")
wavepair.flash_attn_varlen_func(q.cuda(), k, v, *lengths, **options)
torch.cuda.synchronize()
print(wavepair.stats())
