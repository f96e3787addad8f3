"""What the plugins of the LLM servers share in translating a prefill to our arguments."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from wavepair import UnsupportedCallError
from wavepair.api import offer
from wavepair.core.plan import Refusal


def why_untranslatable(extras: Mapping[str, Any]) -> str | None:
    """Names whichever of `extras` the framework asks for. Our functions have no such arguments.

    Plugins pass every option that they do not know, so that a new one is never dropped.
    """
    asked = [name for name, value in extras.items() if isinstance(value, Tensor) or value]
    return f"no support for {', '.join(asked)}" if asked else None


def starts_of(lengths: Tensor) -> Tensor:
    """`cu_seqlens` for these lengths."""
    return pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def workspace_bytes(
    baseline: offer.Baseline,
    q: Tensor,
    page: Tensor,
    sequences: int,
    keys: int,
    options: dict[str, Any],
) -> int | None:
    """The most that a prefill of `q` over such pages allocates. None if none would be ours.

    The largest batch need not take the most, since it may run in another precision.
    """
    sizes = []
    for batch in {min(4**power, sequences) for power in range(sequences.bit_length())}:
        starts = q.new_empty(batch + 1, dtype=torch.int32)
        lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_k": keys}
        lengths["max_seqlen_q"] = min(len(q), keys)
        table = starts[:1].expand(batch, -(-keys // page.shape[1]))
        with suppress(UnsupportedCallError):  # strict mode raises when such a call really comes
            plan = offer.plan(baseline, q, page, page, block_table=table, **lengths, **options)
            if not isinstance(plan, Refusal):
                sizes.append(plan.workspace_bytes)
    return max(sizes, default=None)
