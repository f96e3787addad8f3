"""Our backends, each a subclass of the one that vllm-omni would have chosen without the flag.

So each declares that one's abilities, and whatever is not plain attention stays with it.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from wavepair.core import settings, site, stats
from wavepair.plugins import integration, precision_policy, prefill

with integration.version_guard("vllm-omni"):
    from vllm_omni.diffusion import forward_context
    from vllm_omni.diffusion.attention import selector
    from vllm_omni.diffusion.attention.backends.abstract import AttentionImpl, AttentionMetadata
    from vllm_omni.platforms import current_omni_platform

    integration.require_signature(AttentionImpl.forward, "self", "query", "key", "value")
    integration.require(AttentionMetadata, "attn_mask", "extra")
    integration.require(forward_context.ForwardContext, "denoise_step_idx", "total_denoise_steps")

# Of the metadata: what the layer has already applied, and hints that dense attention may ignore.
_UNDERSTOOD = {
    *("attn_mask", "joint_attn_mask", "joint_query", "joint_key", "joint_value", "joint_strategy"),
    *("video_layout", "cross_kv_rows_validated", "cross_query_mask", "cross_pair_mask_validated"),
    "extra",
}
# Of its `extra`, what changes a dense backend's result. Backends must ignore keys they do not know.
_MEANINGFUL = ("cu_seqlens_q", "cu_seqlens_k", "valid_kv_length", "kv_cache_dtype")
_layers: list[tuple[str, bool]] = []
_built: Counter[str] = Counter()  # by prefix. Wan2.2's two transformers share theirs


def __getattr__(name: str) -> Any:
    """vllm-omni finds a backend by its dotted path."""
    if name not in integration.PRECISION_OF:
        raise AttributeError(name)
    return _backend(name)


@cache
def _backend(name: str) -> type:
    with integration.version_guard("vllm-omni"):
        stock = selector._cached_get_backend_cls(None, selector.HEAD_SIZE_UNKNOWN, False)
        _publish_step_counts()
        traits = {"name": name, "stock_name": stock.get_name()}
        impl = type("WavepairImpl", (_Impl, stock.get_impl_cls()), traits)
    answers = {"get_name": lambda: name.upper(), "get_impl_cls": lambda: impl}
    return type("WavepairBackend", (stock,), {key: staticmethod(x) for key, x in answers.items()})


@cache
def _publish_step_counts() -> None:
    """Pipelines tell the number of a step, but not how many there are."""

    def record(original: Callable[..., Any], pipeline: Any, *rest: Any, **named: Any) -> Any:
        result = original(pipeline, *rest, **named)
        scheduler = named.get("scheduler") or getattr(pipeline, "scheduler", None)
        timesteps = getattr(scheduler, "timesteps", None)
        if forward_context.is_forward_context_available() and timesteps is not None:
            forward_context.get_forward_context().wavepair_steps = len(timesteps)
        return result

    integration.wrap(forward_context.DenoiseProgressMixin, "record_denoise_step", record)


class _Impl(AttentionImpl):
    name: str
    stock_name: str

    def __init__(self, *, softmax_scale: float, causal: bool = False, **others: Any) -> None:
        super().__init__(softmax_scale=softmax_scale, causal=causal, **others)
        integration.announce("vllm-omni", self.name, self.stock_name)
        self._options: dict[str, Any] = {"softmax_scale": softmax_scale, "causal": causal}
        on_aiter = current_omni_platform.is_rocm() and self.stock_name == "FLASH_ATTN"
        self._baseline = integration.AITER_DEFAULT if on_aiter else integration.OWN_KERNEL

        cross, prefix = others.get("role") == "cross", others.get("prefix") or "attention"
        earlier = _built[prefix]
        _built[prefix] += 1
        if precision_policy.layer_index(prefix) is None:  # numbered in the order of building
            prefix, earlier = f"{prefix}.{earlier}", 0
        name = f"#{earlier + 1}.{prefix}" if earlier else prefix
        self._policy = precision_policy.LayerPolicy(
            name,
            cross,
            integration.PRECISION_OF[self.name],
            settings.density(),
            precision_policy.keep_dense(),
        )
        _layers.append((prefix, cross))

    @torch.compiler.disable  # a compiled block is shared by layers that need not share a precision
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None
    ) -> Tensor:
        if reason := _why_not(attn_metadata, query, key, self._options["causal"]):
            integration.leave_to_framework(reason)
        elif (out := self._offer(query, key, value, attn_metadata)) is not None:
            return out
        return super().forward(query, key, value, attn_metadata)

    def _offer(self, q: Tensor, k: Tensor, v: Tensor, metadata: Any) -> Tensor | None:
        policy, step, mask = self._policy, _step(), getattr(metadata, "attn_mask", None)
        has_cross_attention = _inspect_model(self.name, len(_layers))
        precision, density = policy.at(step)
        is_plain = has_cross_attention and mask is None and not self._options["causal"]
        options = {"key_mask": mask, "precision": precision, "density": density if is_plain else 1}
        with site.at(policy.name, policy.cross, step):
            return integration.attend(self._baseline, q, k, v, self._options | options)


@cache
def _inspect_model(name: str, layers: int) -> bool:
    """Once it is whole, by its first call. Without cross-attention, text may lie anywhere in k."""
    precision_policy.report_unmatched(_layers, integration.PRECISION_OF[name], settings.density())
    if not (found := any(cross for _, cross in _layers)) and settings.density() < 1:
        stats.warn_once("in vllm-omni, a model without cross-attention stays dense")
    return found


def _why_not(metadata: Any, q: Tensor, k: Tensor, causal: bool) -> str | None:
    if causal and q.shape[1] != k.shape[1]:
        return "vllm-omni's backends disagree on how a causal mask aligns"
    if metadata is None:
        return None
    given = {name: x for name, x in vars(metadata).items() if name not in _UNDERSTOOD}
    if reason := prefill.why_untranslatable(
        given | {x: metadata.extra.get(x) for x in _MEANINGFUL}
    ):
        return reason
    mask = metadata.attn_mask
    if mask is not None and (causal or mask.dtype != torch.bool or mask.shape != k.shape[:2]):
        return "no support for an attn_mask other than boolean key padding"
    return None


def _step() -> precision_policy.Step | None:
    # A captured graph is replayed at every step.
    if not forward_context.is_forward_context_available() or integration.is_capturing():
        return None
    context = forward_context.get_forward_context()
    total = context.total_denoise_steps or getattr(context, "wavepair_steps", None)
    number = context.denoise_step_idx
    return precision_policy.Step(number, total) if total and number is not None else None
