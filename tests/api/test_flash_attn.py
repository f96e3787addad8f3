"""The rest of flash-attn's forward API."""

import inspect
import math

import numpy as np
import pytest
import torch

import wavepair
from tests.support.ragged import starts
from tests.support.reference import attention, normal_inputs, relative_error

TAIL = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic"
TAIL += " return_attn_probs"
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
ORDERS = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_varlen_func": f"q k v {LENGTHS} {TAIL} block_table",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {TAIL}",
    "flash_attn_with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens "
    "cache_batch_idx cache_leftpad block_table softmax_scale causal window_size softcap "
    "rotary_interleaved alibi_slopes num_splits return_softmax_lse",
}
Q, K, V = normal_inputs(7, 7, batch=2, heads=2, dim=16, dtype=torch.float32)


@pytest.mark.parametrize("name", ORDERS)
def test_the_positional_order(name):
    parameters = inspect.signature(getattr(wavepair, name)).parameters.values()
    assert [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD] == ORDERS[name].split()
    assert name in wavepair.__all__


@pytest.mark.parametrize("name", [name for name in ORDERS if name.endswith("_func")])
def test_every_function_honours_every_argument_by_position(name):
    slopes, cu = torch.tensor([0.1, 0.3]), starts([7, 7]).long()
    given = {"q": Q, "k": K, "v": V, "kv": torch.stack([K, V], 2), "qkv": torch.stack([Q, K, V], 2)}
    if "varlen" in name:
        given = {key: x.flatten(0, 1) for key, x in given.items()}
    leading = ORDERS[name].partition(" dropout_p")[0].split()
    tensors = [given.get(key, cu if key.startswith("cu") else 7) for key in leading]
    out, lse, probabilities = getattr(wavepair, name)(
        *tensors, 0.0, 0.7, True, (3, -1), 2.0, slopes, True, True
    )
    exact, exact_lse = attention(Q, K, V, 0.7, True, (3, -1), 2.0, slopes)
    if "varlen" in name:
        exact, exact_lse = exact.flatten(0, 1), exact_lse.transpose(0, 1).flatten(1)
    assert max(relative_error(out, exact), relative_error(lse, exact_lse)) < 1e-5
    assert probabilities.numel() == 0


def test_a_packed_tensor_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"qkv has shape .* expected \(batch, tokens, 3, heads"):
        wavepair.flash_attn_qkvpacked_func(torch.stack([K, V], 2))


def test_int64_lengths_reach_the_kernels_and_never_wrap(monkeypatch, served_by):
    q, k, v = normal_inputs(9, 16)
    lengths, table = torch.tensor([[0, 9], [0, 13]]), torch.tensor([[1, 0]])
    pools = (x.view(2, 8, 1, 128).flip(0) for x in (k, v))
    with monkeypatch.context() as patch, served_by(hip=1):
        patch.setenv("WAVEPAIR_SIMULATE", "gfx942")
        out = wavepair.flash_attn_varlen_func(q[0], *pools, *lengths, 9, 13, block_table=table)
    assert relative_error(out, attention(q, k[:, :13], v[:, :13])[0]) < 4e-3
    lengths[1, 1] += 1 << 32
    with pytest.raises(ValueError, match="cu_seqlens_k must"):
        wavepair.flash_attn_varlen_func(q[0], k[0], v[0], *lengths, 9, 13)


def rotated(x, angles, interleaved):
    """As complex numbers. `angles` is [tokens, pairs]."""
    pairs = angles.shape[1]
    a = torch.arange(pairs) * (2 if interleaved else 1)
    b = a + (1 if interleaved else pairs)
    turned = torch.complex(x[..., a], x[..., b]) * torch.exp(1j * angles[:, None])
    x = x.clone()
    x[..., a], x[..., b] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("rotary", [None, "interleaved", "halves"])
