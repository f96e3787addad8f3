"""diffusers: `enable(pipeline)` sends its transformer's attention through wavepair."""

import inspect
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import wavepair
from wavepair.core import stats
from wavepair.plugins import dense, integration, precision_policy, prefill

with integration.version_guard("diffusers"):
    from diffusers.models import attention_dispatch

__all__ = ["enable"]

# How models name cross-attention where the module does not say, as in LTX's `attn2`.
_CROSS_ATTENTION = re.compile(r"attn2$|cross|_to_\w+_attn$")


def enable(target: Any, precision: str = "native") -> None:
    """Selects wavepair for a pipeline's transformers and ControlNets, or for one model.

    `model.reset_attention_backend()` undoes it.
    """
    if precision not in _BACKENDS:
        raise ValueError(f"precision must be one of {tuple(_BACKENDS)}, not {precision!r}")
    keep = precision_policy.keep_16bit() if precision != "native" else precision_policy.Keep16Bit()
    pipeline = None if isinstance(target, nn.Module) else target
    if keep.has_steps and pipeline is None:
        raise ValueError(
            f"{precision_policy.VARIABLE} names steps, so enable() needs the whole pipeline"
        )
    layers = _attention_layers(target)
    for _, _, layer in layers:
        layer.processor._attention_backend = _BACKENDS["native"]
    for name, cross, layer in layers:
        own = precision_policy.layer_precision(precision, precision_policy.layer_index(name), cross)
        if own != "native":
            layer.processor._attention_backend = _BACKENDS[own]
        for hook in vars(layer).pop("_wavepair_hooks", ()):
            hook.remove()
        if keep != precision_policy.Keep16Bit():
            keeper = _Keeper(precision, own == "native", keep, pipeline if keep.has_steps else None)
            layer._wavepair_hooks = (
                layer.register_forward_pre_hook(keeper.before),
                layer.register_forward_hook(keeper.after, always_call=True),
            )
    if precision != "native":
        precision_policy.report_unmatched([(name, cross) for name, cross, _ in layers])


def _attention_layers(target: Any) -> list[tuple[str, bool, Any]]:
    """Each one's name, whether it is cross-attention, and the module."""
    is_model = isinstance(target, nn.Module)
    layers = []
    for role, model in ({"transformer": target} if is_model else target.components).items():
        if not isinstance(model, nn.Module):
            continue
        denoises = "transformer" in role or "controlnet" in role
        # Several ControlNets come as `nets.0`, `nets.1`, whose numbers are not those of layers.
        for net in getattr(model, "nets", [model]):
            for name, layer in net.named_modules(prefix="" if is_model else role):
                if not hasattr(layer, "processor"):
                    continue
                if denoises and hasattr(layer.processor, "_attention_backend"):
                    cross = getattr(layer, "is_cross_attention", _CROSS_ATTENTION.search(name))
                    layers.append((name, bool(cross), layer))
                elif role != "vae":
                    kind = type(layer.processor).__name__
                    stats.warn_once(f"enable() leaves the {role}'s {kind} layers as they are")
    if not layers:
        raise ValueError(f"{type(target).__name__} has no attention layer that takes a backend")
    return layers


@dataclass
class _Keeper:
    """Takes one layer to 16 bits for the length of a call, since layers may share a processor.

    Between calls the processor has the backend that `enable` gave it. Any other is the user's.
    """

    precision: str
    always: bool
    keep: precision_policy.Keep16Bit
    pipeline: Any
    keeping: bool = False

    def before(self, layer: Any, arguments: Any) -> None:
        self.keeping = layer.processor._attention_backend == _BACKENDS[self.precision] and (
            self.always
            or (self.pipeline is not None and _step_is_kept(self.keep, self.pipeline.scheduler))
        )
        if self.keeping:
            layer.processor._attention_backend = _BACKENDS["native"]

    def after(self, layer: Any, arguments: Any, output: Any) -> None:
        if self.keeping:
            layer.processor._attention_backend = _BACKENDS[self.precision]


