"""Rows as Markdown tables, for the terminal and for docs/reference/performance.md."""

import re
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from modelled.rows import Row

_LOOP_COLUMNS = (
    *("case", "busy", "rival_busy", "ratio", "cycles", "fixed_cycles", "rival_fixed_cycles"),
    *("bytes_per_mfma", "rival_bytes_per_mfma", "skipped"),
)
_CALL_COLUMNS = (
    *("case", "cycles", "rival_cycles", "busy", "ratio", "over_dense_rate", "forecast"),
    *("routed_to", "skipped"),
)
_FAMILY_FIGURES = ("least_ratio", "geometric_mean", "greatest_ratio", "least_as_routed")
_BRACKETED = (  # the figures that are followed by the cautious table's
    *("busy", "rival_busy", "ratio", "over_dense_rate", "cycles", "rival_cycles"),
    *_FAMILY_FIGURES,
)
_NOTABLE_CHANGE = 0.01


def markdown(rows: Sequence[Row], columns: Sequence[str] = ()) -> str:
    columns = columns or list(rows[0])
    lines = [[name.replace("_", " ") for name in columns]]
    lines += [[_cell(row.get(name)) for name in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    padded = (map(str.ljust, line, widths) for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def of_cases(rows: Sequence[Row]) -> str:
    """Rows of one group."""
    is_loop = any("fixed_cycles" in row or "rival_fixed_cycles" in row for row in rows)
    shown = [row | _in_words(row) for row in rows]
    columns = _LOOP_COLUMNS if is_loop else _CALL_COLUMNS
    return markdown(shown, [name for name in columns if any(row.get(name) for row in shown)])


def of_families(rows: Sequence[Row]) -> str:
    """A sweep in brief. "least as routed" counts a call that routing leaves to AITER as 1."""
    summaries = []
    for family in dict.fromkeys(row["family"] for row in rows if "family" in row):
        members = [row for row in rows if row.get("family") == family and row["ratio"]]
        ours = [row for row in members if row["routed_to"] == "hip"]
        summary = {"family": family, "calls": len(members), "routed_to_hip": len(ours)}
        for table in ("", "cautious_"):
            if ratios := [row[f"{table}ratio"] for row in members if f"{table}ratio" in row]:
                routed = [row[f"{table}ratio"] for row in ours] + [1.0] * (len(ours) < len(members))
                figures = min(ratios), geometric_mean(ratios), max(ratios), min(routed)
                summary |= {table + x: y for x, y in zip(_FAMILY_FIGURES, figures, strict=True)}
        summaries.append(summary | _in_words(summary))
    return markdown(summaries, ("family", "calls", "routed_to_hip", *_FAMILY_FIGURES))


def of_sensitivity(rows: Sequence[Row]) -> str:
    """The first row is the unchanged model. Rows that hardly differ from it are only counted."""
    base, names = rows[0], list(rows[0])[1:]
    notable = [row for row in rows if any(abs(row[x] - base[x]) >= _NOTABLE_CHANGE for x in names)]
    rest = f"The other {len(rows) - len(notable) - 1} changes move no ratio by {_NOTABLE_CHANGE}."
    return f"{markdown([base, *notable])}\n\n{rest}"


def replace_in(page: Path, label: str, table: str) -> None:
    """Rewrites what stands between the page's `<!-- label -->` and the next `<!-- end -->`."""
    place = _place(page, label)
    page.write_text(f"{place.string[: place.start(1)]}{table}\n{place.string[place.end(1) :]}")


def rows_in(page: Path, label: str) -> dict[str, Row]:
    """The table that stands there, by case. Its cells stay text."""
    table = _place(page, label)[1].splitlines()
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table]
    columns = [name.replace(" ", "_") for line in lines[:1] for name in line]
    return {line[0]: dict(zip(columns, line, strict=True)) for line in lines[2:]}


def _place(page: Path, label: str) -> re.Match[str]:
    found = list(re.finditer(f"<!-- {label} -->\n(.*?)<!-- end -->", page.read_text(), re.DOTALL))
    if len(found) != 1:
        raise LookupError(f"{page} needs one `<!-- {label} -->` with an `<!-- end -->`")
    return found[0]


def _in_words(row: Row) -> Row:
    words = {
        name: f"{_cell(row[name])} ({_cell(row[f'cautious_{name}'])})"
        for name in _BRACKETED
        if row.get(f"cautious_{name}")
    }
    for side in ("", "rival_"):
        if f"{side}lds_bytes_per_mfma" in row:
            lds, l1 = (row[f"{side}{x}_bytes_per_mfma"] for x in ("lds", "l1"))
            words[f"{side}bytes_per_mfma"] = f"{lds} + {l1} in {row[f'{side}mfma_cycles']} cycles"
    return words


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
