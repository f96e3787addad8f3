"""Our backend inside SGLang diffusion's real attention layers and ring."""

import inspect
import os
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from aiter.ops import mha
from sglang.multimodal_gen.runtime import platforms
from sglang.multimodal_gen.runtime.breakable_cuda_graph.replay_token import replay_token_scope
from sglang.multimodal_gen.runtime.layers import usp
from sglang.multimodal_gen.runtime.layers.attention import LocalAttention, USPAttention, selector
from sglang.multimodal_gen.runtime.layers.attention import layer as attention_layers
from sglang.multimodal_gen.runtime.managers.forward_context import set_forward_context
from sglang.multimodal_gen.runtime.platforms import AttentionBackendEnum
from sglang.multimodal_gen.runtime.platforms.plugins import apply_plugin_hooks
from sglang.multimodal_gen.runtime.platforms.rocm import RocmPlatform
from sglang.multimodal_gen.runtime.server_args import server_args

import wavepair
from tests.plugins import ranks
from tests.plugins.batches import starts
from tests.support import reference
from tests.support.reference import normal_inputs, relative_error
from wavepair.plugins import integration, sglang_diffusion
from wavepair.plugins.sglang_diffusion import backend

BF16_ROUNDING = 4e-3
SCALE = 0.11


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    backend._built.clear()
    backend._named.clear()
    backend._unreported_layers.clear()


@pytest.fixture
def rocm(monkeypatch, faster_aiter):
    """SGLang chooses backends as on an MI300X, from the default that it gives its arguments."""
    apply_plugin_hooks()
    platform = type(platforms.current_platform.get_attn_backend_cls_str.__self__())
    monkeypatch.setattr(platform, "get_attn_backend_cls_str", RocmPlatform.get_attn_backend_cls_str)
    for fact, value in (("is_rocm", True), ("is_gfx1151", False)):
        monkeypatch.setattr(platform, fact, lambda self, value=value: value, raising=False)
    arguments = SimpleNamespace(attention_backend=None)
    server_args.ServerArgs._set_default_attention_backend(arguments)
    monkeypatch.setattr(selector, "get_global_server_args", lambda: arguments)
    forget = selector._cached_get_attn_backend.__wrapped__.cache_clear
    forget()
    mha.calls.clear()
    yield
    forget()


def layer(name="WAVEPAIR", dim=128, scale=SCALE, dtype=torch.bfloat16, **options):
    """Without a name, the layer that a launch without our flag gets."""
    apply_plugin_hooks()
    with selector.global_force_attn_backend_context_manager(name and AttentionBackendEnum[name]):
        return LocalAttention(2, dim, softmax_scale=scale, compute_dtype=dtype, **options)


def supporting(*names):
    return {"supported_attention_backends": {AttentionBackendEnum[name] for name in names}}


@pytest.mark.parametrize(
    ("options", "stock"),
    [
        pytest.param(supporting("FA", "AITER", "TORCH_SDPA"), "AITerImpl", id="Wan, FLUX"),
        pytest.param({"dim": 64}, "AITerImpl", id="LTX-2 audio"),
        pytest.param({"is_cross_attention": True}, "AITerImpl", id="cross-attention"),
        pytest.param(supporting("FA", "TORCH_SDPA") | {"causal": True}, "SDPAImpl", id="Llama"),
        pytest.param(supporting("TORCH_SDPA") | {"dim": 512}, "SDPAImpl", id="a VAE"),
        pytest.param(
            supporting("FA", "TORCH_SDPA") | {"dtype": torch.float32}, "SDPAImpl", id="CLIP"
        ),
        pytest.param({"window_size": (64, 0)}, "AITerImpl", id="a window"),
    ],
)
def test_every_layer_falls_back_to_what_sglang_would_have_built(rocm, options, stock):
    assert type(layer(None, **options).attn_impl).__name__ == stock
    assert type(layer(**options).attn_impl.stock).__name__ == stock


def aiter_calls():
    calls = [
        (name, {k: v for k, v in x.items() if not torch.is_tensor(v)}) for name, x in mha.calls
    ]
    mha.calls.clear()
    return calls


