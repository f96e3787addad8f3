"""diffusers: `enable(pipeline)` sends its transformer's attention through wavepair."""

import inspect
import re
import threading
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import wavepair
from wavepair.api.options import KINDS
from wavepair.core import settings, site, stats
from wavepair.plugins import dense, integration, masks, precision_policy, sparsity
from wavepair.plugins.precision_policy import LayerPolicy, Step

with integration.version_guard("diffusers"):
    from diffusers.models import attention_dispatch

__all__ = ["enable"]

# How models name cross-attention where the module does not say, as in LTX's `attn2`.
_CROSS_ATTENTION = re.compile(r"attn2$|cross|_to_\w+_attn$")
_LAYER_ARGUMENTS = "hidden_states", "encoder_hidden_states", "attention_mask"


class _Mask(Enum):
    SQUARED = auto()  # m[i] * m[j]
    REPEATED_FOR_HEADS = auto()


# These blocks make their mask anew, so reading its values would take a sync in each of them.
_MASKS = {
    "ChromaSingleTransformerBlock": _Mask.SQUARED,
    "ChromaTransformerBlock": _Mask.SQUARED,
    "HunyuanVideo15TransformerBlock": _Mask.SQUARED,
    "LTX2VideoTransformerBlock": _Mask.REPEATED_FOR_HEADS,
    "LTXVideoTransformerBlock": _Mask.REPEATED_FOR_HEADS,
}


def enable(target: Any, precision: str = "native", density: float | None = None) -> None:
    """Selects wavepair for a pipeline's transformers, UNets and ControlNets, or for one model.

    `density` is WAVEPAIR_DENSITY unless given. `model.reset_attention_backend()` undoes it all.
    """
    if precision not in _BACKENDS:
        raise ValueError(f"precision must be one of {tuple(_BACKENDS)}, not {precision!r}")
    density = settings.density() if density is None else KINDS["density"].plain("density", density)
    pipeline = None if isinstance(target, nn.Module) else target
    kept_dense = precision_policy.keep_dense()
    if pipeline is None and density < 1 and kept_dense.is_default:
        kept_dense.say("enable() was given no pipeline, so even the first steps are sparse")
        kept_dense = kept_dense.without_steps()
    in_use = {precision_policy.keep_16bit(): precision != "native", kept_dense: density < 1}
    for keep, applies in in_use.items():
        if applies and keep.has_steps and pipeline is None:
            raise ValueError(f"{keep.variable} names steps, so enable() needs the whole pipeline")

    found = _attention_layers(target)
    layers = [vars(each.module).get("_wavepair") or _Layer(each) for each in found]
    # With no cross-attention, the prompt must be among the tokens that attend.
    model = _Model(precision, pipeline, density < 1 and not any(each.cross for each in found))
    for layer, each in zip(layers, found, strict=True):
        layer.model = model
        layer.policy = LayerPolicy(each.name, each.cross, precision, density, kept_dense)
    # Layers may share a processor, which then gets the reduced precision if any of them does.
    for layer in sorted(layers, key=lambda layer: layer.policy.precision != "native"):
        layer.module.processor._attention_backend = _BACKENDS[layer.policy.precision]
    precision_policy.report_unmatched([each[:2] for each in found], precision, density)


class _Found(NamedTuple):
    name: str
    cross: bool
    module: Any
    block: str  # the class of the module that holds it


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
                    layers.append(_Found(full_name, bool(cross), layer, block))
                elif role != "vae":
                    kind = type(layer.processor).__name__
                    stats.warn_once(f"enable() leaves the {role}'s {kind} layers as they are")
    if not layers:
        raise ValueError(f"{type(target).__name__} has no attention layer that takes a backend")
    return layers


@dataclass
class _Model:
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


class _Running(NamedTuple):
    """What a backend must know of the layer that calls it."""

    asked: str = ""  # the precision of `enable`. A backend of any other is the user's, and stands
    precision: str = ""
    density: float = 1.0
    text_tokens: int = 0
    mask_form: _Mask | None = None
    given_mask: Tensor | None = None


class _Thread(threading.local):
    running = _Running()


_thread = _Thread()


