"""PyTorch's `scaled_dot_product_attention`, and a way to route a model's own calls to it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from wavepair.api import gradients, offer
from wavepair.api.options import KINDS
from wavepair.core.plan import Refusal

_STOCK = functional.scaled_dot_product_attention
# The same kernels. An enclosing override would take `_STOCK`'s call, in its own precision.
_PAST_OVERRIDES = torch.ops.aten.scaled_dot_product_attention.default
_PYTORCH = offer.Baseline(None)
_PLAIN = (Tensor, torch.nn.Parameter)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str = "native",
    density: float = 1.0,
) -> Tensor:
    """As PyTorch's, which serves what we cannot. `stats()` counts those calls as "framework".

    A causal or masked call is dense at any `density`.
    """
    precision, density = _plain(precision, density)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    if reason := _why_only_pytorch(query, key, value, attn_mask, dropout_p):
        if not torch.compiler.is_compiling():
            offer.leave_to_framework(reason)
        return _STOCK(query, key, value, attn_mask, dropout_p, is_causal, **options)
    tensors = as_autocast_would(query, key, value, attn_mask)
    run: Any = torch.ops.wavepair.sdpa if torch.compiler.is_compiling() else _attend
    return run(*tensors, is_causal, scale, enable_gqa, precision, density)


def sdpa_override(precision: str = "native", density: float = 1.0) -> AbstractContextManager[Any]:
    """Inside `with`, this thread's calls of PyTorch's SDPA come to ours, however imported."""
    precision, density = _plain(precision, density)
    return Intercept(partial(scaled_dot_product_attention, precision=precision, density=density))


class Intercept(TorchFunctionMode):
    """Gives each SDPA call's arguments to `handler`, whose own calls reach PyTorch."""

    def __init__(self, handler: Callable[..., Tensor]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is functional.multi_head_attention_forward and not torch.compiler.is_compiling():
            offer.leave_to_framework("PyTorch hides the calls inside nn.MultiheadAttention")
        return (self.handler if func is _STOCK else func)(*args, **(kwargs or {}))


def _plain(precision: str, density: float) -> tuple[str, float]:
    precision = KINDS["precision"].plain("precision", precision)
    return precision, KINDS["density"].plain("density", density)


def _why_only_pytorch(q: Any, k: Any, v: Any, mask: Any, dropout_p: float) -> str | None:
    """What no shape could change. PyTorch also raises its own errors for bad input."""
    tensors = [q, k, v] if mask is None else [q, k, v, mask]
    if any(type(x) not in _PLAIN or x.is_nested or x.is_meta for x in tensors):
        return "no support for nested tensors or subclasses"
    if min(q.dim(), k.dim(), v.dim()) < 2:
        return "no support for tensors without a token axis"
    if gradients.in_forward_mode() or (
        torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    ):
        return "an input requires grad; run inference under torch.no_grad()"
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        return "no support for torch.func transforms"
    return "no support for dropout_p" if dropout_p else None


def as_autocast_would(*tensors: Any) -> tuple[Any, ...]:
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype, cast = torch.get_autocast_dtype(device), (torch.float32, torch.float16, torch.bfloat16)
    return tuple(x.to(dtype) if x is not None and x.dtype in cast else x for x in tensors)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
    precision: str,
    density: float,
) -> Tensor:
    options = {"softmax_scale": scale, "causal": causal, "precision": precision}
    options["density"] = 1.0 if causal or mask is not None else density
    result = _offered(q, k, v, mask, enable_gqa, options)
    if not isinstance(result, Refusal):
        return result
    out = _PAST_OVERRIDES(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=enable_gqa)
    offer.leave_to_framework(result)  # only now, so that bad input gets PyTorch's error
    return out


