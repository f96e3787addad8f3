"""Calls that reach the code for every option of an attention kernel."""

import torch

import wavepair
from tests.hip.calls import asking_for, dtype_of
from tests.support.ragged import paged, starts
from tests.support.reference import attention, normal_inputs, relative_error

KEYS = 600  # more than any tile has queries, so its waves start at different blocks


def check_masks(kernel, limit):
    """Runs an attention kernel's code for windows, sinks, soft caps, seqused_k and key masks."""
    asked = asking_for(kernel, kernel.dtypes[0])
    q, k, v = normal_inputs(kernel.tile_rows, KEYS, dim=kernel.head_dim)
    q, k, v = (x.to(dtype_of(kernel, "fp8")).float() for x in (q, k, v[..., : kernel.head_dim_v]))
    shared = {"sinks": torch.ones(1), "softcap": 4.0 * ("softcap" in kernel.features)}
    options = {"window_size": (40, 9), "return_lse": True, **shared}
    options |= {name: asked[name] for name in ("precision", "rounding")}
    if asked["kv_dtype"].itemsize == 1:
        options |= {"k_descale": torch.ones(1), "v_descale": torch.ones(1)}
    inputs = q.to(asked["dtype"]), k.to(asked["kv_dtype"]), v.to(asked["kv_dtype"])

    seen = {"key_mask": torch.arange(KEYS)[None] % 9 > 0}
    masked, more = inputs, {}
    if not kernel.paged and kernel.pv != "fp8":  # it is given masked keys only by a pass
        masked = inputs[0], *(x.to(dtype_of(kernel, "fp8")) for x in (k, v))
        more = {"k_descale": torch.ones(1), "v_descale": torch.ones(1)}
    out, _ = wavepair.flash_attn_func(*masked, **options, **seen, **more)
    assert relative_error(out, attention(q, k, v, window=(40, 9), **shared, **seen)[0]) < limit

    q, k, v = q[:, :9], k[:, :290], v[:, :290]
    keys = inputs[1][0], inputs[2][0]
    if kernel.paged:
        *keys, options["block_table"] = paged(*(x.float() for x in keys), [KEYS], 16)
        keys = [x.to(asked["kv_dtype"]) for x in keys]
    options["seqused_k"] = torch.tensor([290]).int()
    lengths = starts([9]), starts([KEYS]), 9, KEYS
    out, _ = wavepair.flash_attn_varlen_func(inputs[0][0, :9], *keys, *lengths, **options)
    assert relative_error(out, attention(q, k, v, window=(40, 9), **shared)[0][0]) < limit
