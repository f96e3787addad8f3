"""Small checkpoints that the servers can load, built on first use under `.cache`."""

import hashlib
import shutil
from pathlib import Path

import torch
from filelock import FileLock

from examples import activations, small_wan
from tests.support.activations import CACHE


def wan_pipeline():
    """SGLang recognises a model by its folder's name."""
    return _built("Wan2.1-T2V-1.3B-Diffusers", _save_wan_pipeline)


def wide_smollm2(whole=False):
    """SmolLM2 with heads of 128 that compute what its heads of 64 do.

    Unless `whole`, only 2 of its 30 layers and 2 of its 3 groups of heads are kept.
    """
    layers, groups = (30, 3) if whole else (2, 2)
    return _built(
        f"SmolLM2-wide-{layers}", lambda folder: _save_wide_smollm2(folder, layers, groups)
    )


def _built(name, save):
    recipe = Path(__file__).read_bytes() + Path(small_wan.__file__).read_bytes()
    folder = CACHE / f"models-{hashlib.sha256(recipe).hexdigest()[:12]}" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / "lock"):
        if not folder.exists():
            partial = folder.parent / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            save(partial)
            partial.rename(folder)
    return folder


def _save_wan_pipeline(folder):
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline
    from transformers import AutoTokenizer, UMT5Config, UMT5EncoderModel

    transformer = small_wan.transformer()
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    text = UMT5Config(
        vocab_size=len(tokenizer),
        d_model=small_wan.TEXT_DIM,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=4,
    )
    WanPipeline(
        tokenizer=tokenizer,
        text_encoder=UMT5EncoderModel(text),
        vae=AutoencoderKLWan(base_dim=8, num_res_blocks=1),
        scheduler=UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        transformer=transformer,
    ).save_pretrained(folder)


@torch.no_grad()
def _save_wide_smollm2(folder, layers, groups):
    """Channel j of each head moves to 2j, which keeps its rotary frequency and its partner."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def spread(weight, heads):
        kept = weight[: heads * 64]
        return torch.stack([kept, torch.zeros_like(kept)], dim=1).flatten(0, 1)

    model = AutoModelForCausalLM.from_pretrained(activations.MODEL, dtype=torch.float32)
    model.model.layers = model.model.layers[:layers]
    for attention in (layer.self_attn for layer in model.model.layers):
        q, k, v, o = (getattr(attention, f"{name}_proj").weight for name in "qkvo")
        q.data = spread(q, 3 * groups) * 2**0.5  # makes up for the wider head's smaller scale
        k.data, v.data = spread(k, groups), spread(v, groups)
        o.data = spread(o.T, 3 * groups).T.contiguous()
    heads = {"num_attention_heads": 3 * groups, "num_key_value_heads": groups, "head_dim": 128}
    model.config.update({"num_hidden_layers": layers, **heads})
    model.bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(activations.MODEL).save_pretrained(folder)