def _offered(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool, options: dict[str, Any]
) -> Tensor | Refusal:
    if (leading := _leading_axes(q, k, v, enable_gqa)) is None:
        return "no support for these shapes"
    *batch, heads, kv_heads = leading
    seqlen_q, seqlen_k, shape = q.shape[-2], k.shape[-2], _output_shape(q, k, v, leading)
    if refusal := offer.why_decode(seqlen_q):
        return refusal
    if mask is not None:
        if options["causal"] or not _masks_only_keys(mask, batch, len(shape), seqlen_k):
            return "no support for an attn_mask other than boolean key padding"
        options["key_mask"] = mask.expand(*batch, 1, 1, seqlen_k).reshape(-1, seqlen_k)
    if options["causal"] and seqlen_q != seqlen_k:
        if seqlen_q > seqlen_k or seqlen_k != v.shape[-2]:
            return "no support for a causal mask aligned top-left, with more queries than keys"
        k, v = k[..., :seqlen_q, :], v[..., :seqlen_q, :]  # no query sees the others
    q, k, v = (_batched(x, batch, n) for x, n in ((q, heads), (k, kv_heads), (v, kv_heads)))
    if by_token := _is_token_major(q):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = offer.attend(_PYTORCH, q, k, v, layout="bshd" if by_token else "bhsd", **options)
    if isinstance(out, Refusal):
        return out
    out = out.transpose(1, 2) if by_token else out
    return out if len(shape) == 4 else out.reshape(shape)


def _leading_axes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, ...] | None:
    """The broadcast batch axes, the query heads and the KV heads. None if PyTorch must judge."""
    if 0 in (q.numel(), k.numel(), v.numel()) or (
        enable_gqa and min(map(Tensor.dim, (q, k, v))) < 3
    ):
        return None
    heads, *of_kv = (x.shape[-3] if x.dim() > 2 else 1 for x in (q, k, v))
    kv_heads = max(of_kv)
    heads = kv_heads if heads == 1 and not enable_gqa else heads
    grouped = heads % kv_heads == 0 if enable_gqa else kv_heads in (1, heads)
    if not grouped or min(of_kv) not in (1, kv_heads):
        return None
    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        try:
            batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
        except RuntimeError:
            return None
    return *batch, heads, kv_heads


def _output_shape(q: Tensor, k: Tensor, v: Tensor, leading: Sequence[int]) -> tuple[int, ...]:
    return (*leading[:-1], q.shape[-2], v.shape[-1])[-max(q.dim(), k.dim(), v.dim()) :]


def _masks_only_keys(mask: Tensor, batch: Sequence[int], rank: int, keys: int) -> bool:
    widest = (*batch, 1, 1, keys)
    fits = all(n in (1, most) for n, most in zip(mask.shape[::-1], widest[::-1], strict=False))
    return mask.dtype == torch.bool and 2 <= mask.dim() <= rank and fits


def _batched(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    """As [B, H, S, D]."""
    shape = (*batch, heads, *x.shape[-2:])
    return x if len(batch) == 1 and x.shape == shape else x.expand(shape).reshape(-1, *shape[-3:])


def _is_token_major(q: Tensor) -> bool:
    """The output's memory follows q's, as PyTorch's does: models view it without a copy."""
    return q.dim() == 4 and q.stride(1) < q.stride(2)


def _empty_output(q: Tensor, shape: Sequence[int]) -> Tensor:
    if len(shape) == 4 and _is_token_major(q):
        return q.new_empty(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)
    return q.new_empty(shape)


def _operator(q: Tensor, *rest: Any) -> Tensor:
    """Chooses and counts while a compiled graph runs. Its strides must be those that it traced."""
    out = _attend(q, *rest)
    traced = _empty_output(q, out.shape)
    return out if out.stride() == traced.stride() else traced.copy_(out)


def _operator_shape(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> Tensor:
    causal, _, enable_gqa, *_ = rest
    return _empty_output(q, _STOCK(q, k, v, mask, 0.0, causal, enable_gqa=enable_gqa).shape)


_library = torch.library.Library("wavepair", "FRAGMENT")
_library.define(
    "sdpa(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, bool enable_gqa, "
    "str precision, float density) -> Tensor"
)
_library.impl("sdpa", _operator, "CompositeExplicitAutograd")
torch.library.register_fake("wavepair::sdpa", _operator_shape, lib=_library)
