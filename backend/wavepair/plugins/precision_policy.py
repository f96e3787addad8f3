"""WAVEPAIR_KEEP_16BIT: the calls that stay in 16 bits under a reduced precision."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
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
    kept = precision != "native" and keep_16bit().covers_layer(index, cross)
    return "native" if kept else precision


def layer_index(module_name: str) -> int | None:
    """12 for `blocks.12.attn1`."""
    return next((int(part) for part in module_name.split(".") if part.isdecimal()), None)


def report_unmatched(layers: Collection[tuple[str, bool]], denoises: bool = True) -> None:
    """Logs each item that keeps nothing, or that keeps the same number in several stacks.

    `layers` has each attention module's name, and whether it is cross-attention.
    """
    keep, stacks = keep_16bit(), defaultdict(set)
    for name, _ in layers:
        if (index := layer_index(name)) is not None:
            stacks[re.split(r"(?:^|\.)\d+(?:\.|$)", name)[0]].add(index)
    numbers = set().union(*stacks.values())
    for span in keep.layers:
        item = f"layer={span[0]}" + (f"-{span[-1]}" if span[-1] > span[0] else "")
        matched = sorted(stack for stack, found in stacks.items() if any(n in span for n in found))
        if numbers and span[-1] > max(numbers):
            _say(f"{item} goes past the last layer, which is {max(numbers)}")
        elif numbers and not matched:
            _say(f"{item} matches no attention layer in this process")
        if len(matched) > 1:
            _say(f"{item} applies in each of {', '.join(matched)}")
    if keep.cross and not any(cross for _, cross in layers):
        _say("cross matches nothing, as no layer is marked as cross-attention")
    if keep.has_steps and not denoises:
        _say("first_steps and last_steps match nothing, as an LLM has no denoising steps")


def report_unmatched_in_llm(precision: str, layers: int, cross: bool = False) -> None:
    if precision != "native":
        report_unmatched([(str(index), cross) for index in range(layers)], denoises=False)


def _say(message: str) -> None:
    stats.warn_once(f"{VARIABLE}: {message}")


@cache
def _parse(text: str) -> Keep16Bit:
    """Commas or spaces part the items. After `layer=`, more numbers need no name."""
    layers, steps, cross = [], {"first_steps": 0, "last_steps": 0}, False
    in_layers = False
    for item in re.findall(r"[^,\s]+", re.sub(r"\s*([=-])\s*", r"\1", text.lower())):
        match = re.fullmatch(r"(layer=)?([0-9]{1,9})(?:-([0-9]{1,9}))?", item)
        in_layers = bool(match and (match[1] or in_layers))
        if match and in_layers and (span := range(int(match[2]), int(match[3] or match[2]) + 1)):
            layers.append(span)
        elif match := re.fullmatch(r"(first_steps|last_steps)=([0-9]{1,9})", item):
            steps[match[1]] = max(steps[match[1]], int(match[2]))
        elif item == "cross":
            cross = True
        else:
            raise ValueError(f"{VARIABLE} has {item!r}; expected items as in {_EXAMPLE!r}")
    return Keep16Bit(tuple(layers), steps["first_steps"], steps["last_steps"], cross)
