"""The kernels that SGLang's speculation needs, for a chain of drafts."""

import torch
from paged import paged_attention, rows_of

from tests.support import reference


def patch_aiter_backend(backend):
    backend.unified_attention = paged_attention


def patch_verification(module):
    def attend(q, k, v, out, pool_k, pool_v, starts_q, starts_k, slots, *rest, **options):
        """A chain's mask is the causal one."""
        scale = rest[6]
        for request, rows in rows_of(range(len(starts_q) - 1), starts_q):
            cached = slots[starts_k[request] : starts_k[request + 1]]
            keys, values = (torch.cat([a[cached], b[rows]]) for a, b in ((pool_k, k), (pool_v, v)))
            out[rows] = reference.attention(q[None, rows], keys[None], values[None], scale, True)[0]

    module.extend_attention_fwd = attend


def use_triton_bookkeeping(module):
    """Takes the branches of an Intel GPU, which are all in Triton and so can be interpreted."""
    module._is_cpu, module._is_xpu = False, True
