"""diffusers: `enable(pipeline)` sends its transformer's attention through wavepair."""

import re
from typing import Any, NamedTuple

from torch import nn

from wavepair.api import guard
from wavepair.api.options import KINDS
from wavepair.core import settings, stats
from wavepair.plugins import precision_policy, sparsity
from wavepair.plugins.diffusers.backend import BACKENDS
from wavepair.plugins.diffusers.layers import Layer, Model, watch_prompt
from wavepair.plugins.precision_policy import LayerPolicy

__all__ = ["enable"]

# How models name cross-attention where the module does not say, as in LTX's `attn2`.
_CROSS_ATTENTION = re.compile(r"attn2$|cross|_to_\w+_attn$")


def enable(target: Any, precision: str = "native", density: float | None = None) -> None:
    """Selects wavepair for a pipeline's transformers, UNets and ControlNets, or for one model.

    `density` is WAVEPAIR_DENSITY unless given. `model.reset_attention_backend()` undoes it all.
    """
    if precision not in BACKENDS:
        raise ValueError(f"precision must be one of {tuple(BACKENDS)}, not {precision!r}")
    density = settings.density() if density is None else KINDS["density"].plain("density", density)
    pipeline = None if isinstance(target, nn.Module) else target
    kept_dense = precision_policy.keep_dense()
    if pipeline is None and density < 1 and kept_dense.is_default:
        kept_dense.say("enable() was given no pipeline, so even the first steps are sparse")
        kept_dense = kept_dense.without_steps()
    in_use = {precision_policy.keep_16bit(): precision != "native", kept_dense: density < 1}
    with_steps = [keep.variable for keep, applies in in_use.items() if applies and keep.has_steps]
    if with_steps and pipeline is None:
        raise ValueError(f"{with_steps[0]} names steps, so enable() needs the whole pipeline")

    found = _attention_layers(target)
    layers = [vars(x.module).get("_wavepair") or Layer(x.module, x.block) for x in found]
    model = Model(precision, pipeline, bool(with_steps), density < 1)
    for net in {each.net for each in found}:
        kinds = [each.cross for each in found if each.net is net]
        is_joint = sparsity.is_joint(kinds.count(True), kinds.count(False))
        watch_prompt(net, model if is_joint and density < 1 else None)
    for layer, each in zip(layers, found, strict=True):
        layer.join(model, LayerPolicy(each.name, each.cross, precision, density, kept_dense))
    # Layers may share a processor, which then gets the reduced precision if any of them does.
    for layer in sorted(layers, key=lambda layer: layer.policy.precision != "native"):
        layer.module.processor._attention_backend = BACKENDS[layer.policy.precision]
    guard.forget()  # an earlier model's layers may have had these names
    precision_policy.report_unmatched([each[:2] for each in found], precision, density)


class _Found(NamedTuple):
    name: str
    cross: bool
    module: Any
    block: str  # the class of the module that holds it
    net: nn.Module  # the transformer, UNet or ControlNet


def _attention_layers(target: Any) -> list[_Found]:
    is_model = isinstance(target, nn.Module)
    layers = []
    for role, model in ({"transformer": target} if is_model else target.components).items():
        if not isinstance(model, nn.Module):
            continue
        denoises = any(word in role for word in ("transformer", "controlnet", "unet"))
        # Several ControlNets come as `nets.0`, `nets.1`, whose numbers are not those of layers.
        for net in getattr(model, "nets", [model]):
            for name, layer in net.named_modules():
                if not hasattr(layer, "processor"):
                    continue
                if denoises:
                    cross = getattr(layer, "is_cross_attention", _CROSS_ATTENTION.search(name))
                    block = type(net.get_submodule(name.rpartition(".")[0])).__name__
                    full_name = name if is_model else f"{role}.{name}"
                    layers.append(_Found(full_name, bool(cross), layer, block, net))
                elif role != "vae":
                    kind = type(layer.processor).__name__
                    stats.warn_once(f"enable() leaves the {role}'s {kind} layers as they are")
    if not layers:
        raise ValueError(f"{type(target).__name__} has no attention layer that takes a backend")
    return layers
