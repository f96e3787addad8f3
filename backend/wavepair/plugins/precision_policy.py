"""WAVEPAIR_KEEP_16BIT: the calls that `wavepair_fp8` computes in 16 bits all the same."""

import os
import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from wavepair.core import stats

VARIABLE = "WAVEPAIR_KEEP_16BIT"
_EXAMPLE = "layer=0-2,layer=39,first_steps=2,last_steps=1,cross"


class Step(NamedTuple):
    number: int  # from 0
    total: int


@dataclass(frozen=True)
class Keep16Bit:
    layers: tuple[range, ...] = ()
    first_steps: int = 0
    last_steps: int = 0
    cross: bool = False

    @property
    def has_steps(self) -> bool:
        return self.first_steps + self.last_steps > 0

    def covers_layer(self, index: int | None, cross: bool = False) -> bool:
        """A layer without an index may be one of those listed, so it is kept."""
        if cross and self.cross:
            return True
        if index is None and self.layers:
            stats.warn_once(f"{VARIABLE} names layers; those without a number use 16 bits too")
            return True
        return any(index in span for span in self.layers)

    def covers_step(self, step: Step | None) -> bool:
        """Asked only if `has_steps`. In doubt the answer is the accurate one."""
        if step is None:
            stats.warn_once(f"{VARIABLE} names steps, but the step is unknown; using 16 bits")
            return True
        return step.number < self.first_steps or step.number >= step.total - self.last_steps


def keep_16bit() -> Keep16Bit:
    return _parse(os.environ.get(VARIABLE, ""))


def layer_precision(precision: str, index: int | None, cross: bool = False) -> str:
    """`precision`, or 16 bits for a layer that the setting keeps."""
    kept = precision == "fp8" and keep_16bit().covers_layer(index, cross)
    return "native" if kept else precision


def layer_index(module_name: str) -> int | None:
    """12 for `blocks.12.attn1`."""
    return next((int(part) for part in module_name.split(".") if part.isdecimal()), None)


@cache
def _parse(text: str) -> Keep16Bit:
    layers, steps, cross = [], {}, False
    for item in filter(None, (item.replace(" ", "").lower() for item in text.split(","))):
        if item == "cross":
            cross = True
        elif match := re.fullmatch(r"(first_steps|last_steps)=(\d+)", item):
            steps[match[1]] = int(match[2])
        elif (match := re.fullmatch(r"layer=(\d+)(?:-(\d+))?", item)) and (
            span := range(int(match[1]), int(match[2] or match[1]) + 1)
        ):
            layers.append(span)
        else:
            raise ValueError(f"{VARIABLE} has {item!r}; expected items as in {_EXAMPLE!r}")
    return Keep16Bit(tuple(layers), steps.get("first_steps", 0), steps.get("last_steps", 0), cross)
