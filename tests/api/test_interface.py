"""Bad input gets an error that names the argument, before anything runs or is written."""

import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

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
        ({"precision": "int4"}, "precision must be one of"),
        ({"rounding": "up"}, "rounding must be one of"),
        ({"dropout_p": 1.0}, "dropout_p must be"),
        ({"dropout_p": None}, "dropout_p must be"),
        ({"softcap": -1.0}, "softcap must be"),
        ({"softmax_scale": math.nan}, "softmax_scale must be"),
        ({"softcap": 1e300}, "softcap must be"),
        ({"softmax_scale": 1e300}, "softmax_scale must be"),
        ({"softmax_scale": torch.ones(2)}, "softmax_scale must be"),
        ({"softmax_scale": True}, "softmax_scale must be"),
        ({"causal": "false"}, "causal must be"),
        ({"causal": 2}, "causal must be"),
        ({"return_lse": "no"}, "return_lse must be"),
        ({"deterministic": ([],)}, "deterministic must be"),
        ({"return_attn_probs": torch.ones(2)}, "return_attn_probs must be"),
        ({"layout": np.array(["bshd", "bhsd"])}, "layout must be one of"),
        ({"k": K.to_sparse()}, "k must be a dense tensor"),
        ({"q": torch.nested.nested_tensor(list(Q), layout=torch.jagged)}, "q must be a dense"),
        ({"window_size": (-1, -1, 0)}, "window_size must be"),
        ({"window_size": 4}, "window_size must be"),
        ({"window_size": (-2, 0)}, "window_size must be"),
        ({"window_size": (None, None)}, "window_size must be"),
        ({"alibi_slopes": torch.ones(3)}, r"alibi_slopes has shape \(3,\)"),
        ({"return_attn_probs": True, "dropout_p": 0.1}, "return_attn_probs is not supported"),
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
        ({"out": torch.inference_mode()(Q.clone)()}, "out was made under torch.inference_mode"),
        ({"out": Q.clone().requires_grad_()}, "out can be written only under torch.no_grad"),
    ],
    ids=ids,
)  # fmt: skip
def test_a_bad_batched_call_is_refused(served_by, change, message):
    before = [x.clone() for x in (Q, K, V)]
    for out in (None, torch.empty_like(Q)):  # no earlier call may vouch for this one
        wavepair.flash_attn_func(Q, K, V, out=out)
    with served_by(), pytest.raises((TypeError, ValueError), match=message):
        wavepair.flash_attn_func(**{"q": Q, "k": K, "v": V, **change})
    assert all(map(torch.equal, before, (Q, K, V)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q}, "q must have 3 dimensions"),
        ({"cu_seqlens_q": [0, 2, 6]}, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_q": None}, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_k": starts([3, 7]).short()}, "cu_seqlens_k has dtype torch.int16"),
        ({"cu_seqlens_k": starts([10])}, r"cu_seqlens_k has shape \(2,\)"),
        ({"max_seqlen_q": torch.tensor(4.0)}, "max_seqlen_q must be an int"),
        ({"max_seqlen_q": True}, "max_seqlen_q must be an int"),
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


@pytest.mark.parametrize("wrap", [np.array, lambda x: np.array(x)[()], torch.tensor])
def test_scalars_may_come_from_numpy_or_torch(wrap):
    tensors = Q[0], K[0], V[0], starts([2, 4]), starts([3, 7])
    scalars = 4, 7, 0.0, 0.5, True, [3, 0]
    expected = wavepair.flash_attn_varlen_func(*tensors, *scalars)
    assert torch.equal(wavepair.flash_attn_varlen_func(*tensors, *map(wrap, scalars)), expected)


def test_none_means_the_default_where_flash_attn_allows_it():
    names = "softmax_scale causal window_size alibi_slopes deterministic return_attn_probs"
    out = wavepair.flash_attn_func(Q, K, V, **dict.fromkeys(names.split()))
    assert torch.equal(out, wavepair.flash_attn_func(Q, K, V))


def test_out_may_not_overlap_the_lengths():
    out = torch.empty_like(Q[0])
    lengths = out.view(torch.int32)[0, 0, :2].copy_(starts([6]))
    with pytest.raises(ValueError, match="out overlaps cu_seqlens_q"):
        wavepair.flash_attn_varlen_func(Q[0], K[0], V[0], lengths, starts([10]), 6, 10, out=out)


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


def test_an_empty_batch_and_an_empty_table_need_no_path(served_by):
    table = torch.zeros(1, 0).int()
    with served_by():
        assert wavepair.flash_attn_func(Q[:0], K[:0], V[:0]).shape == Q[:0].shape
        out = wavepair.flash_attn_varlen_func(
            Q[0], K, V, starts([6]), starts([0]), 6, 1, block_table=table
        )
    assert torch.equal(out, torch.zeros_like(Q[0]))


def test_a_window_wider_than_int32_is_no_window():
    out = wavepair.flash_attn_func(Q, K, V, window_size=(2**70, 2**31))
    assert torch.equal(out, wavepair.flash_attn_func(Q, K, V))


@pytest.mark.parametrize("name", ["q", "k", "v", "alibi_slopes"])
@pytest.mark.parametrize("into", [False, True])
def test_forward_works_with_grad_on_and_backward_says_why_not(name, into):
    arguments = {"q": Q, "k": K, "v": V, "alibi_slopes": torch.ones(4)}
    expected = wavepair.flash_attn_func(**arguments)
    arguments[name] = arguments[name].clone().requires_grad_()
    buffer = torch.empty_like(Q) if into else None
    out = wavepair.flash_attn_func(**arguments, out=buffer)
    assert torch.equal(out, expected) and (out is buffer) == into
    with pytest.raises(RuntimeError, match="no backward pass, but q, k, v or another input"):
        out.sum().backward()


def test_no_gradient_flows_to_what_out_held_before():
    out = Q.clone().requires_grad_() * 2
    wavepair.flash_attn_func(Q, K, V, out=out)
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forward_mode_derivative_is_refused():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        wavepair.flash_attn_func(forward_ad.make_dual(Q, Q), K, V)


def test_autocast_changes_neither_types_nor_values():
    inputs = [x.float() for x in (Q, K, V)]
    for options in ({}, {"softcap": 5.0}):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            out = wavepair.flash_attn_func(*inputs, **options)
        torch.testing.assert_close(
            out, wavepair.flash_attn_func(*inputs, **options), rtol=0, atol=0
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"cu_seqlens_k": starts([10]), "max_seqlen_q": 6, "max_seqlen_k": 10},
            "cu_seqlens_q must",
        ),
        ({"cu_seqlens_q": starts([6]), "cu_seqlens_k": starts([10])}, "max_seqlen_q must"),
        ({"casual": True}, "unknown option 'casual'; did you mean causal"),
    ],
    ids=ids,
)
def test_explain_neither_drops_nor_invents_an_option(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wavepair.explain(Q[0], K[0], V[0], **options)
