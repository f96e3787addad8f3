"""Draws what the waves of one SIMD do, cycle by cycle. Needs matplotlib."""

import os
from collections import defaultdict

from cdnasim.timing.compute_unit import Run, WaveLog
from cdnasim.timing.operations import Cause
from cdnasim.timing.profile import matrix_spans

# Each row of a wave, from the top: its label, its colour and the causes that it shows.
_ROWS = (
    ("matrix", "#0072b2", ()),
    ("vector", "#e69f00", (Cause.VECTOR,)),
    ("LDS, memory", "#009e73", (Cause.LDS, Cause.MEMORY)),
    (
        "waits for data",
        "#d55e00",
        (Cause.LGKMCNT, Cause.VMCNT, Cause.LDS_QUEUE, Cause.MEMORY_QUEUE),
    ),
    ("at a barrier", "#999999", (Cause.BARRIER,)),
)


def draw(run: Run, path: str | os.PathLike[str], start: int, end: int, title: str = "") -> None:
    """The first SIMD from cycle `start` to `end`. The file's suffix picks the format."""
    from matplotlib.figure import Figure

    waves = [w for w in run.waves if w.simd == 0 and w.start < end and w.ended[-1] > start]
    if not waves:
        raise ValueError(f"no wave runs between cycles {start} and {end}")
    figure = Figure(figsize=(10, 0.7 + 1.2 * len(waves)), layout="constrained")
    panels = figure.subplots(len(waves), sharex=True, squeeze=False)[:, 0]
    for number, (wave, axes) in enumerate(zip(waves, panels, strict=True)):
        spans = _spans(wave)
        for row, (_, colour, causes) in enumerate(_ROWS):
            chosen = [x for cause in causes for x in spans[cause]] if causes else matrix_spans(wave)
            bars = [(a - start, b - a) for a, b in chosen if b > start and a < end]
            axes.broken_barh(bars, (row - 0.4, 0.8), color=colour, linewidth=0, snap=False)
        axes.set_yticks(range(len(_ROWS)), [label for label, *_ in _ROWS])
        axes.set(xlim=(0, end - start), ylim=(len(_ROWS) - 0.5, -0.5), ylabel=f"wave {number}")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_title(title, loc="left")
    panels[-1].set_xlabel("cycles (modelled)")
    figure.savefig(path, dpi=130)


def _spans(wave: WaveLog) -> defaultdict[int, list[tuple[int, int]]]:
    spans = defaultdict(list)
    previous = wave.start
    for operation, issued, ended, held_by in zip(
        wave.operations, wave.issued, wave.ended, wave.held_by, strict=True
    ):
        if issued > previous:
            spans[held_by].append((previous, issued))
        spans[int(operation.cause)].append((issued, max(ended, issued + operation.port)))
        previous = ended
    return spans
