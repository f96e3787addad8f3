"""Draws the report of `wavepair bench`."""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from wavepair.cli import machine
from wavepair.core.recording import STAGES
from wavepair.plugins.integration import PRECISION_OF

_SUFFIXES = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Fails before the measuring, not after it."""
    if find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib, which is not installed")
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot {path}: the name must end in one of: {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise ValueError(f"--plot {path}: there is no folder {path.parent}")


def save(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = report["workloads"]
    names = list(dict.fromkeys(row["name"] for each in workloads for row in each["results"]))
    panels = {"tflops": "TFLOP/s (longer is better)", "error": "relative error (shorter is better)"}
    if report["machine"]["simulated"]:
        del panels["tflops"]
    height = 1.6 + 0.2 * len(workloads) * (len(names) + 1)
    figure = Figure(figsize=(3 + 4 * len(panels), height), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (key, label) in zip(all_axes, panels.items(), strict=True):
        for place, name in enumerate(names):
            bars = {
                at * (len(names) + 1) + place: row[key]
                for at, each in enumerate(workloads)
                for row in each["results"]
                if row["name"] == name and row[key] is not None
            }
            drawn = axes.barh(list(bars), list(bars.values()), 0.9, color=f"C{place}", label=name)
            axes.bar_label(drawn, fmt="%.0f" if key == "tflops" else "%.1e", padding=2, fontsize=8)
        axes.set_xlabel(label)
        axes.margins(x=0.2)
        axes.locator_params(axis="x", nbins=5)
    middles = [at * (len(names) + 1) + (len(names) - 1) / 2 for at in range(len(workloads))]
    all_axes[0].set_yticks(middles, [each["name"] for each in workloads])
    all_axes[0].invert_yaxis()
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(machine.headline(report["machine"]))
    figure.savefig(path, dpi=150)


def save_layers(report: dict[str, Any], path: Path) -> None:
    """A recording's: one panel for each stage of denoising, and one line for each choice."""
    from matplotlib.figure import Figure

    layers = report["layers"]
    panels = sorted({(each["cross"], each["stage"]) for each in layers}, key=_panel_order)
    figure = Figure(figsize=(10, 1.5 + 2.2 * len(panels)), layout="constrained")
    all_axes = figure.subplots(len(panels), 1, sharey=True, squeeze=False)[:, 0]
    for axes, (cross, stage) in zip(all_axes, panels, strict=True):
        own = [each for each in layers if (each["cross"], each["stage"]) == (cross, stage)]
        for name in layers[0]["errors"]:
            flag, _, density = name.partition(", density ")
            colour = f"C{list(PRECISION_OF).index(flag)}"
            style = {"": "-", "0.5": "--", "0.25": "-."}.get(density, ":")
            errors = [each["errors"][name] or math.nan for each in own]
            axes.plot(errors, style, marker=".", color=colour, label=name)
        if report["max_error"]:
            axes.axhline(report["max_error"], color="black", linewidth=1, label="--max-error")
        kind = "cross-attention" if cross else "attention"
        axes.set(yscale="log", ylabel="relative error", xlabel="layer, in the table's order")
        axes.set_title(f"{kind}, {stage} steps" if stage else kind, fontsize=10)
        axes.locator_params(axis="x", integer=True)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(machine.headline(report["machine"]))
    figure.savefig(path, dpi=150)


def _panel_order(panel: tuple[bool, str]) -> tuple[bool, int]:
    return panel[0], STAGES.index(panel[1])
