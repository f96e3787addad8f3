"""The accuracy guard: a layer that a reduced precision would ruin goes back to 16 bits.

The self-check asks whether a kernel is right. This asks whether a format suits a layer's values.
"""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from wavepair.api import excerpt
from wavepair.api.request import Request
from wavepair.core import settings, site, stats
from wavepair.core.call import Call, Operands
from wavepair.dispatch import dispatcher, self_check
from wavepair.dispatch.choice import Route

ROWS = 32
# By the bits of Q and K. On real activations 16 bits err by about 0.002, 8 or 6 by up to 0.1, and
# 4 by 0.2.
RUINOUS_ERROR = {16: 0.02, 8: 0.2, 6: 0.2, 4: 0.4}
# Calls that name no layer are judged as one layer, for about a pass through a deep model.
_UNNAMED_CHECKS = 128
# A warm-up on zeros or NaN shows nothing, so it does not count. A layer may never get more.
_BLANK_CHECKS = 16

# All by layer, and the precision that it asks for.
_checks: Counter[tuple[str, str]] = Counter()
_blanks: Counter[tuple[str, str]] = Counter()
_demoted: set[tuple[str, str]] = set()


def has_demoted(asked: str | None) -> bool:
    return bool(_demoted) and (site.current().layer, asked) in _demoted


def is_due(asked: Call, device: torch.device) -> bool:
    layer = site.current().layer
    return (
        _checks[layer, asked.precision.name] < (1 if layer else _UNNAMED_CHECKS)
        and settings.guard_is_on()
        and not self_check.is_capturing(device)
    )


def demotes(request: Request, route: Route, result: Any) -> bool:
    """Judges a call's result, and says whether it must be made again in 16 bits."""
    layer, asked = site.current().layer, route.asked.precision.name
    name, who = route.served.precision.name, f"layer {layer}" if layer else "a layer with no name"
    _checks[layer, asked] += 1
    try:
        found, limit = _error_of(request, route.served, result), RUINOUS_ERROR[bits(name)]
    except torch.OutOfMemoryError:  # a server leaves little free
        stats.warn_once(f"ACCURACY GUARD: no memory to check {who}, which stays in {name}")
        return False
    if found == 0 and _blanks[layer, asked] < _BLANK_CHECKS:
        _blanks[layer, asked] += 1
        _checks[layer, asked] -= 1
    if found <= limit:
        return False
    strict = settings.forced_path()
    stats.warn_once(
        f"ACCURACY GUARD: {who} errs by {found:.0%} in {name}, and the limit is {limit:.0%}; "
        + (
            f"it stays in {name}, since WAVEPAIR_PATH runs what was asked for"
            if strict
            else f"{'it uses' if layer else 'all such layers use'} 16 bits from now on"
        )
    )
    if not strict:
        _demoted.add((layer, asked))
    return not strict


def _error_of(request: Request, call: Call, result: Any) -> float:
    operands = request.operands(call, None)
    if call.sparse:  # skipping blocks has an error of its own, which 16 bits would not mend
        dense = dispatcher.dispatch(dispatcher.decide(call._replace(density=1.0)), operands)
        assert not isinstance(dense, str), dense
        return error(call, operands, dense.out)
    out = result[0] if call.return_lse else result
    return error(call, operands, out.transpose(1, 2) if call.layout == "bhsd" else out)


@torch.no_grad()
def error(call: Call, operands: Operands, out: Tensor) -> float:
    """Relative L2 from fp32, over a few rows of every head. Reading it is the one sync."""
    part = excerpt.largest(call, operands)
    rows = excerpt.spread_rows(part, ROWS)
    exact = excerpt.attention(part, rows)
    distance = (part.rows_of(out, rows) - exact).norm()
    ratio = (distance / exact.norm()).nan_to_num(math.inf, math.inf)
    # Inputs that are not finite are no fault of the precision.
    return ratio.where(exact.isfinite().all() & (distance != 0), 0).item()


def bits(precision: str) -> int:
    """Of Q and K. A reduced precision's name ends in them."""
    return 16 if precision == "native" else int(precision[-1])


def forget() -> None:
    """For a process that goes on to another model, whose layers may have the same names."""
    _checks.clear()
    _blanks.clear()
    _demoted.clear()