@pytest.mark.parametrize(
    ("path", "shape", "scale"),
    [
        pytest.param("aiter", (1, 40, 2, 128), SCALE, id="the off switch"),
        pytest.param("", (1, 40, 2, 320), None, id="another head dim"),
        pytest.param("", (1, 130, 2, 128), None, id="AITER is faster"),
    ],
)
def test_a_call_that_is_handed_back_is_the_stock_call(
    rocm, monkeypatch, served_by, path, shape, scale
):
    monkeypatch.setenv("WAVEPAIR_PATH", path)
    q, k, v = normal_inputs(shape[1], shape[1], heads=2, dim=shape[3])
    bounds = {"cu_seqlens": starts([shape[1]]), "max_seqlen": shape[1]}
    results = []
    for name in (None, "WAVEPAIR"):
        attention = layer(name, dim=shape[3], scale=scale)
        with set_forward_context(0, None), served_by(**{"framework": 2} if name else {}):
            outputs = attention(q, k, v), attention.attn_impl.forward_varlen(*(q[0],) * 3, **bounds)
        results.append((outputs, aiter_calls()))
    (stock, stock_calls), (ours, our_calls) = results
    assert all(map(torch.equal, ours, stock))
    assert our_calls == stock_calls and our_calls[0][1]["how_v3_bf16_cvt"] == 2


def test_we_are_weighed_against_aiter_rounding_toward_zero_and_round_to_nearest(
    rocm, faster_aiter, served_by, calls
):
    with served_by(hip=1, framework=1):
        for tokens in (40, 130):
            layer().attn_impl.forward(*normal_inputs(tokens, tokens, heads=2))
    assert faster_aiter == {"rtz"} and [call.rounding for call in calls] == ["rtne"]


def test_16_bits_give_way_to_the_fp8_kernel_that_sglang_was_asked_for(rocm, monkeypatch, served_by):
    module, inputs = (
        sys.modules[type(layer(None).attn_impl).__module__],
        normal_inputs(9, 9, heads=2),
    )
    monkeypatch.setattr(module, "_use_fp8_attn", True)
    monkeypatch.setattr(module, "USE_AITER_GFX95", True)
    monkeypatch.setattr(module.AITerImpl, "forward", lambda *arguments: "SGLang's")
    with served_by(framework=1):
        assert layer().attn_impl.forward(*inputs) == "SGLang's"
    with served_by(hip=2):
        layer().attn_impl.forward(*inputs, return_softmax_lse=True)  # which SGLang's FP8 lacks
        layer("WAVEPAIR_FP8").attn_impl.forward(*inputs)


@pytest.mark.parametrize(("enabled", "speedups"), [(False, [1, 1.09]), (True, [1.09, 1.09])])
def test_we_are_weighed_against_aiters_v4_where_sglang_runs_it(
    rocm, monkeypatch, enabled, speedups
):
    module, asked = sys.modules[type(layer(None).attn_impl).__module__], []
    if not hasattr(module, "_MHA_V4"):
        pytest.skip("SGLang 0.5.23 does not call it")
    monkeypatch.setattr(module, "_MHA_V4", object())
    monkeypatch.setattr(module, "_ROCM_MHA_V4_ENABLED", enabled)
    monkeypatch.setattr(integration, "attend", lambda to, q, *_: asked.append(to.speedup) or q)
    impl, (q, k, v) = layer().attn_impl, normal_inputs(9, 9, heads=2)
    impl.forward(q, k, v)
    impl.forward_varlen(q[0], k[0], v[0], cu_seqlens=None, max_seqlen=9, cu_seqlens_host=(0, 9))
    assert asked == speedups


def test_the_fallback_keeps_a_scale_that_sglangs_own_call_drops(rocm, no_kernel, served_by):
    q, k, v = normal_inputs(9, 9, heads=2, dim=64)
    with set_forward_context(0, None), served_by(framework=1):
        out = layer(dim=64, scale=0.5)(q, k, v)
    assert relative_error(out, reference.attention(q, k, v, 0.5)[0]) < BF16_ROUNDING
    assert aiter_calls()[0][1]["how_v3_bf16_cvt"] == 2


@pytest.mark.parametrize(("name", "precision"), integration.PRECISION_OF.items())
def test_each_name_asks_for_its_precision(monkeypatch, calls, name, precision):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    layer(name.upper()).attn_impl.forward(*normal_inputs(9, 9, heads=2))
    assert [call.precision.name for call in calls] == [precision]


def test_registering_twice_adds_each_name_once():
    apply_plugin_hooks()
    sglang_diffusion.register()
    assert server_args.RING_CAPABLE_ATTENTION_BACKENDS.count("wavepair_fp8") == 1
    names = [str(member) for member in AttentionBackendEnum if "wavepair" in str(member)]
    assert names == list(integration.PRECISION_OF)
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


@pytest.fixture
def one_rank(monkeypatch):
    for degree in ("sequence_parallel", "ring_parallel", "ulysses_parallel"):
        monkeypatch.setattr(attention_layers, f"get_{degree}_world_size", lambda: 1)
    monkeypatch.setattr(attention_layers, "_resolve_sp_attention_mode", lambda **_: ("ulysses", 0))
    monkeypatch.setattr(attention_layers, "get_compute_dtype", lambda: torch.bfloat16)


