"""Our backend inside SGLang diffusion's real attention layers and ring."""

from types import SimpleNamespace

import pytest
import torch
from sglang.multimodal_gen.runtime.layers import usp
from sglang.multimodal_gen.runtime.layers.attention import LocalAttention, selector
from sglang.multimodal_gen.runtime.managers.forward_context import set_forward_context
from sglang.multimodal_gen.runtime.platforms import AttentionBackendEnum
from sglang.multimodal_gen.runtime.platforms.plugins import apply_plugin_hooks
from sglang.multimodal_gen.runtime.server_args import server_args

import wavepair
from tests.plugins import ranks
from tests.plugins.batches import starts
from tests.support import reference
from tests.support.reference import normal_inputs, relative_error
from wavepair.plugins import sglang_diffusion

BF16_ROUNDING = 4e-3
SCALE = 0.11


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")


def layer(name="WAVEPAIR", **options):
    apply_plugin_hooks()
    with selector.global_force_attn_backend_context_manager(AttentionBackendEnum[name]):
        return LocalAttention(2, 128, softmax_scale=SCALE, compute_dtype=torch.bfloat16, **options)


def test_registering_twice_adds_each_name_once():
    apply_plugin_hooks()
    sglang_diffusion.register()
    assert server_args.RING_CAPABLE_ATTENTION_BACKENDS.count("wavepair_fp8") == 1
    assert [str(member) for member in AttentionBackendEnum][-2:] == ["wavepair", "wavepair_fp8"]
    assert type(layer("TORCH_SDPA").attn_impl).__name__ == "SDPAImpl"


@pytest.mark.parametrize("causal", [False, True])
def test_the_scale_and_the_mask_are_passed_on(served_by, causal):
    q, k, v = normal_inputs(40, 40, heads=2, kv_heads=1)
    attention, into = layer(causal=causal, num_kv_heads=1), torch.empty(1, 40, 3, 128).bfloat16()
    with set_forward_context(0, None), served_by(hip=2):
        out = attention(q, k, v)
        assert attention.attn_impl.forward_into(q, k, v, into[:, :, 1:], None)
    assert relative_error(out, reference.attention(q, k, v, SCALE, causal)[0]) < BF16_ROUNDING
    assert torch.equal(into[:, :, 1:], out)


def test_masked_keys_reach_no_output():
    q, k, _ = normal_inputs(16, 16, heads=2)
    seen = torch.arange(16)[None] < 13
    v = torch.where(seen, 1, 100)[..., None, None].expand_as(k).bfloat16()
    with set_forward_context(0, None):
        out = layer()(torch.zeros_like(q), k, v, attn_mask=seen)
    torch.testing.assert_close(out, torch.ones_like(out))


@pytest.mark.parametrize("lengths", [[50], [20, 30]])
def test_packed_sequences_stay_apart(served_by, lengths):
    q, k, v = normal_inputs(50, 50, heads=2)
    bounds = {"cu_seqlens": starts(lengths), "cu_seqlens_host": tuple(starts(lengths).tolist())}
    with served_by(hip=1):
        out = layer().attn_impl.forward_varlen(q[0], k[0], v[0], max_seqlen=lengths[0], **bounds)
    parts = zip(*(x.split(lengths, 1) for x in (q, k, v)), strict=True)
    exact = torch.cat([reference.attention(*part, SCALE)[0][0] for part in parts])
    assert relative_error(out, exact) < BF16_ROUNDING


@pytest.mark.parametrize(
    ("setting", "options", "expected"),
    [
        ("", {}, "888"),
        ("first_steps=1,last_steps=1", {}, "-8-"),
        ("layer=7", {"prefix": "blocks.7.attn1.impl"}, "---"),
        ("layer=7,cross", {"prefix": "blocks.17.attn1.impl"}, "888"),
        ("layer=7", {"prefix": ".impl", "is_cross_attention": True}, "---"),  # as Wan names it
        ("cross", {"is_cross_attention": True}, "---"),
    ],
)
def test_chosen_calls_stay_in_16_bits(monkeypatch, precisions, setting, options, expected):
    monkeypatch.delenv("WAVEPAIR_SIMULATE")
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", setting)
    impl = type(layer("WAVEPAIR_FP8").attn_impl)(2, 128, SCALE, **options)
    for step in range(3):
        with set_forward_context(step, None, SimpleNamespace(timesteps=torch.ones(3))):
            impl.forward(*normal_inputs(4, 4))
    assert precisions() == expected


def test_a_ring_of_two_processes_matches_one():
    q, k, v = normal_inputs(128, 128, heads=2)
    impl = layer().attn_impl
    whole, unpadded = impl.forward(q, k, v), impl.forward(q, k[:, :100], v[:, :100])
    dense, packed, calls = zip(*ranks.run(2, ring_rank), strict=True)
    assert calls == ({"hip": 4}, {"hip": 4})
    assert relative_error(torch.cat(dense, 1), whole) < BF16_ROUNDING
    assert relative_error(torch.cat(packed), unpadded[0]) < BF16_ROUNDING


def ring_rank():
    """SGLang's launcher refuses a ring on CPUs, so this calls its two ring loops itself."""
    rank = torch.distributed.get_rank()
    usp.get_sp_group = lambda: SimpleNamespace(ring_group=torch.distributed.group.WORLD)
    usp.get_ring_ctx = lambda: (2, rank)
    q, k, v = (x.chunk(2, 1)[rank] for x in normal_inputs(128, 128, heads=2))
    impl = layer().attn_impl
    dense = usp.ring_attn(q, k, v, impl)
    packed = usp._ring_attention_varlen(
        q[0], k[0], v[0], attn_impl=impl, real_seq_len=100, ring_ws=2
    )
    return dense, packed, wavepair.stats()
