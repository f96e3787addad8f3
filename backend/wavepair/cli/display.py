"""Tables and progress lines."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import TypeVar

T = TypeVar("T")


def table(heading: Sequence[str], rows: Iterable[Sequence[str]], numeric: range = range(0)) -> str:
    """The `numeric` columns are aligned right."""
    lines = [heading, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if at in numeric else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )


def progress(items: Sequence[T], names: Iterable[str]) -> Iterator[T]:
    """Names each item as its turn comes. It writes to stderr, so that stdout is only the report."""
    start = monotonic()
    for number, (item, name) in enumerate(zip(items, names, strict=True), 1):
        elapsed = monotonic() - start
        print(f"[{number}/{len(items)}, {elapsed:.0f} s] {name}", file=sys.stderr, flush=True)
        yield item