def ours(kind, **options):
    apply_plugin_hooks()
    with selector.global_force_attn_backend_context_manager(AttentionBackendEnum.WAVEPAIR):
        return kind(2, 128, **options)


@pytest.fixture(params=[LocalAttention, USPAttention])
def masked_call(request, one_rank):
    attention = ours(request.param)
    q, k, _ = normal_inputs(16, 16, heads=2)
    seen = torch.arange(16)[None] < 13
    v = torch.where(seen, 1, 100)[..., None, None].expand_as(k).bfloat16()
    with set_forward_context(0, None):
        yield lambda mask_as: attention(torch.zeros_like(q), k, v, attn_mask=mask_as(seen))


def biased(seen):
    return seen.float().log() + 1


@pytest.mark.parametrize(
    ("mask_as", "setting", "path"),
    [
        (lambda seen: seen, "", "hip"),
        (lambda seen: seen.long(), "", "hip"),
        (lambda seen: seen.float().log(), "", "hip"),
        (lambda seen: seen[:, None].repeat(1, 16, 1), "", "hip"),
        (biased, "", "framework"),
        (lambda seen: seen, "aiter", "framework"),
    ],
)
def test_a_masked_call_is_right_and_counted(
    monkeypatch, served_by, masked_call, mask_as, setting, path
):
    monkeypatch.setenv("WAVEPAIR_PATH", setting)
    with served_by(**{path: 1}):
        out = masked_call(mask_as)
    torch.testing.assert_close(out, torch.ones_like(out))


def test_a_masked_call_that_is_handed_back_keeps_its_mask(no_kernel, served_by, masked_call):
    with served_by(framework=1):
        out = masked_call(lambda seen: seen)
    torch.testing.assert_close(out, torch.ones_like(out))


def test_a_breakable_graph_replays_our_code_and_trusts_no_masks_values(served_by, one_rank):
    attention, (q, k, v) = ours(LocalAttention), normal_inputs(16, 16, heads=2)
    replayed = inspect.getclosurevars(LocalAttention.forward).nonlocals["forward_method"]
    seen = torch.arange(16)[None] < 13
    with set_forward_context(0, None), replay_token_scope(), served_by(hip=1, framework=1):
        outputs = [replayed(attention, q, k, v, mask) for mask in (seen, seen.float().log())]
    exact = reference.attention(q, k, v, key_mask=seen)[0]
    assert max(relative_error(out, exact) for out in outputs) < BF16_ROUNDING


def test_strict_mode_refuses_a_mask_that_is_not_padding(monkeypatch, masked_call):
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    with pytest.raises(wavepair.UnsupportedCallError, match="attn_mask"):
        masked_call(biased)


@pytest.mark.slow
def test_a_compiled_layer_still_chooses_and_counts(rocm, monkeypatch, served_by):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    compiled = torch.compile(layer(scale=None), fullgraph=True, dynamic=True, backend="aot_eager")
    masked = {"attn_mask": torch.ones(1, 40, dtype=torch.bool)}
    for tokens, options, path in (
        (40, {}, "hip"),
        (130, {}, "framework"),
        (40, masked, "hip"),
        (40, {"attn_mask": torch.ones(1, 40)}, "framework"),
    ):
        q, k, v = normal_inputs(tokens, tokens, heads=2)
        with set_forward_context(0, None), served_by(**{path: 2}):
            outputs = [compiled(q, k, v, **options) for _ in range(2)]
        assert relative_error(outputs[1], reference.attention(q, k, v)[0]) < BF16_ROUNDING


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
def test_chosen_calls_stay_in_16_bits(monkeypatch, setting, options, expected):
    asked = []
    monkeypatch.setattr(integration, "attend", lambda *call: asked.append(call[-1]["precision"]))
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", setting)
    impl = type(layer("WAVEPAIR_FP8").attn_impl)(2, 128, SCALE, **options)
    for step in range(3):
        with set_forward_context(step, None, SimpleNamespace(timesteps=torch.ones(3))):
            impl.forward(*normal_inputs(4, 4))
    assert "".join("8" if x == "fp8" else "-" for x in asked) == expected


