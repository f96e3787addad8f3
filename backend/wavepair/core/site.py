"""Where in a model this thread's calls come from. Plugins say; the recorder and the guard ask."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch


class Site(NamedTuple):
    layer: str = ""  # its first dotted number is the layer's, as in "blocks.12.attn1". "": unknown
    cross: bool = False
    step: tuple[int, int] | None = None  # of denoising: its number from 0, and their total


class _Local(threading.local):
    site = Site()


_local = _Local()


def current() -> Site:
    return _local.site


def enter(layer: str, cross: bool = False, step: tuple[int, int] | None = None) -> None:
    """A compiled graph names no layer: a name would become a guard, and each layer a recompile."""
    if not torch.compiler.is_compiling():
        _local.site = Site(layer, cross, step)


def leave() -> None:
    enter("")


@contextmanager
def at(layer: str, cross: bool = False, step: tuple[int, int] | None = None) -> Iterator[None]:
    enter(layer, cross, step)
    try:
        yield
    finally:
        leave()
