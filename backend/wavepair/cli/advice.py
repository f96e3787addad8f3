"""The fastest flag and settings under which no layer of a recording errs by more than a limit."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from typing import NamedTuple

from wavepair.core import settings
from wavepair.core.call import Call
from wavepair.core.precision import more_exact, preset
from wavepair.core.recording import Place
from wavepair.plugins.precision_policy import layer_index

# The items of the settings that are not layers, and the calls that each keeps.
_ITEMS = {"first_steps=20%": "first", "last_steps=20%": "last", "cross": "cross"}
_ADVISED = "WAVEPAIR_KEEP_16BIT", "WAVEPAIR_DENSITY", "WAVEPAIR_KEEP_DENSE"
# A sample has only some heads, rows and requests.
MARGIN = 0.95


class Choice(NamedTuple):
    precision: str = "native"
    density: float = 1.0

    @property
    def flag(self) -> str:
        return f"wavepair_{self.precision}".removesuffix("_native")

    def __str__(self) -> str:
        return self.flag + (f", density {self.density:g}" if self.density < 1 else "")

    def of(self, call: Call) -> Call:
        return call.with_precision(self.precision)._replace(density=self.density)

    def kept(self, in_16_bits: bool, dense: bool) -> "Choice":
        return Choice("native" if in_16_bits else self.precision, 1.0 if dense else self.density)

    def or_more_exact(self) -> list["Choice"]:
        """What routing may run in its place. On one layer, FP8 can err more than MXFP6."""
        name = more_exact(preset(self.precision))
        return [self, *(self._replace(precision=name).or_more_exact() if name else [])]


Table = dict[Place, dict[Choice, float]]


class Advice(NamedTuple):
    choice: Choice
    settings: dict[str, str]
    cost: float
    error: float  # of the worst layer


class _Keep(NamedTuple):
    items: tuple[str, ...]
    layers: frozenset[int] = frozenset()

    def covers(self, place: Place) -> bool:
        """By its items alone."""
        kinds = [_ITEMS[item] for item in self.items]
        return place.stage in kinds or (place.cross and "cross" in kinds)

    def __str__(self) -> str:
        runs = groupby(enumerate(sorted(self.layers)), lambda pair: pair[1] - pair[0])
        spans = [[number for _, number in run] for _, run in runs]
        layers = [f"layer={x[0]}" + (f"-{x[-1]}" if len(x) > 1 else "") for x in spans]
        return ",".join([*layers, *self.items]) or "none"


def fastest(choices: Sequence[Choice], costs: Table, errors: Table, limit: float) -> Advice | None:
    """None if not even 16 bits are within the limit. Of equally fast ones, the simplest."""
    found = (
        _with_layers(choice, in_16_bits, dense, costs, errors, limit)
        for choice in choices
        for in_16_bits in _item_sets(costs, choice.precision != "native")
        for dense in _item_sets(costs, choice.density < 1)
    )
    feasible = [advice for advice in found if advice]
    return min(feasible, key=lambda advice: advice.cost, default=None)


def shell_lines(advised: dict[str, str]) -> list[str]:
    """They undo any earlier advice, and repeat the settings under which the errors were found."""
    shaping = {name: x for name, x in settings.given().items() if name.startswith("WAVEPAIR_FP8")}
    exports = [f"export {name}={shlex.quote(x)}" for name, x in (advised | shaping).items()]
    unused = [name for name in _ADVISED if name not in advised]
    return [*exports, f"unset {' '.join(unused)}"] if unused else exports


def _item_sets(costs: Table, needed: bool) -> Iterator[_Keep]:
    present = {place.stage for place in costs} | {"cross" for place in costs if place.cross}
    useful = [item for item, kind in _ITEMS.items() if needed and kind in present]
    for taken in sorted(product((False, True), repeat=len(useful)), key=sum):
        yield _Keep(tuple(item for item, take in zip(useful, taken, strict=True) if take))


def _with_layers(
    choice: Choice, in_16_bits: _Keep, dense: _Keep, costs: Table, errors: Table, limit: float
) -> Advice | None:
    """Each layer number is kept from neither approximation, one or both: whichever is fastest."""
    if choice.density < 1 and any(x.cross for x in costs) and "cross" not in dense.items:
        return None  # cross-attention is never replayed sparse
    layers = defaultdict(list)
    for place in costs:
        layers[layer_index(place.layer)].append(place)

    def outcome(index: int | None, kept: tuple[bool, ...]) -> tuple[float, float]:
        cost, worst = 0.0, 0.0
        for place in layers[index]:
            own = choice.kept(kept[0] or in_16_bits.covers(place), kept[1] or dense.covers(place))
            # A layer with no sample is trusted only with what it gets anyway.
            found = errors.get(place) or {own: 0 if own == Choice() else math.inf}
            error = max(found.get(each, 0) for each in own.or_more_exact())
            if not error <= limit * (1 if own == Choice() else MARGIN):
                return math.inf, error
            cost, worst = cost + costs[place][own], max(worst, error)
        return cost, worst

    cost = worst = 0.0
    kept_layers: dict[int, tuple[bool, ...]] = {}
    for index in sorted(layers, key=lambda index: index is None):
        ways = list(product((False, True), repeat=2))
        if index is None:  # such layers stay in 16 bits if any is listed
            ways = [(any(kept[0] for kept in kept_layers.values()), False)]
        (own_cost, error), kept = min(
            ((outcome(index, way), way) for way in ways), key=lambda pair: pair[0][0]
        )
        cost, worst = cost + own_cost, max(worst, error)
        if index is not None:
            kept_layers[index] = kept
    if cost == math.inf:
        return None
    in_16_bits, dense = (
        keep._replace(layers=frozenset(n for n, kept in kept_layers.items() if kept[at]))
        for at, keep in enumerate((in_16_bits, dense))
    )
    advised = {"WAVEPAIR_KEEP_16BIT": str(in_16_bits)} if any(in_16_bits) else {}
    if choice.density < 1:
        advised |= {"WAVEPAIR_DENSITY": f"{choice.density:g}", "WAVEPAIR_KEEP_DENSE": str(dense)}
    return Advice(choice, advised, cost, worst)