@pytest.mark.parametrize(
    ("setting", "expected"),
    [  # at each of five steps, two blocks of self- then cross-attention. "s" is sparse
        ("", "---- --s- --s- --s- --s-"),
        ("last_steps=2,cross", "s-s- s-s- s-s- ---- ----"),
    ],
)
@pytest.mark.parametrize("prefix", ["blocks.{}.attn1", ""], ids=["numbered", "as in FLUX"])
def test_chosen_calls_stay_dense(monkeypatch, one_rank, calls, sites, setting, expected, prefix):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    monkeypatch.setenv("WAVEPAIR_DENSITY", "0.25")
    monkeypatch.setenv("WAVEPAIR_KEEP_DENSE", setting)
    kinds = [{"prefix": prefix.format(n)} for n in range(2)]
    cross = {"is_cross_attention": True}
    layers = [ours(USPAttention, **each) for kind in kinds for each in (kind, cross)]
    for step in range(5):
        with set_forward_context(step, None, SimpleNamespace(timesteps=torch.ones(5))):
            for attention in layers:
                attention(*normal_inputs(4, 4, heads=2))
    assert "".join("s" if call.sparse else "-" for call in calls) == expected.replace(" ", "")
    assert len({site.layer for site in sites}) == 4
    assert sites[-2] == (prefix.format(1) or "attention_2x128.1", False, (4, 5))


@pytest.mark.parametrize(
    ("tokens", "options", "video"),
    [
        (40, {"num_replicated_prefix": 7}, 33),
        (40, {"num_replicated_suffix": 9, "attn_mask": torch.arange(40)[None] < 35}, 31),
        (1100, {}, 1100 - 2 * 512),
    ],
)
def test_a_joint_model_attends_sparsely_only_from_video_to_video(
    monkeypatch, one_rank, calls, tokens, options, video
):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    monkeypatch.setenv("WAVEPAIR_DENSITY", "0.25")
    monkeypatch.setenv("WAVEPAIR_KEEP_DENSE", "none")
    with set_forward_context(0, None):
        ours(USPAttention)(*normal_inputs(tokens, tokens, heads=2), **options)
    assert [(call.seqlen_q, call.seqlen_k, call.density) for call in calls] == [
        (video, video, 0.25),
        (video, tokens - video, 1),
        (tokens - video, tokens, 1),
    ]


def test_a_prompt_longer_than_usual_is_spared_whole(monkeypatch, one_rank, calls):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    monkeypatch.setenv("WAVEPAIR_DENSITY", "0.25")
    monkeypatch.setenv("WAVEPAIR_KEEP_DENSE", "none")
    prompts = SimpleNamespace(prompt_embeds=[torch.empty(1, 600, 1), torch.empty(1, 768)])
    with set_forward_context(0, None, prompts):
        ours(USPAttention)(*normal_inputs(1300, 1300, heads=2))
    assert (calls[0].seqlen_k, calls[0].density) == (1300 - 2 * 600, 0.25)


def test_a_few_cross_attention_layers_do_not_hide_that_a_model_is_joint(
    monkeypatch, one_rank, calls
):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    monkeypatch.setenv("WAVEPAIR_DENSITY", "0.25")
    monkeypatch.setenv("WAVEPAIR_KEEP_DENSE", "none")
    layers = [ours(USPAttention, is_cross_attention=n == 3) for n in range(4)]
    with set_forward_context(0, None):
        layers[0](*normal_inputs(1100, 1100, heads=2))
    assert (calls[0].seqlen_k, calls[0].density) == (1100 - 2 * 512, 0.25)


def test_the_log_says_that_a_padded_sequence_stays_dense(monkeypatch, caplog, served_by):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    monkeypatch.setenv("WAVEPAIR_DENSITY", "0.25")
    monkeypatch.setenv("WAVEPAIR_KEEP_DENSE", "none")
    bounds = {"cu_seqlens": starts([30, 2]), "max_seqlen": 30, "cu_seqlens_host": (0, 30, 32)}
    with served_by(torch=1):
        layer().attn_impl.forward_varlen(*(x[0] for x in normal_inputs(32, 32, heads=2)), **bounds)
    assert "padded sequences stay dense" in caplog.text


def test_a_second_transformers_layers_have_names_of_their_own(sites):
    for _ in range(2):
        layer(prefix="blocks.3.attn1").attn_impl.forward(*normal_inputs(4, 4, heads=2))
    assert [site.layer for site in sites] == ["blocks.3.attn1", "#2.blocks.3.attn1"]


