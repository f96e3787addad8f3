"""AITER's v4 attention on gfx942, where its only kernel takes INT8 Q and K, and FP8 V."""

from enum import IntEnum

from tests.support import reference


class AttentionFormat(IntEnum):
    BF16 = 2
    FP8_E4M3_FNUZ = 4
    MXFP6 = 7
    MXFP4 = 9
    INT8 = 10


def native_fp8_format():
    return AttentionFormat.FP8_E4M3_FNUZ


def mha_v4(q, k, v, q_format, k_format, v_format, softmax_scale=None, out=None, return_lse=False):
    if (q_format, k_format, v_format) != (10, 10, 4):
        raise ValueError(f"unsupported Q/K format: {q_format!r}")
    return reference.attention(q, k, v, softmax_scale)[0].bfloat16()
