"""Calls to plan, with no tensors, and the manifest's entries to plan them for."""

import pytest
import torch

from wavepair.api.request import Request
from wavepair.core.devices import Chip
from wavepair.paths.hip import manifest

ATTENTION = manifest.kernels(role="attention")
MI300X, MI355X = Chip("gfx942", 304, simulated=True), Chip("gfx950", 256, simulated=True)


def each(kernels):
    return pytest.mark.parametrize(
        "kernel", kernels, ids=lambda x: f"{x.code_object.name}-{x.name}"
    )


def distinct(*fields):
    """For each chip and combination of these fields, one attention kernel that needs no pass."""
    direct = [x for x in ATTENTION[::-1] if x.qk in x.dtypes and "sparse" not in x.features]
    keyed = {(x.code_object.arch, *(getattr(x, name) for name in fields)): x for x in direct}
    return list(keyed.values())


def call(chip, batch, heads, seqlen_q, seqlen_k=None, precision="native", **fields):
    """In bf16 with head dim 128, unless `fields` of `Call` say otherwise."""
    x = torch.empty(1, 1, 1, 128, dtype=torch.bfloat16)
    sizes = {"batch": batch, "seqlen_q": seqlen_q, "seqlen_k": seqlen_k or seqlen_q}
    fields = {"chip": chip, "heads": heads, "kv_heads": heads, **sizes, **fields}
    return Request(x, x, x).describe()._replace(**fields).with_precision(precision)


def dtype_of(kernel, format):
    return {name: x for x, name in manifest.formats_of(kernel.code_object.arch).items()}[format]


def asking_for(kernel, format):
    """The fields for `call` that ask for an attention kernel, with q in one of its formats."""
    return {
        "dtype": dtype_of(kernel, format),
        "kv_dtype": dtype_of(kernel, kernel.qk if kernel.paged else format),
        "precision": "native" if kernel.qk == format else kernel.qk,
        "rounding": {long: short for short, long in manifest.ROUNDINGS.items()}[kernel.rounding],
        "head_dim": kernel.head_dim,
        "head_dim_v": kernel.head_dim_v,
        "varlen": kernel.paged,
        "page_size": 16 * kernel.paged,
        "density": 0.5 if "sparse" in kernel.features else 1.0,
    }
