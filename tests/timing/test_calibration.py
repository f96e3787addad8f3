"""The model against published results on whole loops."""

from pathlib import Path

import pytest

from cdnasim import timing
from tests.timing import calibration, snippets

MANUAL = Path(__file__).parents[2] / "docs/reference/cycle-model.md"


@pytest.mark.parametrize(
    "result", calibration.RESULTS, ids=lambda x: f"{x.source}-{x.published:.0f}"
)
def test_published_result(result):
    if not result.available:
        pytest.skip("AITER's FP8 binary needs AITER_DIR")
    assert result.model() == pytest.approx(result.published, rel=result.tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "result", calibration.RESULTS, ids=lambda x: f"{x.source}-{x.published:.0f}"
)
def test_the_cautious_table_fits_too(result):
    if not result.available:
        pytest.skip("AITER's FP8 binary needs AITER_DIR")
    tolerance = max(result.tolerance, 0.06)
    assert result.model(cautious=True) == pytest.approx(result.published, rel=tolerance)


def test_aiter_roundings_keep_their_measured_order():
    rtz, rtna, rtne = map(calibration.aiter_gfx942_cycles, ("rtz", "rtna", "rtne"))
    assert rtz < rtna < rtne


@pytest.mark.parametrize(
    ("name", "waves", "counted"),
    [("8", 8, 8.0), ("8, conflicts", 8, 14.0), ("4", 4, 8.0), ("4, conflicts", 4, 13.33)],
)
def test_lds_cycles_per_instruction_equal_the_hardware_counters(name, waves, counted):
    trace = snippets.trace(calibration.rebuilt_kernels()[name], waves, count=1)
    profile = timing.profile(timing.run(trace))
    count = sum(line.count for x, line in profile.lines.items() if x.opcode.startswith("ds_"))
    assert profile.lds_cycles / count == pytest.approx(counted, abs=0.005)
    assert profile.conflict_cycles == profile.lds_cycles - 8 * count


@pytest.mark.slow
def test_the_manual_shows_todays_model():
    manual = MANUAL.read_text()
    for result in calibration.RESULTS:
        if result.source.startswith("G"):  # the others vary with the release of AITER, or are slow
            assert calibration.table_row(result) in manual


@pytest.mark.parametrize("arch", timing.TABLES)
def test_the_manual_explains_every_source_and_assumption(arch):
    manual = MANUAL.read_text()
    for name, entry in timing.TABLES[arch].items():
        if entry.source.isupper():
            assert f"**{entry.source}**" in manual
        elif name in timing.assumed(arch):
            assert f"`{name}`" in manual


@pytest.mark.parametrize("arch", timing.TABLES)
def test_the_manual_has_the_cautious_values(arch):
    rows = {
        line.split("`")[1]: line for line in MANUAL.read_text().split("\n") if line[:3] == "| `"
    }
    column = 2 + list(timing.TABLES).index(arch)
    for name, value in timing.CAUTIOUS[arch].items():
        best = timing.TABLES[arch][name].value
        assert rows[name].split("|")[column].strip().startswith(f"{best} ({value})")
