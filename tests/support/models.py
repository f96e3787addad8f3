"""Small checkpoints that the servers can load, built on first use under `.cache`."""

import hashlib
import shutil
from pathlib import Path

import torch
from filelock import FileLock

from examples import activations, small_wan
from tests.support.activations import CACHE

_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
_YARN |= {"rope_theta": 10000.0, "mscale": 1.0, "mscale_all_dim": 1.0}
# Each one's class in transformers, less "ForCausalLM", and its configuration.
SMALL_LLMS = {
    "gpt-oss": (
        "GptOss",
        _WINDOWED | {"head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "Gemma 3": ("Gemma3", _WINDOWED | {"head_dim": 256, "num_attention_heads": 2}),
    "DeepSeek V3": (
        "DeepseekV3",
        {"num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": 2}
        | {"q_lora_rank": 128, "max_position_embeddings": 4 * 4096, "rope_parameters": _YARN}
        | {"moe_layer_freq": 1},
    ),
}


def wan_pipeline():
    """SGLang recognises a model by its folder's name."""
    return _built("Wan2.1-T2V-1.3B-Diffusers", _save_wan_pipeline)


def smollm2(whole=False, wide=False):
    """If `wide`, with heads of 128 that compute what its heads of 64 do.

    Unless `whole`, only 2 of its 30 layers and 2 of its 3 groups of heads are kept.
    """
    layers, groups = (30, 3) if whole else (2, 2)
    name = f"SmolLM2-{'wide-' * wide}{layers}"
    return _built(name, lambda folder: _save_smollm2(folder, layers, groups, wide))


def small_llm(name):
    """One of `SMALL_LLMS`: two layers of random weights, with the real model's kind of heads."""
    return _built(name, lambda folder: _save_small_llm(folder, *SMALL_LLMS[name]))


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
def _save_smollm2(folder, layers, groups, wide):
    """If `wide`, a head's channel j moves to 2j, which keeps its rotary frequency and partner."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def spread(weight, heads):
        kept = weight[: heads * 64]
        return torch.stack([kept, torch.zeros_like(kept)], dim=1).flatten(0, 1) if wide else kept

    model = AutoModelForCausalLM.from_pretrained(activations.MODEL, dtype=torch.float32)
    model.model.layers = model.model.layers[:layers]
    for attention in (layer.self_attn for layer in model.model.layers):
        q, k, v, o = (getattr(attention, f"{name}_proj").weight for name in "qkvo")
        q.data = spread(q, 3 * groups) * (1 + wide) ** 0.5  # a wider head has a smaller scale
        k.data, v.data = spread(k, groups), spread(v, groups)
        o.data = spread(o.T, 3 * groups).T.contiguous()
    heads = {
        "num_attention_heads": 3 * groups,
        "num_key_value_heads": groups,
    }
    model.config.update({"num_hidden_layers": layers, "head_dim": 64 << wide, **heads})
    model.bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(activations.MODEL).save_pretrained(folder)


@torch.no_grad()
def _save_small_llm(folder, family, fields):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(activations.MODEL)
    kind = getattr(transformers, f"{family}ForCausalLM")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "vocab_size": len(tokenizer)}
    # Weights this large give sharp attention and a few likely tokens, so that a fault shows.
    config = kind.config_class(**sizes | fields, initializer_range=0.1)
    torch.manual_seed(0)
    model = kind(config)
    if config.tie_word_embeddings:  # Gemma, where a token would otherwise predict itself
        model.lm_head.weight.mul_(0.2)
        model.model.norm.weight.fill_(19)
    else:
        model.lm_head.weight.mul_(4)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.copy_(torch.linspace(1, 5, len(weight)))
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
