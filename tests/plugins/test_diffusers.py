"""The diffusers plugin, in the real package."""

import copy
import os
import re
import subprocess
import sys
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from diffusers import (
    ContextParallelConfig,
    FluxControlNetModel,
    FluxTransformer2DModel,
    LTXVideoTransformer3DModel,
    UniPCMultistepScheduler,
    WanPipeline,
)
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn

import wavepair
from examples import activations, small_wan
from tests.plugins import ranks
from tests.support import reference
from tests.support.activations import real_activations
from tests.support.reference import normal_inputs, relative_error
from wavepair.api import guard
from wavepair.plugins import integration
from wavepair.plugins.diffusers import enable

BF16_ROUNDING = 4e-3
SPARSE_SHAPE = {"frames": 4, "size": 24, "text_tokens": 8}


@pytest.fixture
def gfx942(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")


@torch.no_grad()
def step(model, **shape):
    inputs = small_wan.inputs(**{"frames": 2, "size": 12} | shape)
    return model(**{name: x.to(model.dtype) for name, x in inputs.items()}, return_dict=False)[0]


def both(*tensors, **options):
    """Ours, and diffusers' own in float64."""
    ours = dispatch_attention_fn(*tensors, backend="wavepair", **options)
    if (mask := options.get("attn_mask")) is not None and mask.is_floating_point():
        options["attn_mask"] = mask.double()
    return ours, dispatch_attention_fn(*(x.double() for x in tensors), backend="native", **options)


@pytest.mark.parametrize(("name", "precision"), integration.PRECISION_OF.items())
def test_each_precision_has_a_backend(monkeypatch, calls, name, precision):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    enable(model := small_wan.transformer(), precision)
    assert set(backends(model).values()) == {name}
    dispatch_attention_fn(*normal_inputs(9, 9), backend=name)
    assert [call.precision.name for call in calls] == [precision]


def test_a_backend_that_the_user_sets_later_is_not_overruled(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", "layer=0")
    enable(model := small_wan.transformer(), "int8")
    for block in model.blocks:
        block.attn1.set_attention_backend("wavepair")
        block.attn2.set_attention_backend("wavepair")
    step(model)
    assert set(backends(model).values()) == {"wavepair"}


def test_wan_runs_on_the_hip_kernel_until_reset(gfx942, served_by):
    model, other = small_wan.transformer().bfloat16(), small_wan.transformer().bfloat16()
    enable(model)
    with served_by(hip=4):
        ours = step(model)
    model.reset_attention_backend()
    with served_by():
        stock = step(model)
        step(other)
    exact = step(other.double())
    assert relative_error(ours, exact) < 1.25 * relative_error(stock, exact)


@pytest.mark.parametrize(
    ("shape", "options", "path"),
    [
        ({}, {"scale": 0.3}, "hip"),
        ({"len_k": 40}, {"is_causal": True}, "hip"),
        ({}, {"is_causal": True}, "framework"),
        ({"kv_heads": 1}, {"enable_gqa": True}, "hip"),
        ({}, {"attn_mask": torch.linspace(-4, 4, 70).bfloat16().expand(40, 70)}, "framework"),
        ({}, {"attn_mask": torch.ones(40, 70, dtype=torch.bool).triu()}, "framework"),
    ],
)
def test_no_argument_is_dropped(gfx942, served_by, shape, options, path):
    with served_by(**{path: 1}):
        ours, exact = both(*normal_inputs(**{"len_q": 40, "len_k": 70} | shape, heads=2), **options)
    assert relative_error(ours, exact) < BF16_ROUNDING


def test_two_latents_share_one_prompt(gfx942, served_by):
    model, inputs = small_wan.transformer(layers=1).bfloat16(), small_wan.inputs(1, 8, 9)
    inputs = {name: x.bfloat16() for name, x in inputs.items()}
    inputs["hidden_states"] = torch.cat([inputs["hidden_states"], -inputs["hidden_states"]])
    with torch.no_grad():
        stock = model(**inputs).sample
        enable(model)
        with served_by(hip=2):
            assert relative_error(model(**inputs).sample, stock) < 3 * BF16_ROUNDING


@pytest.mark.parametrize(
    "shapes",  # of q, k and v, as (batch, heads)
    [
        ((1, 2), (2, 2), (2, 2)),
        ((2, 2), (1, 2), (2, 2)),
        ((2, 1), (2, 2), (1, 2)),
        ((1, 2), (1, 1), (1, 2)),
    ],
)
def test_inputs_broadcast_as_in_sdpa(gfx942, served_by, shapes):
    tensors = normal_inputs(5, 9, batch=2, heads=2)
    with served_by(hip=1):
        ours, exact = both(*(x[:b, :, :h] for x, (b, h) in zip(tensors, shapes, strict=True)))
    assert ours.shape == exact.shape and relative_error(ours, exact) < BF16_ROUNDING


@pytest.mark.parametrize(("path", "dim"), [("aiter", 128), ("", 320)], ids=["off", "not ours"])
@pytest.mark.parametrize("mask", [None, torch.arange(9)[None] < 7], ids=["plain", "masked"])
def test_a_call_that_is_handed_back_is_the_stock_call(
    gfx942, monkeypatch, served_by, path, dim, mask
):
    monkeypatch.setenv("WAVEPAIR_PATH", path)
    tensors, options = normal_inputs(5, 9, heads=2, dim=dim), {"attn_mask": mask, "scale": 0.3}
    with served_by(framework=1):
        ours = dispatch_attention_fn(*tensors, backend="wavepair", **options)
    assert torch.equal(ours, dispatch_attention_fn(*tensors, **options))


def test_dropout_and_the_lse_are_passed_on():
    q, k, v = normal_inputs(5, 9, heads=2)
    assert relative_error(*both(q, k, v, dropout_p=0.5)) > 0.1
    asked = {"attention_kwargs": {"return_lse": True}, "backend": "wavepair"}
    _, lse = dispatch_attention_fn(torch.zeros_like(q), k, v, **asked)
    torch.testing.assert_close(lse, torch.full((1, 5, 2), 9.0).log())


@pytest.mark.parametrize(
    ("mask_as", "path"),
    [
        (lambda seen: seen, "hip"),
        (lambda seen: seen[:, None, None], "hip"),
        (lambda seen: seen[:, None, None].bfloat16().log(), "hip"),
        (lambda seen: seen[:, None, None].repeat(1, 1, 3, 1), "hip"),
        (lambda seen: seen[:, None, None].bfloat16().log() + 1, "framework"),
    ],
)
def test_masked_keys_reach_no_output(gfx942, served_by, mask_as, path):
    seen = torch.ones(2, 16, dtype=torch.bool)
    seen[0, 13:] = seen[1, [0, 4, 9]] = False
    q, k, _ = normal_inputs(3, 16, batch=2)
    v = torch.where(seen, 1, 100)[..., None, None].expand_as(k).bfloat16()
    with served_by(**{path: 1}):
        out, _ = both(torch.zeros_like(q), k, v, attn_mask=mask_as(seen))
    torch.testing.assert_close(out, torch.ones_like(out))


def test_a_forced_path_is_never_left_to_the_framework(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    with pytest.raises(wavepair.UnsupportedCallError, match="attn_mask"):
        both(*normal_inputs(4, 4), attn_mask=torch.eye(4))


def test_autocast_casts_as_it_would_for_sdpa(gfx942, served_by):
    q, k, v = normal_inputs(9, 9)
    with torch.autocast("cpu", torch.bfloat16), served_by(hip=1):
        dispatch_attention_fn(q.float(), k.float(), v, backend="wavepair")


@pytest.mark.slow
def test_a_compiled_model_has_no_graph_break(gfx942, served_by):
    model = small_wan.transformer(layers=1).bfloat16()
    enable(model)
    eager = step(model)
    model.compile(fullgraph=True, backend="eager")
    with served_by(hip=2):
        torch.testing.assert_close(step(model), eager)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "mask", "compiler"),
    [(128, torch.zeros(5, 9).bfloat16(), "inductor"), (320, None, "aot_eager")],
    ids=["a float mask", "another head dim"],
)
def test_a_compiled_call_that_is_handed_back_is_counted_and_refused_in_strict_mode(
    gfx942, monkeypatch, served_by, dim, mask, compiler
):
    backend = AttentionBackendName("wavepair")
    q, k, v = (x.requires_grad_() for x in normal_inputs(5, 9, heads=2, dim=dim))

    @torch.compile(fullgraph=True, backend=compiler)
    def attend():
        return dispatch_attention_fn(q, k, v, mask, backend=backend)

    with served_by(framework=3):
        outputs = [attend() for _ in range(3)]
    torch.testing.assert_close(outputs[2], dispatch_attention_fn(q, k, v, mask))
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    with pytest.raises(wavepair.UnsupportedCallError):
        attend()


def test_bad_arguments_are_named(monkeypatch):
    with pytest.raises(ValueError, match="precision"):
        enable(small_wan.transformer(), "int4")
    for density in (0, 1.5, "half"):
        with pytest.raises(ValueError, match=r"density must be a number in \(0, 1\]"):
            enable(small_wan.transformer(), density=density)
    with pytest.raises(ValueError, match="Linear has no attention layer"):
        enable(torch.nn.Linear(1, 1))
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", "last_steps=1")
    with pytest.raises(ValueError, match="whole pipeline"):
        enable(small_wan.transformer(), "fp8")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [  # steps of two blocks, each self- then cross-attention
        ("", "8888 8888 8888"),
        ("cross", "8-8- 8-8- 8-8-"),
        ("layer=1", "88-- 88-- 88--"),
        ("first_steps=1", "---- 8888 8888"),
        ("last_steps=1,layer=0", "--88 --88 ----"),
    ],
)
def test_chosen_calls_stay_in_16_bits(monkeypatch, caplog, setting, expected):
    asked = []
    monkeypatch.setattr(integration, "attend", lambda *call: asked.append(call[-1]["precision"]))
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", setting)
    enable(pipeline := wan_pipeline(), "fp8")
    for _ in range(2):  # the second video starts from step 0 again
        generate(pipeline)
    assert "".join("8" if x == "fp8" else "-" for x in asked) == expected.replace(" ", "") * 2
    assert "WAVEPAIR_KEEP_16BIT" not in caplog.text


