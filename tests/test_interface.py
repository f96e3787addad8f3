"""Bad input gets an error that names the argument, before anything runs or is written."""

import math

import pytest
import torch

import wavepair
from tests.support.ragged import starts
from tests.support.reference import attention, normal_inputs, relative_error

FP8 = torch.float8_e4m3fn
Q, K, V = normal_inputs(6, 10, batch=2, heads=4, kv_heads=2, dim=16)
ONE = torch.ones(1)


def ids(change):
    return "+".join(change) if isinstance(change, dict) else None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q.tolist()}, "q must be a tensor"),
        ({"v": None}, "v must be a tensor"),
        ({"q": Q[0]}, "q must have 4 dimensions"),
        ({"q": Q.int()}, "q has dtype torch.int32"),
        ({"k": K.half()}, "k has dtype torch.float16"),
        ({"v": V.float()}, "v has dtype torch.float32"),
        ({"k": K.to("meta")}, "k is on meta, but q is on cpu"),
        ({"k": K[:1], "v": V[:1]}, "k has batch size 1, but q has 2"),
        ({"v": V[:, :9]}, r"v has shape \(2, 9, 2, 16\)"),
        ({"k": K[..., :8]}, "k has head dim 8, but q has 16"),
        ({"q": Q[:, :, :3]}, "q has 3 heads, which is not a multiple of k's 2"),
        ({"layout": "bhsd"}, "layout='bhsd'"),
        ({"layout": "BSHD"}, "layout must be one of"),
        ({"precision": "int8"}, "precision must be one of"),
        ({"rounding": "up"}, "rounding must be one of"),
        ({"dropout_p": 1.0}, "dropout_p must be"),
        ({"dropout_p": None}, "dropout_p must be"),
        ({"softcap": -1.0}, "softcap must be"),
        ({"softmax_scale": math.nan}, "softmax_scale must be"),
        ({"softmax_scale": ONE}, "softmax_scale must be"),
        ({"softmax_scale": True}, "softmax_scale must be"),
        ({"causal": "false"}, "causal must be"),
        ({"window_size": 4}, "window_size must be"),
        ({"window_size": (-2, 0)}, "window_size must be"),
        ({"window_size": (None, None)}, "window_size must be"),
        ({"alibi_slopes": torch.ones(3)}, r"alibi_slopes has shape \(3,\)"),
        ({"return_attn_probs": True}, "return_attn_probs is not supported"),
        ({"is_causal": True}, "is_causal"),
        ({"k_descale": ONE}, "k_descale is for FP8 tensors"),
        ({"k": K.to(FP8), "v": V.to(FP8), "k_descale": ONE}, "v_descale is required"),
        (
            {"k": K.to(FP8), "v": V.to(FP8), "k_descale": ONE, "v_descale": torch.ones(3)},
            r"v_descale has shape \(3,\)",
        ),
        ({"out": Q.float()}, "out has dtype torch.float32"),
        ({"out": K.clone()}, r"out has shape \(2, 10, 2, 16\)"),
        ({"out": Q.to("meta")}, "out is on meta"),
        ({"out": Q}, "out overlaps q"),
        ({"q": Q[:, :, :2], "out": V[:, 4:]}, "out overlaps v"),
        ({"out": Q[:1].clone().expand_as(Q)}, "out has strides"),
    ],
    ids=ids,
)  # fmt: skip
def test_a_bad_batched_call_is_refused(served_by, change, message):
    before = [x.clone() for x in (Q, K, V)]
    with served_by(), pytest.raises((TypeError, ValueError), match=message):
        wavepair.flash_attn_func(**{"q": Q, "k": K, "v": V, **change})
    assert all(map(torch.equal, before, (Q, K, V)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q}, "q must have 3 dimensions"),
        ({"cu_seqlens_q": [0, 2, 6]}, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_q": None}, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_k": starts([3, 7]).long()}, "cu_seqlens_k has dtype torch.int64"),
        ({"cu_seqlens_k": starts([10])}, r"cu_seqlens_k has shape \(2,\)"),
        ({"max_seqlen_q": torch.tensor(4)}, "max_seqlen_q must be an int"),
        ({"max_seqlen_k": -1}, "max_seqlen_k must be an int"),
        ({"max_seqlen_k": 2**31 - 1}, "max_seqlen_k has 2147483647 tokens"),
        ({"layout": "bhsd"}, "layout must be one of"),
        ({"block_table": torch.zeros(2, 1).int()}, "k must have 4 dimensions"),
        ({"k": K, "v": V, "block_table": torch.zeros(3, 1).int()}, "block_table has shape"),
    ],
    ids=ids,
)
def test_a_bad_varlen_call_is_refused(served_by, change, message):
    good = {"q": Q[0], "k": K[0], "v": V[0], "max_seqlen_q": 4, "max_seqlen_k": 7}
    good |= {"cu_seqlens_q": starts([2, 4]), "cu_seqlens_k": starts([3, 7])}
    with served_by(), pytest.raises((TypeError, ValueError), match=message):
        wavepair.flash_attn_varlen_func(**good | change)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 2**30, 1, 16), "q has 1073741824 tokens"),
        ((2**12, 2**20, 2, 16), "q has 8589934592 rows"),
    ],
)
def test_a_size_beyond_the_limits_is_refused_at_once(served_by, shape, message):
    x = torch.zeros(16, dtype=torch.bfloat16).expand(shape)
    with served_by(), pytest.raises(ValueError, match=message):
        wavepair.flash_attn_func(x, x, x)


