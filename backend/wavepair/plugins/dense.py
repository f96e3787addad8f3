"""Lets the diffusion plugins choose a kernel, and count, while a compiled graph runs.

`torch.compile` would otherwise keep the choice that it traced, whatever the later shapes, and
drop the counting. The operators here call the eager code.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wavepair.api import gradients
from wavepair.core.call import empty_lse, output_dtype
from wavepair.plugins import integration

# Each takes the arguments of `attend` after its name. It returns out, or out and a [B, H, S] LSE.
HANDLERS: dict[str, Callable[..., Any]] = {}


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
) -> Any:
    arguments = q, k, v, key_mask, dropout_p, causal, scale, return_lse, precision
    if not torch.compiler.is_compiling():
        return HANDLERS[handler](*arguments)
    tracked = [x for x in (q, k, v) if x.requires_grad] if torch.is_grad_enabled() else []
    with torch.no_grad():
        results = torch.ops.wavepair.plugin_attention(handler, *arguments)
    if tracked:
        results = [gradients.tie(x, tracked) for x in results]
    return tuple(results) if return_lse else results[0]


def leave_to_framework(reason: str, q: Tensor) -> None:
    """For a call that is the framework's at any shape, and so may be traced as its own code."""
    if torch.compiler.is_compiling():
        torch.ops.wavepair.leave_to_framework(reason, q.detach())
    else:
        integration.leave_to_framework(reason)


def _attention(handler: str, *arguments: Any) -> list[Tensor]:
    result = HANDLERS[handler](*arguments)
    return [x.contiguous() for x in (result if isinstance(result, tuple) else [result])]


def _attention_shapes(handler: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    *_, return_lse, _ = rest
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=output_dtype(q.dtype))
    return [out, empty_lse(q)] if return_lse else [out]


def _leave_to_framework(reason: str, q: Tensor) -> None:
    integration.leave_to_framework(reason)


_library = torch.library.Library("wavepair", "FRAGMENT")
_library.define(
    "plugin_attention(str handler, Tensor q, Tensor k, Tensor v, Tensor? key_mask, "
    "float dropout_p, bool causal, float? scale, bool return_lse, str precision) -> Tensor[]"
)
_library.define("leave_to_framework(str reason, Tensor q) -> ()")
_library.impl("plugin_attention", _attention, "CompositeExplicitAutograd")
_library.impl("leave_to_framework", _leave_to_framework, "CompositeExplicitAutograd")
torch.library.register_fake("wavepair::plugin_attention", _attention_shapes, lib=_library)
torch.library.register_fake("wavepair::leave_to_framework", lambda reason, q: None, lib=_library)
# It returns nothing, so the compiler would remove it as dead code.
torch.fx.has_side_effect(torch.ops.wavepair.leave_to_framework.default)