def wan_pipeline():
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    return WanPipeline(None, None, None, scheduler, small_wan.transformer())


def generate(pipeline, steps=3):
    pipeline(
        prompt_embeds=small_wan.inputs()["encoder_hidden_states"],
        height=32,
        width=32,
        num_frames=1,
        output_type="latent",
        num_inference_steps=steps,
        guidance_scale=1,
    )


@pytest.mark.parametrize(
    ("setting", "expected"),
    [  # "s" is sparse
        ("", "---- ---- --s- --s- --s- --s-"),  # a fifth of six steps is rounded up
        ("none", "ssss ssss ssss ssss ssss ssss"),
        ("layer=1,last_steps=50%", "ss-- ss-- ss-- ---- ---- ----"),
    ],
)
@pytest.mark.parametrize("by_variable", [False, True])
def test_chosen_calls_stay_dense(monkeypatch, caplog, setting, expected, by_variable):
    asked = []
    monkeypatch.setattr(integration, "attend", lambda *call: asked.append(call[-1]["density"]))
    monkeypatch.setenv("WAVEPAIR_KEEP_DENSE", setting)
    monkeypatch.setenv("WAVEPAIR_DENSITY", "0.25" if by_variable else "0.5")
    enable(pipeline := wan_pipeline(), density=None if by_variable else 0.25)
    generate(pipeline, 6)
    assert "".join({0.25: "s", 1: "-"}[x] for x in asked) == expected.replace(" ", "")
    assert "WAVEPAIR_KEEP_DENSE" not in caplog.text


