"""Tells our backend what diffusers does not: which layer is calling, at which step."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import wavepair
from wavepair.core import site
from wavepair.plugins import dense, sparsity
from wavepair.plugins.diffusers import backend
from wavepair.plugins.precision_policy import LayerPolicy, Step

_LAYER_ARGUMENTS = "hidden_states", "encoder_hidden_states", "attention_mask"
# These blocks make their mask anew, so reading its values would take a sync in each of them.
_MASKS = {
    "ChromaSingleTransformerBlock": backend.Mask.SQUARED,
    "ChromaTransformerBlock": backend.Mask.SQUARED,
    "HunyuanVideo15TransformerBlock": backend.Mask.SQUARED,
    "LTX2VideoTransformerBlock": backend.Mask.REPEATED_FOR_HEADS,
    "LTXVideoTransformerBlock": backend.Mask.REPEATED_FOR_HEADS,
}


@dataclass
class Model:
    """What the layers of one `enable` share."""

    precision: str
    pipeline: Any
    spares_text: bool
    text_tokens: int = sparsity.USUAL_TEXT_TOKENS  # as in the last layer that got them apart

    def step(self) -> Step | None:
        scheduler: Any = getattr(self.pipeline, "scheduler", None)
        if getattr(scheduler, "timesteps", None) is None:
            return None
        if hasattr(scheduler, "step_index"):  # it is None until the first step has ended
            number = scheduler.step_index or getattr(scheduler, "begin_index", None) or 0
            return Step(number, len(scheduler.timesteps))
        # DDIM counts no steps, but its pipeline holds an element of the scheduler's timesteps.
        now, timesteps = getattr(self.pipeline, "current_timestep", None), scheduler.timesteps
        if isinstance(now, Tensor) and now.dim() == 0:
            number = (now.data_ptr() - timesteps.data_ptr()) // timesteps.itemsize
            return Step(number, len(timesteps)) if 0 <= number < len(timesteps) else None
        return None


class Layer:
    """Surrounds an attention module's `forward`, for as long as its processor has our backend."""

    model: Model
    policy: LayerPolicy

    def __init__(self, module: Any, block: str) -> None:
        self.module, self.mask_form = module, _MASKS.get(block)
        self.stock = self.module.forward
        self.module._wavepair, self.module.forward = self, self.forward

    def forward(self, *rest: Any, **named: Any) -> Any:
        processor = self.module.processor
        name = getattr(processor, "_attention_backend", None)
        if name not in backend.BACKENDS.values():
            return self.stock(*rest, **named)
        policy, model = self.policy, self.model
        precision, density = self._now() if policy.varies else (policy.precision, policy.density)
        given = dict(zip(_LAYER_ARGUMENTS, rest, strict=False)) | named
        if model.spares_text and (text := given.get("encoder_hidden_states")) is not None:
            model.text_tokens = text.shape[-2]
        text_tokens = model.text_tokens if model.spares_text and density < 1 else 0
        mask = self.mask_form, given.get("attention_mask")
        backend.thread.running = backend.Running(
            model.precision, precision, density, text_tokens, *mask
        )
        if not torch.compiler.is_compiling():
            site.enter(policy.name, policy.cross, model.step())
        try:
            if hasattr(type(processor), "_attention_backend"):
                return self.stock(*rest, **named)
            with dense.intercept(partial(_sdpa, backend.PRECISIONS[name])):
                return self.stock(*rest, **named)
        finally:
            backend.thread.running = backend.Running()
            site.leave()

    @torch.compiler.disable
    def _now(self) -> tuple[str, float]:
        return self.policy.at(self.model.step())


def _sdpa(precision: str, *arguments: Any) -> Tensor:
    """For a processor that takes no backend, such as CogVideoX's. `arguments` are SDPA's."""
    if any(x.dim() != 4 for x in arguments[:3]):
        options = {"scale": arguments[6], "enable_gqa": arguments[7], "precision": precision}
        return wavepair.scaled_dot_product_attention(*arguments[:6], **options)
    q, k, v = (x.transpose(1, 2) for x in arguments[:3])
    mask = arguments[3]
    if mask is not None:  # diffusers would read one of [B, Sk], and SDPA one of [Sq, Sk]
        mask = mask[(None,) * (4 - mask.dim())]
    return backend.attention(precision, q, k, v, mask, *arguments[4:]).transpose(1, 2)