class _Layer:
    """Surrounds an attention module's `forward`, for as long as its processor has our backend."""

    model: _Model
    policy: LayerPolicy

    def __init__(self, found: _Found) -> None:
        self.module, self.mask_form = found.module, _MASKS.get(found.block)
        self.stock = self.module.forward
        self.module._wavepair, self.module.forward = self, self.forward

    def forward(self, *rest: Any, **named: Any) -> Any:
        processor = self.module.processor
        backend = getattr(processor, "_attention_backend", None)
        if backend not in _BACKENDS.values():
            return self.stock(*rest, **named)
        policy, model = self.policy, self.model
        precision, density = self._now() if policy.varies else (policy.precision, policy.density)
        given = dict(zip(_LAYER_ARGUMENTS, rest, strict=False)) | named
        if model.spares_text and (text := given.get("encoder_hidden_states")) is not None:
            model.text_tokens = text.shape[-2]
        text_tokens = model.text_tokens if model.spares_text and density < 1 else 0
        mask = self.mask_form, given.get("attention_mask")
        _thread.running = _Running(model.precision, precision, density, text_tokens, *mask)
        if not torch.compiler.is_compiling():
            site.enter(policy.name, policy.cross, model.step())
        try:
            if hasattr(type(processor), "_attention_backend"):
                return self.stock(*rest, **named)
            with dense.intercept(partial(_sdpa, _PRECISIONS[backend])):
                return self.stock(*rest, **named)
        finally:
            _thread.running = _Running()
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
    return _attention(precision, q, k, v, mask, *arguments[4:]).transpose(1, 2)


def _register(name: str, precision: str) -> Any:
    member = integration.add_member(attention_dispatch.AttentionBackendName, name)
    _REGISTRY.register(member, supports_context_parallel=True)(partial(_attention, precision))
    return member