@pytest.mark.slow
def test_a_block_that_is_compiled_whole_follows_the_steps(monkeypatch, calls):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    enable(pipeline := wan_pipeline(), density=0.25)
    pipeline.transformer.blocks[1].compile(fullgraph=True, backend="eager")
    generate(pipeline)
    assert "".join("s" if call.sparse else "-" for call in calls) == "------s---s-"


def test_a_copy_of_a_transformer_leaves_its_pipeline_behind(gfx942, served_by):
    enable(pipeline := wan_pipeline())
    other = copy.deepcopy(pipeline.transformer, copied := {})
    assert id(pipeline) not in copied
    with served_by(hip=4):
        step(other.bfloat16())


def test_a_model_inherits_no_verdict_on_an_earlier_ones_layers(monkeypatch):
    monkeypatch.setattr(guard, "_demoted", {("blocks.0.attn1", "int8")})
    enable(small_wan.transformer(), "int8")
    assert not guard._demoted


def test_a_model_alone_has_no_steps_to_keep_dense(monkeypatch, caplog, served_by):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    enable(model := small_wan.transformer(), density=0.5)
    assert "even the first steps are sparse" in caplog.text
    with served_by(torch=4, sparse=1):
        step(model)
    monkeypatch.setenv("WAVEPAIR_KEEP_DENSE", "first_steps=1")
    with pytest.raises(ValueError, match="WAVEPAIR_KEEP_DENSE names steps"):
        enable(model, density=0.5)


