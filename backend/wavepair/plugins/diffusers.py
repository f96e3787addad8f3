"""diffusers: `enable(pipeline)` sends its transformer's attention through wavepair."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import wavepair
from wavepair.plugins import integration, precision_policy, prefill

with integration.version_guard("diffusers"):
    from diffusers.models import attention_dispatch

__all__ = ["enable"]


def enable(target: Any, precision: str = "native") -> None:
    """Selects wavepair for a pipeline's transformers, or for one model.

    `model.reset_attention_backend()` undoes it.
    """

    if precision not in _BACKENDS:
        raise ValueError(f"precision must be one of {tuple(_BACKENDS)}, not {precision!r}")
    keep = precision_policy.keep_16bit()
    pipeline = None if isinstance(target, nn.Module) else target
    by_step = precision == "fp8" and keep.has_steps
    if by_step and pipeline is None:
        raise ValueError(
            f"{precision_policy.VARIABLE} names steps, so enable() needs the whole pipeline"
        )
    for name, layer in _attention_layers(target):
        cross = getattr(layer, "is_cross_attention", False)
        own_precision = precision_policy.layer_precision(
            precision, precision_policy.layer_index(name), cross
        )
        layer.processor._attention_backend = _BACKENDS[own_precision]
        if hook := vars(layer).pop("_wavepair_hook", None):
            hook.remove()
        # Layers may share one processor, so a choice that varies is made again before each call.
        if precision == "fp8" and keep != precision_policy.Keep16Bit():
            choose = partial(_choose_backend, own_precision, keep, pipeline if by_step else None)
            layer._wavepair_hook = layer.register_forward_pre_hook(choose)


def _attention_layers(target: Any) -> list[tuple[str, Any]]:
    components = {"transformer": target} if isinstance(target, nn.Module) else target.components
    layers = [
        (name, layer)
        for role, model in components.items()
        if "transformer" in role and isinstance(model, nn.Module)
        for name, layer in model.named_modules()
        if hasattr(getattr(layer, "processor", None), "_attention_backend")
    ]
    if not layers:
        raise ValueError(f"{type(target).__name__} has no attention layer that takes a backend")
    return layers


def _choose_backend(
    precision: str, keep: precision_policy.Keep16Bit, pipeline: Any, layer: Any, arguments: Any
) -> None:
    if layer.processor._attention_backend not in _BACKENDS.values():
        return
    if pipeline is not None and _step_is_kept(keep, pipeline.scheduler):
        precision = "native"
    layer.processor._attention_backend = _BACKENDS[precision]


@torch.compiler.disable
def _step_is_kept(keep: precision_policy.Keep16Bit, scheduler: Any) -> bool:
    if not hasattr(scheduler, "step_index"):
        return keep.covers_step(None)
    # The index is None until the first step has ended.
    number = scheduler.step_index or getattr(scheduler, "begin_index", None) or 0
    return keep.covers_step(precision_policy.Step(number, len(scheduler.timesteps)))


def _register(name: str, precision: str) -> Any:
    member = integration.add_member(attention_dispatch.AttentionBackendName, name)
    registry = attention_dispatch._AttentionBackendRegistry
    registry.register(member, supports_context_parallel=True)(partial(_attention, precision))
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
    if attn_mask is not None and not (plain and _masks_only_keys(attn_mask, key)):
        integration.leave_to_framework("no support for an attn_mask other than boolean key padding")
        return _NATIVE(*arguments, _parallel_config=_parallel_config)
    if is_causal and query.shape[1] != key.shape[1]:
        integration.leave_to_framework("no support for a causal mask aligned top-left")
        return _NATIVE(*arguments, _parallel_config=_parallel_config)
    if _parallel_config is not None:
        return _CONTEXT_PARALLEL(
            *arguments,
            forward_op=partial(_attend_shard, precision),
            backward_op=_refuse_backward,
            _parallel_config=_parallel_config,
        )
    query, key, value = _as_sdpa_would_cast(query, key, value)
    options: dict[str, Any] = {"softmax_scale": scale, "precision": precision}
    if attn_mask is not None:
        return _attend_unmasked_keys(query, key, value, attn_mask, dropout_p=dropout_p, **options)
    result = wavepair.flash_attn_func(
        query, key, value, dropout_p, causal=is_causal, return_lse=return_lse, **options
    )
    return (result[0], result[1].transpose(1, 2)) if return_lse else result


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


def _masks_only_keys(mask: Tensor, key: Tensor) -> bool:
    batch, keys = key.shape[:2]
    return mask.dtype == torch.bool and mask.shape in ((batch, keys), (batch, 1, 1, keys))


def _attend_unmasked_keys(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **options: Any) -> Tensor:
    """Lists each sequence's visible keys as pages of one token, which needs no host sync."""
    batch, len_q, len_k = q.shape[0], q.shape[1], k.shape[1]
    mask = mask.reshape(batch, len_k)
    index = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    visible_first = (~mask).byte().argsort(dim=1, stable=True).int()
    out = wavepair.flash_attn_varlen_func(
        q.flatten(0, 1),
        k.flatten(0, 1)[:, None],
        v.flatten(0, 1)[:, None],
        index * len_q,
        prefill.starts_of(mask.sum(1)),
        len_q,
        len_k,
        block_table=visible_first + index[:-1, None] * len_k,
        **options,
    )
    return out.unflatten(0, (batch, len_q))


with integration.version_guard("diffusers"):
    _NATIVE = attention_dispatch._native_attention
    _CONTEXT_PARALLEL = attention_dispatch._templated_context_parallel_attention
    _BACKENDS = {
        precision: _register(name, precision)
        for name, precision in integration.PRECISION_OF.items()
    }
