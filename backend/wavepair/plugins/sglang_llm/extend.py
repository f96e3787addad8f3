"""Takes over the last step of a stock SGLang backend's `forward_extend`: the kernel call.

Everything before it stays the host's, including the many ways in which it writes its cache.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch import Tensor

from wavepair.core import site
from wavepair.plugins import integration, precision_policy
from wavepair.plugins.sglang_llm import kernels

with integration.version_guard("sglang"):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.runtime_context import get_exec

    # Speculation's verify and draft passes are decodes in all but name.
    _PREFILL_MODES = (ForwardMode.EXTEND, ForwardMode.MIXED)


def take_over(backend: Any, host: str, name: str, model: Any) -> None:
    """Changes this one instance, so that its class is still exactly the stock one."""
    asked = integration.PRECISION_OF[name]
    refusal = f"SGLang's {host} backend chose a kernel that we leave alone"
    extend = kernels.Extend(asked)

    def adapt(adapter: Callable[..., Any], kernel: Any, /, *rest: Any, **named: Any) -> Any:
        extend.reached = True
        result = adapter(extend, *rest, **named)
        return kernel(*rest, **named) if result is None else result

    with integration.version_guard("sglang"):
        stock = backend.forward_extend
        integration.require_signature(stock, "q", "k", "v", "layer", "forward_batch")
        swaps = [
            (vars(owner), attribute, kernel, partial(adapt, adapter, kernel))
            for owner, attribute, adapter in kernels.seams(backend, host)
            for kernel in [getattr(owner, attribute)]
        ]
        if get_exec().deterministic.enable_deterministic_inference:
            swaps, refusal = [], "our kernels are not batch-invariant, as deterministic mode needs"
        layers, cross = model.num_hidden_layers, model.is_encoder_decoder
    integration.announce("sglang", name, extends=host)
    precision_policy.report_unmatched_in_llm(asked, layers, cross)

    @wraps(stock)
    def forward_extend(
        q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, *rest: Any, **named: Any
    ) -> Any:
        if forward_batch.forward_mode not in _PREFILL_MODES:
            return stock(q, k, v, layer, forward_batch, *rest, **named)
        extend.begin(layer, forward_batch, getattr(backend, "forward_metadata", None))
        for scope, attribute, _, ours in swaps:
            scope[attribute] = ours
        try:
            with site.at(f"layers.{layer.layer_id}", bool(layer.is_cross_attention)):
                result = stock(q, k, v, layer, forward_batch, *rest, **named)
        finally:
            for scope, attribute, kernel, _ in swaps:
                scope[attribute] = kernel
            extend.end()
        if not extend.reached:
            integration.leave_to_framework(refusal)
        return result

    backend.forward_extend = forward_extend