def test_a_call_too_short_to_gain_stays_dense(gfx942, served_by):
    enable(model := small_wan.transformer().bfloat16(), density=0.25)
    with served_by(hip=4):
        step(model)


def test_each_call_names_its_layer_and_step(monkeypatch, sites):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    enable(pipeline := wan_pipeline())
    generate(pipeline)
    assert sites == [
        (f"transformer.blocks.{block}.attn{kind}", kind == 2, (number, 3))
        for number, block, kind in product(range(3), range(2), (1, 2))
    ]


def flux(kind=FluxTransformer2DModel):
    sizes = {"attention_head_dim": 8, "num_attention_heads": 1, "joint_attention_dim": 8}
    return kind(num_layers=2, num_single_layers=3, pooled_projection_dim=8, **sizes)


def backends(model):
    layers = (x for x in model.named_modules() if hasattr(x[1], "processor"))
    return {name: layer.processor._attention_backend for name, layer in layers}


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("layer=56", "layer=56 goes past the last layer, which is 2"),
        ("layer=0", "layer=0 applies in each of single_transformer_blocks, transformer_blocks"),
        ("cross", "cross matches nothing"),
    ],
)
def test_a_setting_says_what_it_did_not_match(monkeypatch, caplog, setting, said):
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", setting)
    enable(flux(), "fp8")
    assert said in caplog.text