@pytest.mark.parametrize("cache", ["plain", "rows", "leftpad", "paged"])
def test_appending_to_a_cache(cache, rotary, causal):
    q, k, v = normal_inputs(3, 3, batch=2, heads=4, kv_heads=2, dim=16, dtype=torch.float32)
    _, *whole = normal_inputs(1, 12, batch=3, kv_heads=2, dim=16, seed=1, dtype=torch.float32)
    cached, angles = [9, 4], torch.linspace(0, 9, 48).view(12, 4)
    rows = [2, 0] if cache in ("rows", "leftpad") else [0, 1]
    pads = [5, 1] if cache == "leftpad" else [0, 0]
    options = {"cache_seqlens": torch.tensor(cached).int(), "causal": causal}
    if rows != [0, 1]:
        options["cache_batch_idx"] = torch.tensor(rows).int()
    if cache == "leftpad":
        options["cache_leftpad"] = torch.tensor(pads).int()
    if rotary:
        options |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        options["rotary_interleaved"] = rotary == "interleaved"
    caches = [x.clone() for x in whole]
    if cache == "paged":
        caches = [x.view(9, 4, 2, 16).flip(0) for x in whole]
        options["block_table"] = 8 - torch.arange(6).view(2, 3).int()

    out, lse = wavepair.flash_attn_with_kvcache(
        q, *caches, k, v, **options, return_softmax_lse=True
    )
    for at, (row, pad, old) in enumerate(zip(rows, pads, cached, strict=True)):
        queries, keys = q[at], k[at]
        if rotary:
            own = angles[old : old + 3]
            keys = rotated(keys, own, rotary == "interleaved")
            queries = rotated(queries, own if causal else own[:1], rotary == "interleaved")
        whole[0][row, old : old + 3], whole[1][row, old : old + 3] = keys, v[at]
        exact = attention(
            queries[None], *(x[row, None, pad : old + 3] for x in whole), None, causal
        )
        assert max(relative_error(x[at], y) for x, y in zip((out, lse), exact, strict=True)) < 1e-5
    for found, expected in zip(caches, whole, strict=True):
        torch.testing.assert_close(
            found.flip(0).view_as(expected) if cache == "paged" else found, expected
        )


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("cached", [None, 37])
def test_a_cache_is_read_in_place_on_hip(monkeypatch, served_by, arch, cached):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
    q, k, v = normal_inputs(2, 50, batch=2, heads=2, kv_heads=1)
    k[:, cached or 50 :] = v[:, cached or 50 :] = math.nan
    with served_by(hip=1):
        out = wavepair.flash_attn_with_kvcache(q, k, v, cache_seqlens=cached, causal=True)
    assert relative_error(out, attention(q, k[:, :cached], v[:, :cached], causal=True)[0]) < 4e-3


def test_a_row_that_is_all_padding_has_no_keys_and_spoils_no_other(monkeypatch, served_by):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    q, k, v = normal_inputs(2, 16, batch=2)
    with served_by(hip=1):
        out = wavepair.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=np.int64(9), cache_leftpad=torch.tensor([12, 2])
        )
    exact = attention(q[1:], k[1:, 2:9], v[1:, 2:9])[0]
    assert not out[0].any() and relative_error(out[1:], exact) < 4e-3


def test_a_page_of_minus_one_is_not_the_last_page():
    caches, table = torch.zeros(2, 2, 9, 2, 16), torch.tensor([[0], [-1]])
    with pytest.raises(ValueError, match=r"block_table .* from 0 to 1"):
        wavepair.flash_attn_with_kvcache(Q, *caches, K, V, cache_seqlens=0, block_table=table)
    assert not caches.any()


def test_rotary_tables_must_reach_the_new_tokens():
    caches, tables = torch.zeros(2, 2, 9, 2, 16), torch.ones(2, 3, 8)
    with pytest.raises(ValueError, match="rotary_cos must be from 0 to 2"):
        wavepair.flash_attn_with_kvcache(Q, *caches, K, V, *tables, cache_seqlens=0)
    assert not caches.any()


def test_a_cache_update_compiles():
    caches, lengths = torch.zeros(2, 2, 2, 9, 2, 16), torch.tensor([2, 0])
    compiled = torch.compile(wavepair.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    out = compiled(Q, *caches[0], K, V, cache_seqlens=lengths)
    eager = wavepair.flash_attn_with_kvcache(Q, *caches[1], K, V, cache_seqlens=lengths)
    assert torch.equal(out, eager) and torch.equal(*caches) and caches.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": 3}, "cache_seqlens must be from 0 to 2"),
        ({"cache_seqlens": torch.tensor([-1, 0])}, "cache_seqlens must be from 0 to 2"),
        ({"cache_seqlens": None}, "cache_seqlens, so it is required"),
        ({"v": None}, "v must be a tensor"),
        ({"k": K[:, :, :1]}, "k has shape"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, "cache_batch_idx must be from 0 to 1"),
        ({"rotary_cos": torch.ones(9, 4)}, "rotary_sin must be a tensor"),
        (dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(9, 9)), "turns 18 channels"),
        (dict.fromkeys(["block_table", "cache_leftpad"], starts([1])), "not with block_table"),
        ({"softcap": -1.0}, "softcap must be"),
    ],
)
def test_a_bad_call_leaves_the_cache_alone(changes, message):
    caches = torch.zeros(2, 2, 9, 2, 16)
    with pytest.raises((TypeError, ValueError), match=message):
        wavepair.flash_attn_with_kvcache(
            Q, *caches, **{"k": K, "v": V, "cache_seqlens": 1} | changes
        )
    assert not caches.any()