def test_out_may_share_a_fused_buffer_with_the_inputs():
    fused = torch.stack([*normal_inputs(6, 6, heads=2, dim=16), torch.zeros(1, 6, 2, 16)], dim=2)
    q, k, v, out = fused.bfloat16().unbind(2)
    assert wavepair.flash_attn_func(q, k, v, out=out) is out
    assert relative_error(out, attention(q, k, v)[0]) < 4e-3


def test_overlap_is_seen_between_tensors_that_share_memory_but_no_storage():
    array = torch.zeros(2, 6, 1, 16).numpy()
    q, out = torch.from_numpy(array[:1]), torch.from_numpy(array.reshape(1, 12, 1, 16)[:, 3:9])
    with pytest.raises(ValueError, match="out overlaps q"):
        wavepair.flash_attn_func(q, q.clone(), q.clone(), out=out)


@pytest.mark.parametrize(("len_q", "len_k"), [(0, 10), (6, 0)])
def test_empty_inputs_need_no_path(served_by, len_q, len_k):
    with served_by():
        out, lse = wavepair.flash_attn_func(
            Q[:, :len_q], K[:, :len_k], V[:, :len_k], return_lse=True
        )
    assert torch.equal(out, torch.zeros_like(Q[:, :len_q]))
    assert torch.equal(lse, torch.full((2, 4, len_q), -math.inf))


def test_a_window_wider_than_int32_is_no_window():
    out = wavepair.flash_attn_func(Q, K, V, window_size=(2**40, 2**31))
    assert torch.equal(out, wavepair.flash_attn_func(Q, K, V))


def test_forward_works_with_grad_on_and_backward_says_why_not():
    out = wavepair.flash_attn_func(Q, K.clone().requires_grad_(), V)
    assert torch.equal(out, wavepair.flash_attn_func(Q, K, V))
    with pytest.raises(RuntimeError, match="no backward pass, but q, k or v requires grad"):
        out.sum().backward()


def test_autocast_changes_neither_types_nor_values():
    inputs = [x.float() for x in (Q, K, V)]
    for options in ({}, {"softcap": 5.0}):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            out = wavepair.flash_attn_func(*inputs, **options)
        torch.testing.assert_close(
            out, wavepair.flash_attn_func(*inputs, **options), rtol=0, atol=0
        )


def test_explain_does_not_drop_a_lone_cu_seqlens_k():
    with pytest.raises(TypeError, match="cu_seqlens_q must be a tensor"):
        wavepair.explain(Q[0], K[0], V[0], cu_seqlens_k=starts([10]))