def _attention(
    precision: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """diffusers silently drops any argument that is not named here. Its LSE is [B, S, H]."""
    running, scalars = _thread.running, (dropout_p, is_causal, scale, enable_gqa, return_lse)
    if precision == running.asked:
        precision = running.precision
    seen, refusal = None, None
    if is_causal and query.shape[1] != key.shape[1]:
        refusal = "no support for a causal mask aligned top-left"
    elif not torch.compiler.is_compiling() and integration.is_switched_off() and not return_lse:
        is_ring = _parallel_config is not None and _ring_degree(_parallel_config) > 1
        refusal = None if is_ring and attn_mask is None else "WAVEPAIR_PATH=aiter"
    elif attn_mask is not None and not is_causal and _is_square_bias(attn_mask, query, running):
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        query, key = masks.with_square_bias(query, key, attn_mask, scale)
        attn_mask, scalars = None, (dropout_p, is_causal, scale, enable_gqa, return_lse)
    elif attn_mask is not None:
        seen = None if is_causal else _padding(attn_mask, query, key, running)
        refusal = None if seen else masks.REFUSAL
    if refusal:
        dense.leave_to_framework(refusal, query)
        return _stock(query, key, value, attn_mask, *scalars, _parallel_config)

    key_mask = seen.keys if seen else None
    if _parallel_config is None:
        result = _attend(precision, 1, query, key, value, key_mask, *scalars)
    else:
        result = _across_ranks(precision, _parallel_config, query, key, value, key_mask, *scalars)
    return seen.applied_to(result) if seen and not return_lse else result


def _is_squared(mask: Tensor, query: Tensor, running: _Running) -> bool:
    tokens = query.shape[1]
    return running.mask_form is _Mask.SQUARED and mask.shape[1:] == (1, tokens, tokens)


def _is_square_bias(mask: Tensor, query: Tensor, running: _Running) -> bool:
    """Chroma's pipeline gives its mask as floats, which SDPA adds to the scores."""
    return _is_squared(mask, query, running) and mask.is_floating_point()


def _padding(mask: Tensor, query: Tensor, key: Tensor, running: _Running) -> masks.Seen | None:
    batch = max(query.shape[0], key.shape[0])
    if _is_squared(mask, query, running):
        return masks.square(mask, batch)
    given = running.given_mask
    if running.mask_form is _Mask.REPEATED_FOR_HEADS and given is not None:
        if given.shape == (mask.shape[0], *mask.shape[2:]):
            mask = given[:, None]
    elif mask.dim() == 2 and mask.shape[0] == query.shape[0]:  # as diffusers' own backend reads it
        mask = mask[:, None, None] if mask.shape[1] == key.shape[1] else mask
    seen = masks.padding(mask, batch)
    of_all_ranks = seen and seen.queries is not None and seen.queries.shape[1] != query.shape[1]
    return None if of_all_ranks else seen


def _ring_degree(config: Any) -> int:
    return config.context_parallel_config.ring_degree


def _across_ranks(
    precision: str, config: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *scalars: Any
) -> Any:
    parallel = config.context_parallel_config
    if parallel.ring_degree > 1 and _thread.running.density < 1:
        raise ValueError(sparsity.RING_REFUSAL)
    if parallel.ring_degree == 1 or mask is None:

        def attend_shard(context: Any, *arguments: Any, **bookkeeping: Any) -> Any:
            return _attend(precision, parallel.ulysses_degree, *arguments)

        operations: dict[str, Any] = {"forward_op": attend_shard, "backward_op": _refuse_backward}
        return _CONTEXT_PARALLEL(q, k, v, mask, *scalars, **operations, _parallel_config=config)
    if getattr(parallel, "ring_anything", False):
        raise wavepair.UnsupportedCallError("no support for an attn_mask under ring_anything")

    # diffusers' ring gives every rank's keys the same mask. It gathers them all, and so do we.
    def gathered(x: Tensor) -> Tensor:
        parts = [x.new_empty(x.shape) for _ in range(parallel._flattened_mesh.size())]
        torch.distributed.all_gather(parts, x.contiguous(), parallel._flattened_mesh.get_group())
        return torch.cat(parts, 1)

    mask = gathered(mask) if mask.shape[1] == k.shape[1] else mask
    return _attend(precision, 1, q, gathered(k), gathered(v), mask, *scalars)


def _attend(
    precision: str,
    shards: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
) -> Any:
    """`shards` is how many ranks' tokens Ulysses has put end to end."""
    q, k, v = _as_sdpa_would_broadcast(*_as_sdpa_would_cast(query, key, value))
    if key_mask is not None:
        key_mask = key_mask.expand(k.shape[:2])
    if return_lse:  # as a ring needs, and diffusers' native backend cannot give
        options: dict[str, Any] = {"return_lse": True, "precision": precision, "key_mask": key_mask}
        out, lse = wavepair.flash_attn_func(q, k, v, dropout_p, scale, causal, **options)
        return out, lse.transpose(1, 2)
    running = _thread.running
    # Models differ in which end has the text, so both are spared.
    density, ends = running.density, running.text_tokens
    text = sparsity.Text(ends, ends, k.shape[1] // shards if shards > 1 and ends else 0)
    if density < 1 and key_mask is not None:
        density = sparsity.density_under(running.given_mask, k.shape[1], text, density)
    scalars = dropout_p, causal, scale, False, precision, density
    return dense.attend("diffusers", q, k, v, key_mask, *scalars, text)


def _ours_or_stock(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], text: Any) -> Tensor:
    if (out := dense.offer(integration.OWN_KERNEL, q, k, v, options, text)) is not None:
        return out
    mask = None if options["key_mask"] is None else options["key_mask"][:, None, None]
    scalars = map(options.get, ("dropout_p", "causal", "softmax_scale"))
    return _stock(q, k, v, mask, *scalars, q.shape[2] != k.shape[2])


def _stock(*arguments: Any) -> Any:
    """diffusers' default backend, on as many of the arguments of `_attention` as are given."""
    backend = _REGISTRY._active_backend
    if backend in _BACKENDS.values():
        backend = attention_dispatch.AttentionBackendName.NATIVE
    takes = _REGISTRY._supported_arg_names[backend]
    given = zip(_ARGUMENTS, arguments, strict=False)
    return _REGISTRY._backends[backend](**{name: x for name, x in given if name in takes})


def _as_sdpa_would_broadcast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Such as one prompt's keys for several latents. A head of K or V is already shared."""
    if q.shape[0] == k.shape[0] == v.shape[0] and q.shape[2] >= k.shape[2] == v.shape[2]:
        return q, k, v
    batch = max(q.shape[0], k.shape[0], v.shape[0])
    kv_heads = max(k.shape[2], v.shape[2])
    heads = max(q.shape[2], kv_heads), kv_heads, kv_heads
    return tuple(x.expand(batch, -1, n, -1) for x, n in zip((q, k, v), heads, strict=True))


def _as_sdpa_would_cast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Under autocast, norms hand over fp32 queries and keys beside 16-bit values."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    return tuple(x.to(torch.get_autocast_dtype(device)) for x in tensors)


def _refuse_backward(*arguments: Any, **options: Any) -> None:
    raise RuntimeError("wavepair has no backward pass; train with another backend")


dense.HANDLERS["diffusers"] = _ours_or_stock
_ARGUMENTS = tuple(inspect.signature(_attention).parameters)[1:]
with integration.version_guard("diffusers"):
    _REGISTRY = attention_dispatch._AttentionBackendRegistry
    _CONTEXT_PARALLEL = attention_dispatch._templated_context_parallel_attention
    integration.require(_REGISTRY, "_active_backend", "_backends", "_supported_arg_names")
    integration.require_signature(attention_dispatch._native_attention, *_ARGUMENTS)
    integration.require_signature(_CONTEXT_PARALLEL, *_ARGUMENTS[:-1])
    _BACKENDS = {
        precision: _register(name, precision)
        for name, precision in integration.PRECISION_OF.items()
    }
    _PRECISIONS = {backend: precision for precision, backend in _BACKENDS.items()}
