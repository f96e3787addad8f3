"""Our names among diffusers' attention backends."""

import inspect
import threading
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import wavepair
from wavepair.plugins import dense, integration, masks, sparsity

with integration.version_guard("diffusers"):
    from diffusers.models import attention_dispatch


class Running(NamedTuple):
    """What a backend must know of the layer that calls it."""

    asked: str = ""  # the precision of `enable`. A backend of any other is the user's, and stands
    precision: str = ""
    density: float = 1.0
    is_ever_sparse: bool = False
    by_step: str = ""  # in a compiled graph: the handler that has the last word on those two
    text_tokens: int = 0
    squares_mask: bool = False  # whether its mask is known to be m[i] * m[j]
    given_mask: Tensor | None = None  # that from which it is known to make its mask


class _Thread(threading.local):
    running = Running()


thread = _Thread()


def _register(name: str, precision: str) -> Any:
    member = integration.add_member(attention_dispatch.AttentionBackendName, name)
    _REGISTRY.register(member, supports_context_parallel=True)(partial(attention, precision))
    return member


def attention(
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
    running, scalars = thread.running, (dropout_p, is_causal, scale, enable_gqa, return_lse)
    if precision == running.asked:
        precision = running.precision
    parallel = _parallel_config and _parallel_config.context_parallel_config
    seen, refusal = None, None
    if is_causal and query.shape[1] != key.shape[1]:
        refusal = "no support for a causal mask aligned top-left"
    elif not torch.compiler.is_compiling() and integration.is_switched_off() and not return_lse:
        is_ring = parallel is not None and parallel.ring_degree > 1
        refusal = None if is_ring and attn_mask is None else "WAVEPAIR_PATH=aiter"
    elif attn_mask is not None and not is_causal and _is_square_bias(attn_mask, query, running):
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        query, key = masks.with_square_bias(query, key, attn_mask, scale)
        attn_mask, scalars = None, (dropout_p, is_causal, scale, enable_gqa, return_lse)
    elif attn_mask is not None:
        seen = None if is_causal else _padding(attn_mask, query, key, running, parallel)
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


def _is_squared(mask: Tensor, query: Tensor, running: Running) -> bool:
    tokens = query.shape[1]
    return running.squares_mask and mask.shape[1:] == (1, tokens, tokens)


def _is_square_bias(mask: Tensor, query: Tensor, running: Running) -> bool:
    """Chroma's pipeline gives its mask as floats, which SDPA adds to the scores."""
    return _is_squared(mask, query, running) and mask.is_floating_point()


def _padding(
    mask: Tensor, query: Tensor, key: Tensor, running: Running, parallel: Any
) -> masks.Seen | None:
    batch = max(query.shape[0], key.shape[0])
    if _is_squared(mask, query, running):
        return masks.square(mask, batch)
    if mask.shape == (query.shape[0], key.shape[1]):  # as diffusers' own backend reads it
        mask = mask[:, None, None]
    is_by_key = mask.dim() == 4 and mask.shape[2] == 1  # such as one repeated for each head
    group = None
    if parallel is not None and not torch.compiler.is_compiling():
        group = parallel._flattened_mesh.get_group()
    return masks.padding(mask, batch, running.given_mask if is_by_key else None, group)


def _across_ranks(
    precision: str, config: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *scalars: Any
) -> Any:
    parallel = config.context_parallel_config
    if parallel.ring_degree > 1 and thread.running.is_ever_sparse:
        raise ValueError(sparsity.RING_REFUSAL)
    mask = None if mask is None else mask.contiguous()  # as a collective needs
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
    running = thread.running
    # Models differ in which end has the text, so both are spared.
    density, ends = running.density, running.text_tokens
    text = sparsity.Text(ends, ends)
    if ends and shards > 1:  # under `ulysses_anything`, shards differ by a token or two
        text = sparsity.Text(ends + shards, ends + shards, k.shape[1] // shards)
    if density < 1 and key_mask is not None:
        density = sparsity.density_under(key_mask, running.given_mask, text, density)
    scalars = dropout_p, causal, scale, return_lse, precision, 1.0 if return_lse else density
    handler = running.by_step or "diffusers"
    result = dense.attend(handler, q, k, v, key_mask, *scalars, text, bool(running.by_step))
    return (result[0], result[1].transpose(1, 2)) if return_lse else result


def ours_or_stock(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], text: Any) -> Any:
    if options["return_lse"]:  # as a ring needs, and diffusers' native backend cannot give
        return wavepair.flash_attn_func(q, k, v, **options)
    if (out := dense.offer(integration.OWN_KERNEL, q, k, v, options, text)) is not None:
        return out
    mask = None if options["key_mask"] is None else options["key_mask"][:, None, None]
    scalars = map(options.get, ("dropout_p", "causal", "softmax_scale"))
    return _stock(q, k, v, mask, *scalars, q.shape[2] != k.shape[2])


def _stock(*arguments: Any) -> Any:
    """diffusers' default backend, on as many of the arguments of `attention` as are given."""
    backend = _REGISTRY._active_backend
    if backend in BACKENDS.values():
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


dense.HANDLERS["diffusers"] = ours_or_stock
_ARGUMENTS = tuple(inspect.signature(attention).parameters)[1:]
with integration.version_guard("diffusers"):
    _REGISTRY = attention_dispatch._AttentionBackendRegistry
    _CONTEXT_PARALLEL = attention_dispatch._templated_context_parallel_attention
    integration.require(_REGISTRY, "_active_backend", "_backends", "_supported_arg_names")
    integration.require_signature(attention_dispatch._native_attention, *_ARGUMENTS)
    integration.require_signature(_CONTEXT_PARALLEL, *_ARGUMENTS[:-1])
    BACKENDS = {
        precision: _register(name, precision)
        for name, precision in integration.PRECISION_OF.items()
    }
    PRECISIONS = {backend: precision for precision, backend in BACKENDS.items()}
