"""Inputs that FP8 holds exactly, and the errors to expect."""

import torch

from tests.support.reference import normal_inputs

FP8 = torch.float8_e4m3fn
UNIT_DESCALES = {f"{name}_descale": torch.ones(1) for name in "qkv"}

# Relative, on normal inputs: from rounding P alone, and from quantizing Q, K and V as well.
P_ERROR = 0.035
TOTAL_ERROR = 0.065


def fp8_inputs(len_q, len_k, dim=128, **shape):
    q, k, v = normal_inputs(len_q, len_k, dim=dim, dtype=FP8, **shape)
    return q, k, v[..., :128]


def with_logits(logits, values, queries=1):
    """Under a scale of 1, each query gives key j the logit logits[j], and V_j = values[j]."""
    q, k = torch.zeros(1, queries, 1, 128), torch.zeros(1, len(logits), 1, 128)
    q[..., 0] = 1
    k[0, :, 0, 0] = torch.as_tensor(logits)
    v = torch.ones_like(k) * torch.as_tensor(values)[:, None, None]
    return q.bfloat16(), k.bfloat16(), v.bfloat16()


def value_of(out):
    """Of the last row, whose channels must agree."""
    return out[0, -1].unique().item()
