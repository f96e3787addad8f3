"""Compiles a selection of calls for one GPU, and prints what came out as JSON.

A process of its own, since one that interprets Triton cannot compile it.
"""

import json
import re
import sys

import torch

from tests.support.ragged import paged, starts
from tests.support.reference import normal_inputs
from tests.triton_path import offline
from wavepair.core.devices import Chip
from wavepair.paths.triton import tiles


def calls(arch):
    """Between them they reach every branch of every kernel."""
    q, k, v = normal_inputs(9, 20, heads=2, kv_heads=1)
    extras = {"sinks": torch.zeros(2), "key_mask": torch.ones(1, 20, dtype=torch.bool)}
    yield "causal", (q, k, v), {"causal": True, "return_lse": True, **extras}
    yield (
        "64, fp16, window",
        normal_inputs(9, 20, dim=64, dtype=torch.half),
        {"window_size": (3, 3)},
    )
    wide = normal_inputs(9, 20, dim=256)
    yield "192/128", (wide[0][..., :192], wide[1][..., :192], wide[2][..., :128]), {"causal": True}
    yield "256, soft cap", wide, {"softcap": 3.0}

    varlen = {"cu_seqlens_q": starts([9]), "cu_seqlens_k": starts([20])}
    varlen |= {"max_seqlen_q": 9, "max_seqlen_k": 20, "causal": True}
    *pools, table = paged(k[0], v[0], [20], 16)
    yield "paged", (q[0], *pools), {**varlen, "block_table": table, "seqused_k": starts([20])[1:]}
    if fp8 := tiles.fp8_dtype(Chip(arch)):
        yield "FP8", (q, k, v), {"precision": "fp8"}
        yield "FP8, varlen", (q[0], k[0], v[0]), {**varlen, "precision": "fp8", "return_lse": True}
        yield "INT8", (q, k, v), {"precision": "int8", "key_mask": extras["key_mask"]}
        cache = {"block_table": table, "k_descale": torch.ones(1), "v_descale": torch.ones(1)}
        yield "FP8 cache", (q[0], *(x.to(fp8) for x in pools)), {**varlen, **cache}
        if arch == "sm_90":
            yield "sparse", (q, k, v), {"density": 0.5, "return_lse": True}
            options = {**varlen, **cache, "precision": "fp8", "window_size": (5, 0)}
            yield "FP8 from a cache", (q[0], *(x.to(fp8) for x in pools)), options


def describe(binary):
    code = offline.machine_code(binary)
    return {
        "name": binary.name,
        "shared": binary.metadata.shared,
        "spilled": offline.spilled_bytes(binary),
        "matrix": sorted(set(re.findall(r"v_mfma\w+|\b[HIQ]G?MMA\S+", code))),
        # ptxas waits after every MMA if it cannot prove that they may overlap.
        "waits per MMA": code.count("WARPGROUP.DEPBAR") / max(code.count("GMMA."), 1),
    }


if __name__ == "__main__":
    arch = sys.argv[1]
    report = {
        name: [describe(binary) for binary in offline.compiled(arch, *inputs, **options)]
        for name, inputs, options in calls(arch)
    }
    print(json.dumps(report))
