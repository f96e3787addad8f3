"""Small diffusion models from diffusers' real classes, with their true head dims and masks."""

import copy

import diffusers
import pytest
import torch
from diffusers.models.transformers import transformer_flux

from tests.support.reference import relative_error
from wavepair.plugins import masks
from wavepair.plugins.diffusers import enable

BATCH, TEXT, WIDTH = 2, 7, 8
PROMPT = torch.arange(TEXT) < torch.tensor([[4], [TEXT]])
ONE_HEAD = {"num_attention_heads": 1}


def normal(*shape):
    return torch.randn(BATCH, *shape)


def cogvideox(side):
    sizes = {"sample_width": 2 * side, "sample_height": 2 * side, "sample_frames": 1}
    sizes |= {"time_embed_dim": WIDTH, "text_embed_dim": WIDTH, "max_text_seq_length": TEXT}
    model = diffusers.CogVideoXTransformer3DModel(num_attention_heads=2, num_layers=2, **sizes)
    return model, {"hidden_states": normal(1, 16, 2 * side, 2 * side)}


def mochi(side):
    sizes = dict.fromkeys(["pooled_projection_dim", "text_embed_dim", "time_embed_dim"], WIDTH)
    model = diffusers.MochiTransformer3DModel(num_layers=2, **ONE_HEAD | sizes)
    video = normal(12, 1, 2 * side, 2 * side)
    return model, {"hidden_states": video, "encoder_attention_mask": PROMPT}


