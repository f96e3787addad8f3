"""Lets the diffusion plugins choose a kernel, and count, while a compiled graph runs.

`torch.compile` would otherwise keep the choice that it traced, whatever the later shapes, and
drop the counting. The operators here call the eager code.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wavepair.api import gradients
from wavepair.api.offer import Baseline
from wavepair.api.sdpa import Intercept
from wavepair.core.call import empty_lse, output_dtype
from wavepair.plugins import integration, sparsity

# Each takes q, k, v, the options of `flash_attn_func` and a `sparsity.Text`. It returns out, or out
# and a [B, H, S] LSE.
HANDLERS: dict[str, Callable[..., Any]] = {}
_OPTIONS = "key_mask", "dropout_p", "causal", "softmax_scale", "return_lse", "precision", "density"


def attend(
    handler: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    return_lse: bool,
    precision: str,
    density: float = 1.0,
    text: Sequence[int] = (0, 0, 0),
    by_step: bool = False,
) -> Any:
    """`by_step` keeps a handler that asks for the denoising step out of CUDA graphs."""
    arguments = q, k, v, key_mask, dropout_p, causal, scale, return_lse, precision, density, [*text]
    if not torch.compiler.is_compiling():
        return _handle(handler, *arguments)
    tracked = [x for x in (q, k, v) if x.requires_grad] if torch.is_grad_enabled() else []
    with torch.no_grad():
        ours = torch.ops.wavepair
        operator = ours.plugin_attention_by_step if by_step else ours.plugin_attention
        results = operator(handler, *arguments)
    if tracked:
        results = [gradients.tie(x, tracked) for x in results]
    return tuple(results) if return_lse else results[0]


def offer(
    baseline: Baseline,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    text: Sequence[int],
) -> Any:
    """`integration.attend`, with the density lifted from whatever must stay exact."""
    if options["density"] < 1:
        is_plain = not (options["causal"] or options["dropout_p"])
        is_joint = any(text[:2])
        out = sparsity.attend(baseline, q, k, v, options, text) if is_plain and is_joint else None
        if out is not None:
            return out
        if is_joint or not is_plain or options.get("key_mask") is not None:
            options = options | {"density": 1.0}
    return integration.attend(baseline, q, k, v, options)


def intercept(handler: Callable[..., Tensor]) -> Intercept:
    """Inside `with`, PyTorch's SDPA goes to `handler`, with every argument by position."""

    def by_position(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        return handler(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

    return Intercept(by_position)


def leave_to_framework(reason: str, q: Tensor) -> None:
    """For a call that is the framework's at any shape, and so may be traced as its own code."""
    if torch.compiler.is_compiling():
        torch.ops.wavepair.leave_to_framework(reason, q.detach())
    else:
        integration.leave_to_framework(reason)


def _handle(handler: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    return HANDLERS[handler](q, k, v, dict(zip(_OPTIONS, rest, strict=False)), rest[-1])


def _attention(handler: str, *arguments: Any) -> list[Tensor]:
    result = _handle(handler, *arguments)
    return [x.contiguous() for x in (result if isinstance(result, tuple) else [result])]


def _attention_shapes(handler: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    return_lse = rest[_OPTIONS.index("return_lse")]
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=output_dtype(q.dtype))
    return [out, empty_lse(q)] if return_lse else [out]


def _leave_to_framework(reason: str, q: Tensor) -> None:
    integration.leave_to_framework(reason)


_library = torch.library.Library("wavepair", "FRAGMENT")
_UNCAPTURED = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
for _name, _tags in ("plugin_attention", []), ("plugin_attention_by_step", _UNCAPTURED):
    _library.define(
        f"{_name}(str handler, Tensor q, Tensor k, Tensor v, Tensor? key_mask, float dropout_p, "
        "bool causal, float? scale, bool return_lse, str precision, float density, SymInt[] text) "
        "-> Tensor[]",
        tags=_tags,
    )
    _library.impl(_name, _attention, "CompositeExplicitAutograd")
    torch.library.register_fake(f"wavepair::{_name}", _attention_shapes, lib=_library)
_library.define("leave_to_framework(str reason, Tensor q) -> ()")
_library.impl("leave_to_framework", _leave_to_framework, "CompositeExplicitAutograd")
torch.library.register_fake("wavepair::leave_to_framework", lambda reason, q: None, lib=_library)
# It returns nothing, so the compiler would remove it as dead code.
torch.fx.has_side_effect(torch.ops.wavepair.leave_to_framework.default)
