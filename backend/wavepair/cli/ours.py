"""wavepair as a contender: a whole public call, as routed or held to one path."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import wavepair
from wavepair.cli.timing import Contender
from wavepair.core.call import Call, Operands
from wavepair.dispatch import dispatcher


def contender(name: str, call: Call, operands: Operands, path: str | None = None) -> Contender:
    options: dict[str, Any] = {
        "softmax_scale": call.scale,
        "causal": call.causal,
        "precision": call.precision.name,
        "rounding": call.rounding,
        "return_lse": call.return_lse,
        "window_size": call.window,
        "softcap": call.softcap,
        "density": call.density,
    }
    options |= {key: x for key, x in operands._asdict().items() if x is not None}
    if call.varlen:
        options |= {"max_seqlen_q": call.seqlen_q, "max_seqlen_k": call.seqlen_k}
    function: Any = wavepair.flash_attn_varlen_func if call.varlen else wavepair.flash_attn_func
    context = partial(setting, "WAVEPAIR_PATH", path) if path else nullcontext
    return Contender(name, partial(function, **options), context)


def path_of(call: Call) -> str | None:
    """The path on which a kernel of our own has this call, whatever routing would prefer."""
    return next((path for path in ("hip", "triton") if dispatcher.explain(call, path).path), None)


@contextmanager
def setting(variable: str, value: str) -> Iterator[None]:
    before = os.environ.get(variable, "")  # an empty setting counts as none
    os.environ[variable] = value
    try:
        yield
    finally:
        os.environ[variable] = before