def sd3(side):
    sizes = {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
    sizes |= {"caption_projection_dim": 64}
    model = diffusers.SD3Transformer2DModel(num_layers=2, **ONE_HEAD | sizes)
    image = normal(16, 2 * side, 2 * side)
    return model, {"hidden_states": image, "pooled_projections": normal(WIDTH)}


def ltx(side):
    sizes = {"num_attention_heads": 2, "cross_attention_dim": 128, "caption_channels": WIDTH}
    model = diffusers.LTXVideoTransformer3DModel(num_layers=6, **sizes)
    video = {"hidden_states": normal(side * side, 128), "height": side, "width": side}
    return model, video | {"num_frames": 1, "encoder_attention_mask": PROMPT}


def hunyuan_video(side):
    sizes = {"text_embed_dim": WIDTH, "pooled_projection_dim": WIDTH, "guidance_embeds": False}
    sizes |= {"num_layers": 1, "num_single_layers": 2, "num_refiner_layers": 0}
    model = diffusers.HunyuanVideoTransformer3DModel(**ONE_HEAD | sizes)
    prompt = {"encoder_attention_mask": PROMPT, "pooled_projections": normal(WIDTH)}
    return model, prompt | {"hidden_states": normal(16, 1, 2 * side, 2 * side)}


def hunyuan_video_15(side):
    sizes = dict.fromkeys(["text_embed_dim", "text_embed_2_dim", "image_embed_dim"], WIDTH)
    model = diffusers.HunyuanVideo15Transformer3DModel(num_layers=2, **ONE_HEAD | sizes)
    prompts = {"encoder_attention_mask": PROMPT, "encoder_attention_mask_2": PROMPT.flip(0)}
    prompts |= {"encoder_hidden_states_2": normal(TEXT, WIDTH), "image_embeds": normal(3, WIDTH)}
    return model, prompts | {"hidden_states": normal(65, 1, side, side)}


def chroma(side, as_mask=torch.Tensor.float):
    """Its pipeline gives the mask as floats."""
    sizes = {"num_layers": 1, "num_single_layers": 1, "joint_attention_dim": WIDTH}
    sizes |= {"approximator_hidden_dim": WIDTH, "approximator_layers": 1}
    model = diffusers.ChromaTransformer2DModel(**ONE_HEAD | sizes)
    mask = as_mask(torch.cat([PROMPT, torch.ones(BATCH, side * side, dtype=torch.bool)], 1))
    places = {"img_ids": torch.zeros(side * side, 3), "txt_ids": torch.zeros(TEXT, 3)}
    return model, places | {"hidden_states": normal(side * side, 64), "attention_mask": mask}


def chroma_with_booleans(side):
    return chroma(side, torch.Tensor.bool)


def qwen_image(side):
    sizes = {"num_layers": 2, "joint_attention_dim": WIDTH}
    model = diffusers.QwenImageTransformer2DModel(**ONE_HEAD | sizes)
    image = {"hidden_states": normal(side * side, 64), "img_shapes": [(1, side, side)]}
    return model, image | {"encoder_hidden_states_mask": PROMPT}


def motif_video(side):
    """Joint attention, with cross-attention beside it."""
    sizes = {"num_layers": 1, "num_single_layers": 1, "text_embed_dim": WIDTH, "in_channels": 4}
    model = diffusers.MotifVideoTransformer3DModel(
        enable_text_cross_attention_dual=True, **ONE_HEAD | sizes
    )
    return model, {"hidden_states": normal(4, 1, 2 * side, 2 * side)}


def minimax_h3(text, video):
    """One stream, whose layers get neither the text apart nor their arguments by name."""
    sizes = dict.fromkeys(["hidden_size", "ffn_dim", "time_embed_hidden_dim", "time_embed_dim"], 32)
    sizes |= {"num_layers": 2, "num_refiner_layers": 1, "text_dim": WIDTH}
    model, place = (
        diffusers.MiniMaxH3Transformer3DModel(**ONE_HEAD | sizes),
        torch.arange(text + video),
    )
    streams = torch.randn(1, video, 96), torch.randn(1, 0, 32), torch.randn(1, text, WIDTH)
    tokens = 0 * place, (place < text).long(), torch.rand(len(place), 3)
    return model, (*streams, torch.ones(1), *tokens, place[text:], place[:0], place[:text])


def lumina_2(text, video):
    """One stream, whose layers are given it twice, the second time in the text's place."""
    sizes = {"hidden_size": 128, "num_kv_heads": 1, "axes_dim_rope": (32, 48, 48)}
    sizes |= {"num_layers": 2, "num_refiner_layers": 1, "axes_lens": (2048,) * 3}
    model = diffusers.Lumina2Transformer2DModel(cap_feat_dim=WIDTH, **ONE_HEAD | sizes)
    prompt = torch.randn(1, text, WIDTH), torch.ones(1, text, dtype=torch.bool)
    return model, (torch.randn(1, 16, 2, 2 * video), torch.ones(1), *prompt)


def built(make, side=3):
    torch.manual_seed(0)
    model, inputs = make(side)
    inputs |= {"encoder_hidden_states": normal(TEXT, WIDTH), "timestep": torch.ones(BATCH)}
    return model.eval().bfloat16(), inputs


@torch.no_grad()
def attention_outputs(model, inputs):
    """Of every attention layer, end to end: at random weights they hardly reach the model's."""
    outputs = []

    def note(layer, arguments, result):
        parts = result if isinstance(result, tuple) else [result]
        outputs.extend(x.flatten() for x in parts if x is not None)

    layers = [each for each in model.modules() if hasattr(each, "processor")]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    is_real = lambda x: torch.is_tensor(x) and x.is_floating_point()  # noqa: E731
    model(**{name: x.bfloat16().to(model.dtype) if is_real(x) else x for name, x in inputs.items()})
    for hook in hooks:
        hook.remove()
    return torch.cat(outputs)


@pytest.mark.parametrize(
    ("make", "calls", "syncs", "arch"),
    [
        (cogvideox, 2, 0, "gfx942"),
        (cogvideox, 2, 0, "gfx950"),
        (mochi, 2 * BATCH, 0, "gfx942"),
        (sd3, 2, 0, "gfx950"),
        (ltx, 12, 1, "gfx942"),
        (hunyuan_video, 3, 0, "gfx950"),
        (hunyuan_video_15, 4, 1, "gfx942"),  # the two blocks that refine its prompt share a mask
        (chroma, 2, 0, "gfx950"),
        (chroma_with_booleans, 2, 0, "gfx942"),
        (qwen_image, 2, 0, "gfx950"),
    ],
)
def test_every_call_is_ours_and_matches_the_stock_backends(
    monkeypatch, served_by, make, calls, syncs, arch
):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
    read, form = [], masks._form
    monkeypatch.setattr(masks, "_form", lambda mask: read.append(mask) or form(mask))
    model, inputs = built(make)
    enable(model)
    with served_by(hip=calls):
        ours = attention_outputs(model, inputs)
    assert len(read) == syncs
    model.reset_attention_backend()
    with served_by():
        stock = attention_outputs(model, inputs)
    exact = attention_outputs(model.float(), inputs)
    print(f"error {relative_error(ours, exact):.2e}; stock {relative_error(stock, exact):.2e}")
    assert relative_error(ours, exact) < 1.25 * relative_error(stock, exact) < 0.02


@pytest.mark.parametrize("make", [cogvideox, hunyuan_video, hunyuan_video_15, qwen_image])
def test_a_joint_model_attends_sparsely_only_from_video_to_video(monkeypatch, calls, make):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    model, inputs = built(make, side=8)
    enable(model, density=0.5)
    attention_outputs(model, inputs)
    tokens = calls[-1].seqlen_k
    ends = 2 * (tokens - 64)
    assert [call.sparse for call in calls].count(True) == 1
    assert [(call.seqlen_q, call.seqlen_k, call.density) for call in calls[-3:]] == [
        (tokens - ends, tokens - ends, 0.5),
        (tokens - ends, ends, 1),
        (ends, tokens, 1),
    ]


def test_cross_attention_does_not_hide_that_motif_video_is_joint(monkeypatch, calls):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    monkeypatch.setenv("WAVEPAIR_KEEP_DENSE", "cross")
    model, inputs = built(motif_video, side=8)
    enable(model, density=0.5)
    attention_outputs(model, inputs)
    assert [call.seqlen_k for call in calls if call.sparse] == [64 + TEXT - 2 * TEXT] * 2


@pytest.mark.parametrize("make", [minimax_h3, lumina_2])
@pytest.mark.parametrize(("text", "spared"), [(TEXT, 512), (600, 600)])
@torch.no_grad()
def test_a_model_with_one_stream_is_spared_its_whole_prompt(monkeypatch, calls, make, text, spared):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    model, inputs = make(text, video=1100)
    for density in (0.25, 0.5):
        enable(model, density=density)
    assert len(model._forward_pre_hooks) == 1
    copy.deepcopy(model)(*inputs)
    assert [call.seqlen_k for call in calls if call.sparse] == [text + 1100 - 2 * spared]


def test_a_mask_from_a_users_own_processor_is_not_taken_for_the_blocks(monkeypatch, served_by):
    class Banded(transformer_flux.FluxAttnProcessor):
        def __call__(self, attn, hidden_states, text, attention_mask, *rest, **named):
            return super().__call__(attn, hidden_states, text, attention_mask.triu(-2), *rest)

    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    model, inputs = built(chroma_with_booleans)
    model.set_attn_processor(Banded())
    stock = attention_outputs(model, inputs)
    enable(model)
    with served_by(framework=2):
        assert torch.equal(attention_outputs(model, inputs), stock)


def test_the_steps_of_a_scheduler_that_does_not_count_them_are_known(monkeypatch, sites):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    model, scheduler = cogvideox(2)[0], diffusers.CogVideoXDDIMScheduler()
    enable(pipeline := diffusers.CogVideoXPipeline(None, None, None, model, scheduler))
    sizes = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 3}
    pipeline(prompt_embeds=normal(TEXT, WIDTH), guidance_scale=1, output_type="latent", **sizes)
    assert [site.step for site in sites[::2]] == [(0, 3), (1, 3), (2, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("density", [1, 0.5])
def test_a_model_that_calls_sdpa_itself_compiles_whole(monkeypatch, served_by, density):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    model, inputs = built(cogvideox)
    inputs = {name: x.bfloat16() for name, x in inputs.items()}
    enable(model, density=density)
    with torch.no_grad(), served_by(hip=4):
        eager = model(**inputs).sample
        model.compile(fullgraph=True, backend="eager")
        torch.testing.assert_close(model(**inputs).sample, eager)