@torch.compiler.disable
def _step_is_kept(keep: precision_policy.Keep16Bit, scheduler: Any) -> bool:
    if not hasattr(scheduler, "step_index"):
        return keep.covers_step(None)
    # The index is None until the first step has ended.
    number = scheduler.step_index or getattr(scheduler, "begin_index", None) or 0
    return keep.covers_step(precision_policy.Step(number, len(scheduler.timesteps)))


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
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse
    plain = _parallel_config is None and not (is_causal or return_lse)
    refusal = None
    if attn_mask is not None and not (plain and _masks_only_keys(attn_mask, query, key)):
        refusal = "no support for an attn_mask other than boolean key padding"
    elif is_causal and query.shape[1] != key.shape[1]:
        refusal = "no support for a causal mask aligned top-left"
    if refusal:
        dense.leave_to_framework(refusal, query)
        return _stock(*arguments, _parallel_config)
    if _parallel_config is not None:
        return _CONTEXT_PARALLEL(
            *arguments,
            forward_op=partial(_attend_shard, precision),
            backward_op=_refuse_backward,
            _parallel_config=_parallel_config,
        )
    q, k, v = _as_sdpa_would_broadcast(*_as_sdpa_would_cast(query, key, value))
    if return_lse:  # as a ring needs, and diffusers' native backend cannot give
        out, lse = wavepair.flash_attn_func(
            q, k, v, dropout_p, scale, is_causal, return_lse=True, precision=precision
        )
        return out, lse.transpose(1, 2)
    return dense.attend(
        "diffusers", q, k, v, attn_mask, dropout_p, is_causal, scale, False, precision
    )


def _ours_or_stock(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    return_lse: bool,
    precision: str,
) -> Tensor:
    options = {
        "dropout_p": dropout_p,
        "softmax_scale": scale,
        "causal": causal,
        "precision": precision,
    }
    if key_mask is None:
        out = integration.attend(integration.OWN_KERNEL, q, k, v, options)
    else:
        out = _attend_unmasked_keys(q, k, v, key_mask, options)
    if out is None:
        return _stock(q, k, v, key_mask, dropout_p, causal, scale, q.shape[2] != k.shape[2])
    return out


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


def _attend_shard(precision: str, context: Any, *arguments: Any, **bookkeeping: Any) -> Any:
    return _attention(precision, *arguments)


def _refuse_backward(*arguments: Any, **options: Any) -> None:
    raise RuntimeError("wavepair has no backward pass; train with another backend")


def _masks_only_keys(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    batch, keys = query.shape[0], key.shape[1]
    shapes = (batch, keys), (batch, 1, 1, keys), (1, 1, 1, keys)
    return mask.dtype == torch.bool and mask.shape in shapes


def _attend_unmasked_keys(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]
) -> Tensor | None:
    """Lists each sequence's visible keys as pages of one token, which needs no host sync."""
    batch, seqlen_q, seqlen_k = q.shape[0], q.shape[1], k.shape[1]
    packed = q.flatten(0, 1), k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None]
    index = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    options = options | {
        "max_seqlen_q": seqlen_q,
        "max_seqlen_k": seqlen_k,
        # Only the shapes of these matter to the question.
        "cu_seqlens_q": index,
        "cu_seqlens_k": index,
        "block_table": index.new_empty(batch, seqlen_k),
    }
    if not integration.accepts(integration.OWN_KERNEL, *packed, options):
        return None
    mask = mask.reshape(-1, seqlen_k).expand(batch, -1)
    visible_first = (~mask).byte().argsort(dim=1, stable=True).int()
    options |= {
        "cu_seqlens_q": index * seqlen_q,
        "cu_seqlens_k": prefill.starts_of(mask.sum(1)),
        "block_table": visible_first + index[:-1, None] * seqlen_k,
    }
    out = integration.attend(integration.OWN_KERNEL, *packed, options)
    return None if out is None else out.unflatten(0, (batch, seqlen_q))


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
