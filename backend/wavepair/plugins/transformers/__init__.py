"""transformers: importing this registers our backends' names for `attn_implementation=`."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

import wavepair
from wavepair.api import offer, sdpa
from wavepair.core import site
from wavepair.core.plan import Refusal
from wavepair.plugins import integration, precision_policy
from wavepair.plugins.transformers import patterns
from wavepair.plugins.transformers.patterns import Pattern

with integration.version_guard("transformers"):
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

__all__: list[str] = []

# Ours, by the names that models use. SDPA has none of them.
_BEYOND_SDPA = {"softcap": "softcap", "s_aux": "sinks", "sinks": "sinks"}
_SELECTED_KEYS = ("indices", "block_indices")  # only "sdpa" and "eager" get these as a mask

_names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
_met: Counter[tuple[str, int | None]] = Counter()
_answers = WeakIdKeyDictionary()
_built = WeakIdKeyDictionary()  # the masks that transformers made, which a caller's own is not


def _mask(*arguments: Any, **named: Any) -> Tensor | None:
    mask = sdpa_mask(*arguments, **named)
    if mask is not None and not torch.compiler.is_compiling():
        _built[mask] = True
    return mask


def _attention(name: str, module: Any, *arguments: Any, **named: Any) -> tuple[Tensor, None]:
    """The arguments are those of `sdpa_attention_forward`. The output is [B, S, H, D]."""
    if selected := [key for key in _SELECTED_KEYS if named.get(key) is not None]:
        raise wavepair.UnsupportedCallError(f"no support for this model's {selected[0]}; use sdpa")
    extras = {ours: named[key] for key, ours in _BEYOND_SDPA.items() if named.get(key) is not None}
    needs_reading = extras or named.get("cu_seq_lens_q") is not None
    if torch.compiler.is_compiling() and not needs_reading:  # a traced mask cannot be read
        index = getattr(module, "layer_idx", None) if precision_policy.keep_16bit().layers else None
        with wavepair.sdpa_override(_precision(name, index)):
            return sdpa_attention_forward(module, *arguments, **named)
    return _eagerly(name, extras, module, *arguments, **named), None


@torch.compiler.disable
def _eagerly(
    name: str,
    extras: dict[str, Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **named: Any,
) -> Tensor:
    layer = _names.get(module) or _meet(name, module)
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    mask, pattern = attention_mask, _pattern(layer, attention_mask, causal, query, key)
    if pattern and (packed := _with_documents(layer, mask, pattern, query, key, named)) is not None:
        mask, pattern = packed, _pattern(layer, packed, causal, query, key)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    if pattern is None or named.get("position_bias") is not None:
        reason = "no support for a bias, or a mask beyond padding, windows and packed documents"
    elif trains:
        reason = "an input requires grad; run inference under torch.no_grad()"
    else:
        reason = "" if extras else offer.why_decode(query.shape[2]) or ""
    if reason and extras:
        raise wavepair.UnsupportedCallError(f"{reason}. SDPA has no {', '.join(extras)}: use eager")
    if reason:
        integration.leave_to_framework(reason)
    else:
        assert pattern
        options = {"dropout_p": dropout, "softmax_scale": scaling, **pattern.options(), **extras}
        options["precision"] = _precision(name, precision_policy.layer_index(layer))
        with site.at(layer):
            if (out := _ours(query, key, value, pattern, options, must=bool(extras))) is not None:
                return out
    arguments = query, key, value, mask, dropout, scaling, is_causal
    return sdpa_attention_forward(module, *arguments, **named)[0]


def _ours(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, options: dict[str, Any], must: bool
) -> Tensor | None:
    """None hands the call back. `must` means that SDPA has no such call."""
    batch, packed = len(q), pattern.cu_seqlens is not None
    q, k, v = (x.transpose(1, 2) for x in sdpa.as_autocast_would(q, k, v))
    k, v = k[:, : pattern.keys], v[:, : pattern.keys]
    if packed:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    if "sinks" in options:
        options["sinks"] = options["sinks"].detach().flatten().float()
    if must and isinstance(offer.plan(integration.OWN_KERNEL, q, k, v, **options), Refusal):
        function: Any = wavepair.flash_attn_varlen_func if packed else wavepair.flash_attn_func
        out = function(q, k, v, **{key: x for key, x in options.items() if x is not None})
    else:
        out = integration.attend(integration.OWN_KERNEL, q, k, v, options)
    return out.unflatten(0, (batch, -1)) if packed and out is not None else out


def _pattern(layer: str, mask: Tensor | None, causal: bool, q: Tensor, k: Tensor) -> Pattern | None:
    batch, queries, keys = len(q), q.shape[2], k.shape[2]
    if mask is None:  # SDPA's causal mask, which aligns top-left
        if not causal or queries == 1:
            return Pattern(keys)
        return Pattern(queries, (-1, 0)) if queries <= keys else None
    shapes = [(n, 1, rows, keys) for n in (1, batch) for rows in (1, queries)]
    if mask.dtype != torch.bool or mask.shape not in shapes:
        return None
    whole = mask[:, 0].expand(batch, -1, -1)
    if whole.shape[1] == 1 or whole.stride(1) == 0:
        return Pattern(keys, key_mask=whole[:, 0])
    return _once(mask, layer, batch, partial(patterns.find, whole))


def _with_documents(
    layer: str, mask: Tensor | None, pattern: Pattern, q: Tensor, k: Tensor, named: dict[str, Any]
) -> Tensor | None:
    """A mask with the packed documents that flash-attn's users mark, if this one lacks them.

    With a cache or padding, transformers leaves them out. A position of 0 marks nothing on
    padding, nor under a caller's own mask.
    """
    batch, tokens, causal = len(q), q.shape[2], pattern.window[1] == 0
    starts, positions = named.get("cu_seq_lens_q"), named.get("position_ids")
    if tokens == 1 or tokens != k.shape[2] or pattern.cu_seqlens is not None:
        return None
    if isinstance(starts, Tensor) and batch == 1:
        marks = starts
    elif mask is not None and mask not in _built:
        return None
    elif causal and isinstance(positions, Tensor) and positions.shape[1:] == (tokens,):
        marks = positions
    else:
        return None

    def joined() -> Tensor | None:
        own = torch.arange(tokens, device=q.device)
        firsts = torch.isin(own, marks.to(q.device))[None] if marks is starts else marks == 0
        real = torch.ones_like(firsts) if mask is None else mask[:, 0].any(1)
        firsts = firsts & real
        if not (firsts & (real.cumsum(1) > 1)).any():
            return None
        whole = patterns.documents(firsts)[:, None]
        return whole & mask if mask is not None else whole.tril() if causal else whole

    return _once(marks if mask is None else mask, layer, (id(marks), causal, tokens), joined)


def _once(owner: Tensor, layer: str, question: Any, answer: Callable[[], Any]) -> Any:
    """Layers share their mask, and so an answer, which must not hold on to its `owner`.

    A layer that asks again is in a new pass, before which the owner may have been written to.
    """
    if integration.is_capturing():  # an answer waits for the device
        return None
    answers = _answers.setdefault(owner, {})
    if question not in answers or layer in answers[question][1]:
        answers[question] = answer(), set()
    answers[question][1].add(layer)
    return answers[question][0]


def _meet(name: str, module: Any) -> str:
    """Names a layer. One with no number gets the order of its first call."""
    integration.announce("transformers", name)
    layers = getattr(getattr(module, "config", None), "num_hidden_layers", 0)
    precision_policy.report_unmatched_in_llm(integration.PRECISION_OF[name], layers)
    kind, index = type(module).__name__, getattr(module, "layer_idx", None)
    _met[kind, index] += 1
    repeat = _met[kind, index]
    if not isinstance(index, int):
        index, repeat = repeat - 1, 1
    return _names.setdefault(module, f"{kind}{f'#{repeat}' if repeat > 1 else ''}.{index}")


def _precision(name: str, index: int | None) -> str:
    return precision_policy.layer_precision(integration.PRECISION_OF[name], index)


def _check_model(original: Callable[..., str], model: Any, *rest: Any, **named: Any) -> str:
    """A model with attention of its own would ignore us, and misread SDPA's mask."""
    chosen = original(model, *rest, **named)
    takes_mask = model._supports_sdpa or getattr(model, "_supports_flash_attn", False)
    if chosen in integration.PRECISION_OF and not (
        takes_mask and model._can_set_attn_implementation()
    ):
        raise ValueError(f"{type(model).__name__} cannot take attn_implementation={chosen!r}")
    return chosen


with integration.version_guard("transformers"):
    integration.require(PreTrainedModel, "_supports_sdpa", "_can_set_attn_implementation")
    integration.wrap(PreTrainedModel, "get_correct_attn_implementation", _check_model)
    for _name in integration.PRECISION_OF:
        AttentionInterface.register(_name, partial(_attention, _name))
        AttentionMaskInterface.register(_name, _mask)