def test_a_ring_refuses_a_density_by_name(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_DENSITY", "0.25")
    impl, tensors = layer(prefix="blocks.1").attn_impl, normal_inputs(4, 4, heads=2)
    with pytest.raises(ValueError, match="ring attention"):
        impl.forward(*tensors, return_softmax_lse=True)
    with pytest.raises(ValueError, match="ring attention"):
        impl.forward_ring_kv_chunk(*(x[0] for x in tensors))


def test_a_setting_that_keeps_nothing_is_reported(monkeypatch, caplog):
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", "layer=1,layer=56,cross")
    layers = [layer("WAVEPAIR_FP8", prefix=f"blocks.{index}.attn1") for index in range(2)]
    layers[0].attn_impl.forward(*normal_inputs(4, 4))
    assert "layer=56 goes past the last layer, which is 1" in caplog.text
    assert "cross matches nothing" in caplog.text and "layer=1 " not in caplog.text


@pytest.mark.slow
def test_a_ring_of_two_processes_matches_one():
    q, k, v = normal_inputs(128, 128, heads=2)
    impl = layer().attn_impl
    whole, unpadded = impl.forward(q, k, v), impl.forward(q, k[:, :100], v[:, :100])
    dense, packed, calls, masked, sparse = zip(*ranks.run(2, ring_rank), strict=True)
    assert calls == ({"hip": 4}, {"hip": 4})
    assert relative_error(torch.cat(dense, 1), whole) < BF16_ROUNDING
    assert relative_error(torch.cat(packed), unpadded[0]) < BF16_ROUNDING
    for cases in zip(*masked, strict=True):  # each kind of padding, by ring and by Ulysses
        outputs, calls = zip(*cases, strict=True)
        assert calls == ({"hip": 1},) * 2
        assert relative_error(torch.cat(outputs, 1)[:, :100], unpadded[:, :100]) < BF16_ROUNDING
    *tensors, seen = video_and_sharded_text()
    exact = reference.attention(*tensors, SCALE, key_mask=seen)[0]
    for cases in zip(*sparse, strict=True):
        outputs, calls = zip(*cases, strict=True)
        assert calls == ({"torch": 3, "sparse": 1},) * 2
        assert relative_error(torch.cat(outputs, 1)[:, :-3], exact[:, :-3]) < 2 * BF16_ROUNDING


def video_and_sharded_text():
    """Each rank's 700 tokens start with text. Video keys are alike, so any density is exact."""
    q, k, v = normal_inputs(1400, 1400, heads=2)
    is_video = torch.arange(1400) % 700 >= 200
    k[:, is_video] = k[:, is_video][:, :1] / 4
    return q, k, v, torch.arange(1400)[None] < 1397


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
    calls = wavepair.stats()
    seen = torch.arange(128)[None] < 100
    kinds = (2, "mask"), (2, "span"), (1, "mask"), (1, "span"), (1, "additive")
    masked = [masked_shard(*kind, *normal_inputs(128, 128, heads=2), seen) for kind in kinds]
    os.environ.update(WAVEPAIR_PATH="torch", WAVEPAIR_DENSITY="0.25", WAVEPAIR_KEEP_DENSE="none")
    sparse = [masked_shard(1, kind, *video_and_sharded_text()) for kind in ("mask", "span")]
    return dense, packed, calls, masked, sparse


def masked_shard(ring, padding_as, *tensors):
    rank, before = torch.distributed.get_rank(), Counter(wavepair.stats())
    q, k, v, own = (x.chunk(2, 1)[rank] for x in tensors)

    def gathered(x, dim):
        parts = [torch.empty_like(x), torch.empty_like(x)]
        torch.distributed.all_gather(parts, x)
        return torch.cat(parts, dim)

    vars(attention_layers).update(
        get_sequence_parallel_world_size=lambda: 2,
        get_ring_parallel_world_size=lambda: ring,
        get_ulysses_parallel_world_size=lambda: 2 // ring,
        get_compute_dtype=lambda: torch.bfloat16,
        _resolve_sp_attention_mode=lambda **_: ("ulysses", False),
        sequence_model_parallel_all_gather=gathered,
        _ipc_input_a2a_qkv=lambda *_: None,
        _usp_input_all_to_all_qkv=lambda *qkv: [
            gathered(x.contiguous(), 1)[:, :, [rank]] for x in qkv
        ],
        _usp_output_all_to_all=lambda x, head_dim: gathered(x.contiguous(), 2).chunk(2, 1)[rank],
    )
    span = {"pad_start": int(tensors[-1].sum()), "pad_end": tensors[-1].numel()}
    padding = {
        "mask": {"attn_mask": own},
        "additive": {"attn_mask": own.float().log()},
        "span": {"attn_mask_meta": span | {"local_pad": int((~own).sum())}},
    }
    with set_forward_context(0, None):
        out = ours(USPAttention, softmax_scale=SCALE)(q, k, v, **padding[padding_as])
    return out, dict(Counter(wavepair.stats()) - before)
