"""Tells our backend what diffusers does not: which layer is calling, at which step."""

import inspect
import weakref
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

import wavepair
from wavepair.core import site, stats
from wavepair.plugins import dense, integration, sparsity
from wavepair.plugins.diffusers import backend
from wavepair.plugins.precision_policy import LayerPolicy, Step

_PROMPTS = "encoder_hidden_states", "cap_feats", "text_bth"  # a model's names for its prompt
# These make a square mask anew, so reading its values would take a sync in each of them.
_SQUARING_BLOCKS = (
    "ChromaSingleTransformerBlock",
    "ChromaTransformerBlock",
    "HunyuanVideo15TransformerBlock",
)


@dataclass
class Model:
    """What the layers of one `enable` share."""

    precision: str
    pipeline: Any
    needs_steps: bool
    is_sparse: bool
    text_tokens: int = 0  # among those that attend: by the prompt, or a layer that got them apart
    number: int = field(default_factory=count().__next__)

    def __getstate__(self) -> dict[str, Any]:
        """Copying or saving a transformer should not take its pipeline's other models along."""
        return vars(self) | {"pipeline": self.pipeline if self.needs_steps else None}

    def read_prompt(self, net: Any, rest: tuple[Any, ...], named: dict[str, Any]) -> None:
        """A joint model's forward pre-hook. Some add tokens, so never fewer than is usual."""
        given = dict(zip(net._wavepair_arguments, rest, strict=False)) | named
        batch: Any = next((given[name] for name in _PROMPTS if given.get(name) is not None), [])
        prompts = [batch[0]] if isinstance(batch, Tensor) else batch
        lengths = [x.shape[0] for x in prompts if isinstance(x, Tensor) and x.dim() > 1]
        self.text_tokens = max([sparsity.USUAL_TEXT_TOKENS, *lengths])
        if not lengths and not torch.compiler.is_compiling():
            stats.warn_once(f"found no prompt; {self.text_tokens} tokens at each end stay dense")

    def step(self) -> Step | None:
        scheduler: Any = getattr(self.pipeline, "scheduler", None)
        # A captured graph is replayed at every step.
        if getattr(scheduler, "timesteps", None) is None or integration.is_capturing():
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


def watch_prompt(net: Any, model: Model | None) -> None:
    """In place of an earlier `enable`'s model."""
    if earlier := vars(net).pop("_wavepair_hook", None):
        earlier.remove()
    if model:
        net._wavepair_arguments = _arguments_of(net)
        net._wavepair_hook = net.register_forward_pre_hook(model.read_prompt, with_kwargs=True)


def _arguments_of(module: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


class Layer:
    """Surrounds an attention module's `forward`, for as long as its processor has our backend."""

    def __init__(self, module: Any, block: str) -> None:
        self.module, self.squares_mask = module, block in _SQUARING_BLOCKS
        self.stock, self.arguments = module.forward, _arguments_of(module)
        self.module._wavepair, self.module.forward = self, self.forward

    def join(self, model: Model, policy: LayerPolicy) -> None:
        self.model, self.policy, self.by_step = model, policy, ""
        if policy.varies:  # equal layers share a handler, so that they can share compiled code
            self.by_step = f"diffusers {model.number} {policy.precision} {policy.density}"
            dense.HANDLERS[self.by_step] = partial(_at_this_step, weakref.ref(model), policy)

    def forward(self, *rest: Any, **named: Any) -> Any:
        processor = self.module.processor
        name = getattr(processor, "_attention_backend", None)
        if name not in backend.BACKENDS.values():
            return self.stock(*rest, **named)
        given = dict(zip(self.arguments, rest, strict=False)) | named
        backend.thread.running = self._enter(processor, given)
        try:
            if hasattr(type(processor), "_attention_backend"):
                return self.stock(*rest, **named)
            with dense.intercept(partial(_sdpa, backend.PRECISIONS[name])):
                return self.stock(*rest, **named)
        finally:
            backend.thread.running = backend.Running()
            site.leave()

    def _enter(self, processor: Any, given: dict[str, Any]) -> backend.Running:
        policy, model = self.policy, self.model
        precision, density, by_step = policy.precision, policy.density, self.by_step
        if not torch.compiler.is_compiling():
            site.enter(policy.name, policy.cross, step := model.step())
            (precision, density), by_step = policy.at(step), ""
        text = given.get("encoder_hidden_states") if model.is_sparse and not policy.cross else None
        if isinstance(text, Tensor) and text is not given.get("hidden_states"):
            model.text_tokens = text.shape[-2]
        # A user's processor may do anything with a mask.
        is_stock = type(processor).__module__.startswith("diffusers.")
        mask = given.get("attention_mask")
        mask = given.get("encoder_hidden_states_mask") if mask is None else mask
        return backend.Running(
            asked=model.precision,
            precision=precision,
            density=density,
            is_ever_sparse=policy.density < 1,
            by_step=by_step,
            text_tokens=model.text_tokens if density < 1 and not policy.cross else 0,
            squares_mask=is_stock and self.squares_mask,
            given_mask=mask if is_stock and isinstance(mask, Tensor) else None,
        )


def _at_this_step(model: weakref.ref[Model], policy: LayerPolicy, *call: Any) -> Any:
    """Asked as a compiled graph runs, where asking in the layer would break the graph."""
    q, k, v, options, text = call
    precision, density = policy.at(alive.step() if (alive := model()) else None)
    if options["precision"] == policy.precision:
        options["precision"] = precision
    options["density"] = max(options["density"], density)
    return backend.ours_or_stock(q, k, v, options, text)


def _sdpa(precision: str, *arguments: Any) -> Tensor:
    """For a processor that takes no backend, such as CogVideoX's. `arguments` are SDPA's."""
    if any(x.dim() != 4 for x in arguments[:3]):
        running = backend.thread.running
        precision = running.precision if precision == running.asked else precision
        options = {"scale": arguments[6], "enable_gqa": arguments[7], "precision": precision}
        return wavepair.scaled_dot_product_attention(*arguments[:6], **options)
    q, k, v = (x.transpose(1, 2) for x in arguments[:3])
    mask = arguments[3]
    if mask is not None:  # diffusers would read one of [B, Sk], and SDPA one of [Sq, Sk]
        mask = mask[(None,) * (4 - mask.dim())]
    return backend.attention(precision, q, k, v, mask, *arguments[4:]).transpose(1, 2)
