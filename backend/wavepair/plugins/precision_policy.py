"""WAVEPAIR_KEEP_16BIT and WAVEPAIR_KEEP_DENSE: the calls that are spared an approximation."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from wavepair.core import settings, stats

VARIABLE = "WAVEPAIR_KEEP_16BIT"
DENSE_VARIABLE = "WAVEPAIR_KEEP_DENSE"
_DENSE_BY_DEFAULT = "first_steps=20%,layer=0,cross"
_KEPT_AS = {VARIABLE: "in 16 bits", DENSE_VARIABLE: "dense"}
_EXAMPLE = "layer=0-2,layer=39,first_steps=20%,last_steps=1,cross"


class Step(NamedTuple):
    number: int  # from 0
    total: int


class Steps(NamedTuple):
    number: int = 0
    percent: int = 0

    def of(self, total: int) -> int:
        return max(self.number, -(-self.percent * total // 100))


@dataclass(frozen=True)
class Keep:
    variable: str
    layers: tuple[range, ...]
    first_steps: Steps
    last_steps: Steps
    cross: bool
    is_default: bool = False

    @property
    def has_steps(self) -> bool:
        return any((*self.first_steps, *self.last_steps))

    def covers_layer(self, index: int | None, cross: bool = False) -> bool:
        """A layer without an index may be one of those listed, so it is kept."""
        if cross and self.cross:
            return True
        if index is None and self.layers:
            self.say(f"it names layers, so those without a number stay {_KEPT_AS[self.variable]}")
            return True
        return any(index in span for span in self.layers)

    def covers_step(self, step: Step | None) -> bool:
        """In doubt the answer is the accurate one."""
        if not self.has_steps:
            return False
        if step is None:
            self.say(f"it names steps, so an unknown step stays {_KEPT_AS[self.variable]}")
            return True
        first, last = self.first_steps.of(step.total), self.last_steps.of(step.total)
        if first + last >= step.total > 1:  # a server warms up with one step
            self.say(f"all {step.total} steps stay {_KEPT_AS[self.variable]}")
        return not first <= step.number < step.total - last

    def without_steps(self) -> "Keep":
        return replace(self, first_steps=Steps(), last_steps=Steps())

    def report_unmatched(self, layers: Collection[tuple[str, bool]], denoises: bool = True) -> None:
        """Logs each item that keeps nothing, or that keeps the same number in several stacks.

        `layers` has each attention module's name, and whether it is cross-attention.
        """
        if self.is_default:
            return
        stacks = defaultdict(set)
        for name, _ in layers:
            if (index := layer_index(name)) is not None:
                stacks[re.split(r"(?:^|\.)\d+(?:\.|$)", name)[0]].add(index)
        numbers = set().union(*stacks.values())
        for span in self.layers:
            item = f"layer={span[0]}" + (f"-{span[-1]}" if span[-1] > span[0] else "")
            matched = sorted(
                name for name, found in stacks.items() if any(n in span for n in found)
            )
            if numbers and span[-1] > max(numbers):
                self.say(f"{item} goes past the last layer, which is {max(numbers)}")
            elif numbers and not matched:
                self.say(f"{item} matches no attention layer in this process")
            if len(matched) > 1:
                self.say(f"{item} applies in each of {', '.join(matched)}")
        if self.cross and not any(cross for _, cross in layers):
            self.say("cross matches nothing, as no layer is marked as cross-attention")
        if self.has_steps and not denoises:
            self.say("first_steps and last_steps match nothing, as an LLM has no denoising steps")

    def say(self, message: str) -> None:
        stats.warn_once(f"{self.variable}: {message}")


class LayerPolicy:
    """The precision and density of one layer of a diffusion model, step by step."""

    def __init__(self, name: str, cross: bool, precision: str, density: float, dense: Keep) -> None:
        self.name, self.cross, self.in_16_bits, self.dense = name, cross, keep_16bit(), dense
        self.precision = layer_precision(precision, layer_index(name), cross)
        kept = density == 1 or dense.covers_layer(layer_index(name), cross)
        self.density = 1.0 if kept else density

    @property
    def varies(self) -> bool:
        return (self.precision != "native" and self.in_16_bits.has_steps) or (
            self.density < 1 and self.dense.has_steps
        )

    def at(self, step: Step | None) -> tuple[str, float]:
        in_16_bits = self.precision == "native" or self.in_16_bits.covers_step(step)
        dense = self.density == 1 or self.dense.covers_step(step)
        return "native" if in_16_bits else self.precision, 1.0 if dense else self.density


def keep_16bit() -> Keep:
    return _parse(VARIABLE, os.environ.get(VARIABLE, ""))


def keep_dense() -> Keep:
    if (text := os.environ.get(DENSE_VARIABLE, "")).replace(",", "").strip():
        return _parse(DENSE_VARIABLE, text)
    return replace(_parse(DENSE_VARIABLE, _DENSE_BY_DEFAULT), is_default=True)


def layer_precision(precision: str, index: int | None, cross: bool = False) -> str:
    """`precision`, or 16 bits for a layer that the setting keeps."""
    kept = precision != "native" and keep_16bit().covers_layer(index, cross)
    return "native" if kept else precision


def layer_index(module_name: str) -> int | None:
    """12 for `blocks.12.attn1`."""
    return next((int(part) for part in module_name.split(".") if part.isdecimal()), None)


def report_unmatched(
    layers: Collection[tuple[str, bool]], precision: str, density: float = 1.0
) -> None:
    if precision != "native":
        keep_16bit().report_unmatched(layers)
    if density < 1:
        keep_dense().report_unmatched(layers)


def report_unmatched_in_llm(precision: str, layers: int, cross: bool = False) -> None:
    if precision != "native":
        keep_16bit().report_unmatched([(str(n), cross) for n in range(layers)], denoises=False)
    if settings.density() < 1:
        stats.warn_once("WAVEPAIR_DENSITY is for diffusion models; an LLM's attention stays dense")


@cache
def _parse(variable: str, text: str) -> Keep:
    """Commas or spaces part the items. After `layer=`, more numbers need no name."""
    layers, steps, cross = [], {"first": Steps(), "last": Steps()}, False
    in_layers = False
    items = re.findall(r"[^,\s]+", re.sub(r"\s*([=-])\s*", r"\1", text.lower()))
    for item in [] if items == ["none"] else items:
        match = re.fullmatch(r"(layer=)?([0-9]{1,9})(?:-([0-9]{1,9}))?", item)
        in_layers = bool(match and (match[1] or in_layers))
        if match and in_layers and (span := range(int(match[2]), int(match[3] or match[2]) + 1)):
            layers.append(span)
        elif match := re.fullmatch(r"(first|last)_steps=(?:([0-9]{1,9})|(100|[0-9]?[0-9])%)", item):
            given = int(match[2] or 0), int(match[3] or 0)
            steps[match[1]] = Steps(*map(max, steps[match[1]], given))
        elif item == "cross":
            cross = True
        else:
            raise ValueError(f"{variable} has {item!r}; expected items as in {_EXAMPLE!r}, or none")
    return Keep(variable, tuple(layers), steps["first"], steps["last"], cross)
