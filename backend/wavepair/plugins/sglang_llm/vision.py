"""Takes over the two kernels that SGLang's vision encoders use on ROCm, always in 16 bits."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from wavepair.core import site
from wavepair.plugins import dense, integration, prefill

with integration.version_guard("sglang"):
    from sglang.srt.layers.attention import vision
    from sglang.srt.runtime_context import get_exec

_AITER_ARGUMENTS = {"cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "softmax_scale"}
_TRITON_ARGUMENTS = "q", "k", "v", "o", "b_start_loc", "b_seq_len", "max_input_len", "is_causal"


@cache
def take_over() -> None:
    """Before the model is built."""
    with integration.version_guard("sglang"):
        integration.require_signature(vision.context_attention_fwd, *_TRITON_ARGUMENTS)
        integration.wrap(vision, "context_attention_fwd", _triton)
        integration.wrap(vision.VisionAiterAttention, "__init__", _construct)
        integration.wrap(vision.VisionAttention, "__init__", _name_layer)


def _name_layer(init: Callable[..., None], layer: Any, *rest: Any, **named: Any) -> None:
    init(layer, *rest, **named)
    name = named.get("prefix", "")
    layer.register_forward_pre_hook(lambda *_: site.enter(name))
    layer.register_forward_hook(lambda *_: site.leave(), always_call=True)


def _construct(init: Callable[..., None], backend: Any, **named: Any) -> None:
    init(backend, **named)
    with integration.version_guard("sglang"):
        backend.flash_attn_varlen_func = partial(_aiter, backend.flash_attn_varlen_func)


def _aiter(stock: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **named: Any) -> Any:
    out = None
    if not _hands_back(q, {name: named[name] for name in named if name not in _AITER_ARGUMENTS}):
        out = integration.attend(integration.AITER_DEFAULT, q, k, v, named)
    return stock(q=q, k=k, v=v, **named) if out is None else out


def _triton(stock: Callable[..., None], *rest: Any, **named: Any) -> None:
    q, k, v, out, starts, lengths, longest = rest[:7]
    extras = {name: value for name, value in named.items() if name != "sm_scale"}
    extras["other arguments"] = len(rest) > 7 or "is_causal" not in named
    extras["sequences without an end"] = len(starts) != len(lengths) + 1
    if _hands_back(q, extras):
        return stock(*rest, **named)
    options = {"softmax_scale": named.get("sm_scale"), "out": out}
    options |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], starts.to(q.device, torch.int32))
    options |= dict.fromkeys(["max_seqlen_q", "max_seqlen_k"], int(longest))
    # Only a batch of equal rows can be a padded one, whose images end before their rows do.
    if may_be_padded := len(lengths) > 1 and len(q) == len(lengths) * longest:
        options["seqused_k"] = lengths.int()
    if integration.attend(integration.OWN_KERNEL, q, k, v, options) is None:
        return stock(*rest, **named)
    if may_be_padded:
        padding = torch.arange(longest, device=q.device) >= lengths[:, None]
        out.masked_fill_(padding.view(-1, 1, 1), 0)


def _hands_back(q: Tensor, extras: dict[str, Any]) -> bool:
    extras["a compiled or captured encoder"] = (
        torch.compiler.is_compiling() or integration.is_capturing()
    )
    extras["deterministic mode"] = get_exec().deterministic.enable_deterministic_inference
    if refusal := prefill.why_untranslatable(extras):
        dense.leave_to_framework(refusal, q)
    return bool(refusal)
