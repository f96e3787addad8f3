"""Real attention inputs: the queries, keys and values of a small language model reading English.

They have what normal random inputs lack: outlier channels, a large mean key and attention sinks.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import pad

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (2, 7, 12, 17, 22, 27)
HEAD_DIM = 128
PASSAGE = Path(__file__).with_name("passage.txt")


class Activations(NamedTuple):
    """One layer's inputs in bf16: q is [1, S, 9, D]; k and v are [1, S, 3, D]."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float  # the model's own, which padding must not change

    def padded(self) -> "Activations":
        """Zero channels up to the kernels' head dim. They change neither scores nor output."""
        q, k, v = (pad(x, (0, HEAD_DIM - x.shape[-1])) for x in self[:3])
        return Activations(q, k, v, self.scale)

    def first(self, tokens: int) -> "Activations":
        """What a shorter passage would give, since the model is causal."""
        if tokens > self.q.shape[1]:
            raise ValueError(f"asked for {tokens} tokens, but there are {self.q.shape[1]}")
        q, k, v = (x[:, :tokens] for x in self[:3])
        return Activations(q, k, v, self.scale)

    def ungrouped(self) -> "Activations":
        """The first query head of each group, so that every head has keys of its own."""
        group = self.q.shape[2] // self.k.shape[2]
        return self._replace(q=self.q[:, :, ::group].contiguous())


def capture(
    tokens: int = 2048, layers: Sequence[int] = LAYERS, model: str = MODEL
) -> dict[int, Activations]:
    """Runs `model`, a name on the Hugging Face Hub or a folder, over the passage on the CPU."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    captured = {}

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        if module.layer_idx in layers:
            a, b, c = (x.transpose(1, 2).bfloat16().contiguous() for x in (q, k, v))
            captured[module.layer_idx] = Activations(a, b, c, options["scaling"])
        return AttentionInterface()["sdpa"](module, q, k, v, *rest, **options)

    ids = AutoTokenizer.from_pretrained(model)(PASSAGE.read_text(encoding="utf-8")).input_ids
    if tokens > len(ids):
        raise ValueError(f"asked for {tokens} tokens, but the passage has {len(ids)}")
    AttentionInterface.register("record", record)
    network = AutoModel.from_pretrained(model, dtype=torch.float32, attn_implementation="record")
    network.layers = network.layers[: max(layers) + 1]
    with torch.no_grad():
        network(torch.tensor([ids[:tokens]]), use_cache=False)
    return captured


def save(captured: dict[int, Activations], path: Path) -> None:
    """Unpadded, a layer of 2048 tokens takes 3.9 MB."""
    tensors = {
        f"{layer}.{name}": torch.as_tensor(value).contiguous()
        for layer, activations in captured.items()
        for name, value in activations._asdict().items()
    }
    save_file(tensors, path)


def load(path: Path) -> dict[int, Activations]:
    tensors = load_file(path)
    captured = {}
    for layer in sorted({int(key.partition(".")[0]) for key in tensors}):
        q, k, v, scale = (tensors[f"{layer}.{name}"] for name in Activations._fields)
        captured[layer] = Activations(q, k, v, scale.item())
    return captured
