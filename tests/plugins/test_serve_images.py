"""Both servers describe an image with a small Qwen2.5-VL of random weights."""

import base64
import io
import json

import pytest
import torch
from PIL import Image

from examples import activations
from tests.plugins import frameworks, llm
from tests.plugins.test_serve import BF16_NATS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("serve_images")]

LAYERS = 2  # of the encoder, and of the language model
MARKS = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
TEMPLATE = "<|vision_start|><|image_pad|><|vision_end|>This picture shows"
FLAGS = {
    "vllm": "--max-model-len 512 --kv-cache-memory-bytes 134217728 --block-size 16 --enforce-eager "
    "--shutdown-timeout 30 --no-enable-prefix-caching --mm-processor-cache-gb 0 "
    "--skip-mm-profiling --chat-template-content-format openai",
    "sglang": "--device cpu --max-total-tokens 4096 --skip-server-warmup --disable-radix-cache",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("Qwen2.5-VL")
    tokenizer = transformers.AutoTokenizer.from_pretrained(activations.MODEL)
    tokenizer.add_special_tokens({"additional_special_tokens": list(MARKS)})
    tokenizer.chat_template = TEMPLATE
    names = "vision_start", "vision_end", "image", "video"
    ids = zip(names, tokenizer.convert_tokens_to_ids(MARKS), strict=True)
    text = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": LAYERS}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": len(tokenizer)}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}}
    text |= {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
    vision = {"hidden_size": 160, "intermediate_size": 128, "out_hidden_size": 128, "num_heads": 2}
    vision |= {"depth": LAYERS, "fullatt_block_indexes": [1], "initializer_range": 0.1}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision, **{f"{name}_token_id": n for name, n in ids}
    )
    torch.manual_seed(0)
    network = transformers.Qwen2_5_VLForConditionalGeneration(config)
    network.lm_head.weight.data *= 4  # a few likely tokens, so that a fault shows
    network.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "max_pixels": 224 * 224}
    processor |= {"min_pixels": 56 * 56, "processor_class": "Qwen2_5_VLProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def request(name, picture, bit):
    """`bit` changes one pixel by a level, so that no server reuses an encoding."""
    torch.manual_seed(picture)
    pixels, file = torch.randint(256, (168, 196, 3), dtype=torch.uint8), io.BytesIO()
    pixels[0, 0, 0] ^= bit
    Image.fromarray(pixels.numpy()).save(file, "png")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    options = {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": llm.TOP}
    return {"model": name, "messages": [message]} | options


@pytest.mark.parametrize("framework", FLAGS)
def test_the_encoder_and_the_prefill_are_ours_and_match_the_stock_kernels(model, framework):
    settings = {"WAVEPAIR_SIMULATE": "gfx942", "SGLANG_CPU_OMP_THREADS_BIND": "0"}
    settings["SGLANG_DISABLED_MODEL_ARCHS"] = llm.other_sglang_models(["qwen2_5_vl"])
    run = frameworks.run(
        framework,
        *[framework, "serve", *["--model-path"] * (framework == "sglang"), model],
        *["--attention-backend", "wavepair", *llm.ADDRESS, *FLAGS[framework].split()],
        settings=settings | frameworks.workers(1),
        aiter=True,
        route="/v1/chat/completions",
        rounds=[
            ({"WAVEPAIR_PATH": path}, [request(str(model), *image)])
            for path, *image in (("aiter", 0, 0), ("aiter", 1, 0), ("hip", 0, 1))
        ],
    )
    assert run.calls == {0: {"hip": 2 * LAYERS, "framework": 4 * LAYERS}}
    tops = [each["choices"][0]["logprobs"]["content"][0]["top_logprobs"] for [each] in run.replies]
    stock, *others = ({x["token"]: x["logprob"] for x in top} for top in tops)
    another_picture, ours = (llm.divergence(stock, top) for top in others)
    print(f"KL from the stock kernels: {ours:.1e}; for another picture: {another_picture:.1e}")
    assert ours < BF16_NATS < another_picture / 10
