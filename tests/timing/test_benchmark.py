"""benchmarks/cycles.py: its guard on our loops, and the soundness of its extrapolation."""

import json

import pytest

import cycles
from cdnasim import matrix_shapes, timing
from cdnasim.instruction import Unit
from modelled import aiter_v3, aiter_v4, estimate, full_run, ours, tables
from modelled.cases import CASES
from modelled.problem import EMPTY, Problem, inputs

RELEASED = cycles.RECORDED.with_name("released_cycles.json")  # b48b080's kernels
LOOPS = [case for cases in CASES.values() for case in cases if case.group == "loops"]
CONTENDERS = pytest.mark.parametrize("contender", [ours, aiter_v3], ids=lambda x: x.name)
RAGGED = ((600, 600), (40, 300))


@pytest.mark.slow
@pytest.mark.parametrize("cautious", [False, True], ids=["best-fit", "cautious"])
@pytest.mark.parametrize("case", LOOPS, ids=lambda case: f"{case.problem.arch}-{case.name}")
def test_no_loop_is_slower_than_recorded_or_than_the_release(case, cautious):
    arch = case.problem.arch
    table = f"{arch} cautious" if cautious else arch
    recorded, released = (json.loads(x.read_text())[table] for x in (cycles.RECORDED, RELEASED))
    if case.name not in recorded and (reason := ours.why_not(case.problem)):
        pytest.skip(reason)
    now = estimate.iteration_cycles(case.contender, case.problem, timing.parameters(arch, cautious))
    assert now <= 1.02 * recorded[case.name]
    if case.name in released:
        assert now <= 1.01 * released[case.name]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("contender", "problem"),
    [
        (aiter_v3, Problem("gfx942", ((300, 300),), 8, 1, causal=True)),
        (aiter_v3, Problem("gfx942", RAGGED, 1, 1, causal=True, varlen=True)),
        (ours, Problem("gfx942", RAGGED, 2, 1, causal=True, varlen=True, compute_units=1)),
        (ours, Problem("gfx942", ((100, 700),), 1, 1)),
    ],
)
def test_jobs_say_what_the_workgroups_do(contender, problem):
    step = contender.steps(problem, inputs(problem, filled=True))[0]
    per_block = problem.matrix_cycles(*contender.tile(problem)[:2])
    for n, (job, streams) in enumerate(zip(step.jobs, step.record().workgroups, strict=True)):
        products = ([x for x in wave.instructions if x.unit is Unit.MATRIX] for wave in streams)
        busiest = max(sum(map(matrix_shapes.passes, each)) for each in products)
        blocks = busiest * len(streams) / per_block  # passes of 4 cycles, on 4 SIMDs
        assert (blocks == 0) == (job.kind == EMPTY)
        assert blocks == pytest.approx(job.blocks, abs=1.5), f"workgroup {n}"


@pytest.mark.slow
@CONTENDERS
def test_extrapolation_agrees_with_a_full_run(contender):
    """More keys than any probe has, and more tiles than CUs."""
    lengths = ((3 * contender.tile(LOOPS[0].problem).queries, 1400),)
    problem = Problem("gfx942", lengths, 1, 1, rounding="rtz", compute_units=2)
    chip = full_run.shrunk(timing.parameters("gfx942"), 2)
    full = full_run.whole_call(contender, problem, chip)
    assert estimate.whole_call(contender, problem, chip) == pytest.approx(full, rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "len_q", "len_k"), [(1, 768, 768), (2, 768, 768), (4, 2304, 2304), (1, 768, 9000)]
)
def test_routing_forecasts_the_model(batch, len_q, len_k):
    problem = Problem("gfx942", ((len_q, len_k),) * batch, 32, 32, rounding="rtz")
    chip = timing.parameters("gfx942")
    theirs, mine = (estimate.whole_call(each, problem, chip) for each in (aiter_v3, ours))
    assert ours.forecast_ratio(problem) == pytest.approx(theirs / mine, rel=0.08)


@pytest.mark.slow
def test_aiters_formats_come_out_in_their_published_order():
    """2315, 3050, 3450 and 3695 TFLOP/s on an MI355X, in AITER's aiter/ops/mha_v4.md."""
    problems = {case.name: case.problem for case in CASES["gfx950"]}
    formats = [problems[name] for name in ("int8", "fp8", "mxfp6", "mxfp4")]
    if reason := aiter_v4.why_not(formats[0]):
        pytest.skip(reason)
    found = [estimate.iteration_cycles(aiter_v4, x, timing.parameters("gfx950")) for x in formats]
    assert found == sorted(set(found), reverse=True)


@pytest.mark.slow
def test_json_rows(capsys):
    cycles.main(["--arch", "gfx942", "--json", "--case", "bf16-rtz", "1x24x4608-rtz"])
    loop, call = json.loads(capsys.readouterr().out)
    assert loop["busy"] == pytest.approx(384 * 64 * 512 / 2048 / loop["cycles"], abs=1e-3)
    assert loop["ratio"] == pytest.approx(loop["busy"] / loop["rival_busy"])
    assert call["ratio"] == pytest.approx(call["rival_cycles"] / call["cycles"], abs=1e-4)
    # AITER's 432 workgroups need two rounds on 304 CUs.
    one_round = loop["rival_fixed_cycles"] + 4608 / 32 * loop["rival_cycles"]
    assert call["rival_cycles"] == pytest.approx(2 * one_round, rel=0.04)
    assert "| bf16-rtz " in tables.of_cases([loop])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--case", "bf17"], "no such case"),
        (["--set", "l3_latency=1"], "no such timing parameter"),
        (["--record", "--set", "l2_latency=1"], "own parameters"),
        (["--record", "--case", "causal-1x128"], "only as a whole"),
    ],
)
def test_bad_command_lines_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        cycles.main(["--arch", "gfx942", *arguments])
    assert message in capsys.readouterr().err


def test_recording_replaces_only_its_own_table(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- a -->\nold\n<!-- end -->\n<!-- b -->\nkept\n<!-- end -->\n")
    tables.replace_in(page, "a", "new")
    assert page.read_text() == "<!-- a -->\nnew\n<!-- end -->\n<!-- b -->\nkept\n<!-- end -->\n"
    with pytest.raises(LookupError):
        tables.replace_in(page, "c", "new")


@pytest.mark.slow
def test_recording_one_case_keeps_the_others(tmp_path, monkeypatch):
    before = tables.rows_in(cycles.MANUAL, "gfx942 loops")
    for name in ("MANUAL", "RECORDED"):
        (tmp_path / name).write_text(getattr(cycles, name).read_text())
        monkeypatch.setattr(cycles, name, tmp_path / name)
    stale = [row for name, row in before.items() if name != "bf16-rtz"] + [{"case": "gone"}]
    tables.replace_in(cycles.MANUAL, "gfx942 loops", tables.of_cases(stale))
    recorded = json.loads(cycles.RECORDED.read_text())
    cycles.main(["--arch", "gfx942", "--record", "--case", "bf16-rtz"])
    after = tables.rows_in(cycles.MANUAL, "gfx942 loops")
    assert list(after) == list(before)
    assert after["bf16-rtne"] == before["bf16-rtne"]
    now = json.loads(cycles.RECORDED.read_text())
    assert after["bf16-rtz"]["cycles"].startswith(f"{now['gfx942']['bf16-rtz']:,} (")
    assert now["gfx942"].keys() == recorded["gfx942"].keys()
