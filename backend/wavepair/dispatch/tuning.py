"""Finds the route that `wavepair tune` measured nearest to a call."""

import math
import os
from functools import cache
from pathlib import Path

from wavepair.core import settings, stats
from wavepair.core.call import Call, Feature, dtype_name
from wavepair.core.devices import Chip
from wavepair.dispatch import tuning_file
from wavepair.dispatch.tuning_file import Gpu, Route

# A route speaks for calls up to this many times larger or smaller, in each of `_sizes`.
_REACH = 4


def order(call: Call) -> list[str]:
    """Paths from the fastest down, or none if nothing like this call was measured."""
    routes = _routes(settings.tuning_file(), call.chip)
    if not routes or not (wanted := route_of(call)):
        return []
    best, best_distance = [], math.inf
    for route in routes.get(_kind(wanted), ()):
        gaps = [abs(a - b) for a, b in zip(_sizes(route), _sizes(wanted), strict=True)]
        if (
            max(gaps) <= math.log2(_REACH) + 1e-9
            and (distance := math.hypot(*gaps)) < best_distance
        ):
            best, best_distance = route.order, distance
    return best


def route_of(call: Call) -> Route | None:
    """An unmeasured route for exactly this call, if the file's format can describe it."""
    dtype, plain = dtype_name(call.dtype), call.with_precision("native")
    if (
        plain.lacks(Feature.CAUSAL, Feature.GQA, Feature.VARLEN, Feature.PAGED)
        or dtype not in tuning_file.CHOICES["dtype"]
        or 0 in (call.batch, call.heads, call.seqlen_q, call.seqlen_k)
    ):
        return None
    return Route(
        batch=call.batch,
        heads=call.heads,
        len_q=call.seqlen_q,
        len_k=call.seqlen_k,
        head_dim=call.head_dim,
        head_dim_v=call.head_dim_v,
        causal=call.causal,
        grouped=call.kv_heads != call.heads,
        packing="paged" if call.page_size else "varlen" if call.varlen else "dense",
        dtype=dtype,
        precision=call.precision.name,
        rounding=call.rounding,
        order=[],
    )


def gpu_of(chip: Chip) -> Gpu:
    return Gpu(chip.arch, chip.compute_units)


def default_file(chip: Chip) -> Path:
    """Named after the GPU, so that unlike machines can share a home folder."""
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "wavepair", f"{chip.arch}-{chip.compute_units}.toml")


def file_in_use(setting: str, chip: Chip) -> Path | None:
    """`setting` is WAVEPAIR_TUNING. Only a file that it names has to exist."""
    if setting == "off" or not chip.compute_units:
        return None
    if setting:
        return Path(setting)
    return default_file(chip) if os.path.exists(default_file(chip)) else None


def load(path: Path, chip: Chip) -> tuning_file.Tuning | str:
    """The file's contents, or why it is ignored. A file with a mistake in it raises."""
    try:
        tuning = tuning_file.read(path) or tuning_file.Tuning(gpu_of(chip), {}, [])
    except tuning_file.NewerFormatError as error:
        return str(error)
    if tuning.gpu != gpu_of(chip):
        return f"tuning file {path}: it is for {tuning.gpu}, and this GPU is {gpu_of(chip)}"
    return tuning


@cache
def _routes(setting: str, chip: Chip) -> dict[tuple[object, ...], list[Route]]:
    routes: dict[tuple[object, ...], list[Route]] = {}
    if path := file_in_use(setting, chip):
        tuning = load(path, chip)
        if isinstance(tuning, str):
            stats.warn_once(f"ignoring {tuning}")
            return routes
        for route in tuning.routes:
            routes.setdefault(_kind(route), []).append(route)
    return routes


def _kind(route: Route) -> tuple[object, ...]:
    shape = route.head_dim, route.head_dim_v, route.causal, route.grouped, route.packing
    return *shape, route.dtype, route.precision, route.rounding


def _sizes(route: Route) -> tuple[float, ...]:
    return math.log2(route.batch * route.heads), math.log2(route.len_q), math.log2(route.len_k)