def test_cross_attention_is_found_in_a_model_that_does_not_mark_it(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", "cross")
    sizes = {"num_attention_heads": 1, "attention_head_dim": 8, "cross_attention_dim": 8}
    model = LTXVideoTransformer3DModel(num_layers=1, caption_channels=8, **sizes)
    enable(model, "fp8")
    assert list(backends(model).values()) == ["wavepair_fp8", "wavepair"]


def test_a_pipelines_controlnet_is_enabled_and_what_is_left_is_named(caplog):
    models = {"transformer": flux(), "controlnet": flux(FluxControlNetModel), "prior": flux()}
    enable(SimpleNamespace(components=models))
    assert set(backends(models["controlnet"]).values()) == {"wavepair"}
    assert set(backends(models["prior"]).values()) == {None}
    assert "leaves the prior's FluxAttnProcessor layers" in caplog.text


@pytest.fixture(scope="module")
def two_ranks():
    with mock.patch.dict(os.environ, WAVEPAIR_SIMULATE="gfx942", WAVEPAIR_SELF_CHECK="off"):
        return ranks.run(2, context_parallel_steps)


@pytest.mark.slow
@pytest.mark.xdist_group("diffusers_ranks")
def test_key_padding_holds_under_ring_and_ulysses(two_ranks):
    *tensors, seen = padded_inputs()
    exact = reference.attention(*tensors, key_mask=seen)[0].chunk(2, 1)
    for (_, (outputs, calls), _), own in zip(two_ranks, exact, strict=True):
        assert calls == len(outputs) == 8
        assert max(relative_error(out, own) for out in outputs) < BF16_ROUNDING


@pytest.mark.slow
@pytest.mark.xdist_group("diffusers_ranks")
def test_density_works_under_ulysses_and_is_refused_under_a_ring(monkeypatch, two_ranks):
    """Each rank's heads have a budget of their own, so the result is near one rank's, not equal."""
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    monkeypatch.setenv("WAVEPAIR_KEEP_DENSE", "cross")
    dense = step(model := small_wan.transformer(layers=1).bfloat16(), **SPARSE_SHAPE)
    enable(model, density=0.5)
    alone = relative_error(step(model, **SPARSE_SHAPE), dense)
    for *_, (refusal, (out, sparse_calls)) in two_ranks:
        assert "does not work under ring attention" in refusal and sparse_calls == 1
        assert 0.5 * alone < relative_error(out, dense) < 1.25 * alone


@pytest.mark.slow
@pytest.mark.xdist_group("diffusers_ranks")
def test_two_processes_match_one_under_ring_and_ulysses(gfx942, two_ranks):
    model = small_wan.transformer().bfloat16()
    enable(model)
    alone = step(model, text_tokens=64)
    for results, *_ in two_ranks:
        # A ring attends each rank's keys in turn; cross-attention is never split.
        assert [calls for _, calls in results] == [{"hip": 6}, {"hip": 10}]
        for out, _ in results:
            assert relative_error(out, alone) < 2 * BF16_ROUNDING


def context_parallel_steps():
    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    results = []
    for degree in ("ring_degree", "ulysses_degree"):
        model = small_wan.transformer().bfloat16()
        enable(model)
        model.enable_parallelism(config=ContextParallelConfig(**{degree: 2}))
        results.append((step(model, text_tokens=64), wavepair.stats()))
    return results, masked_shards(), sparse_shards()


def padded_inputs():
    seen = torch.ones(2, 48, dtype=torch.bool)
    seen[0, 20:] = seen[1, [0, 4, 30]] = False  # in one sequence, all of the second rank's keys
    return *normal_inputs(48, 48, batch=2, heads=2), seen


def parallel_config(degree):
    model = small_wan.transformer(layers=1)
    enable(model)
    model.enable_parallelism(config=ContextParallelConfig(**{degree: 2}))
    return model._parallel_config


def masked_shards():
    *tensors, seen = padded_inputs()
    rank, before = torch.distributed.get_rank(), wavepair.stats()["hip"]
    q, k, v, own = (x.chunk(2, 1)[rank] for x in (*tensors, seen))
    additive = [x[:, None, None].bfloat16().log() for x in (own, seen)]
    outputs = [
        dispatch_attention_fn(q, k, v, mask, backend="wavepair", parallel_config=config)
        for config in map(parallel_config, ("ring_degree", "ulysses_degree"))
        for mask in (own, seen[:, None, None], *additive)
    ]
    return outputs, wavepair.stats()["hip"] - before


def sparse_shards():
    os.environ.update(WAVEPAIR_PATH="torch", WAVEPAIR_KEEP_DENSE="cross")
    outcomes = []
    for degree in ("ring_degree", "ulysses_degree"):
        model = small_wan.transformer(layers=1).bfloat16()
        enable(model, density=0.5)
        model.enable_parallelism(config=ContextParallelConfig(**{degree: 2}))
        try:
            outcomes.append((step(model, **SPARSE_SHAPE), wavepair.stats()["sparse"]))
        except ValueError as error:
            outcomes.append(str(error))
    return outcomes


@pytest.mark.slow
def test_the_demo_shows_both_chips_offline_from_saved_activations(tmp_path):
    activations.save({12: real_activations(12, 130)}, tmp_path / "saved")
    command = [sys.executable, "-m", "examples.demo", "--tokens=130", "--activations"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([*command, tmp_path / "saved"], text=True, env=environment)
    assert re.findall(r"MI3\w+|(?:hip|sparse) x\d|layer \d+", printed) == [
        word
        for chip in ("MI300X", "MI355X")
        for word in (chip, "hip x4", "layer 12", "hip x1", "hip x1", "sparse x1")
    ]
