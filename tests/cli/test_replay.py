import shlex
import subprocess
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import wavepair
from examples import small_wan
from tests.support import amd
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair import paths
from wavepair.api import recorder
from wavepair.api.request import Request
from wavepair.cli import advice, bench, machine, peers, replay, traffic, tune
from wavepair.cli.advice import Choice
from wavepair.cli.machine import Machine
from wavepair.core import recording
from wavepair.core.devices import Chip
from wavepair.core.recording import Place, Shape
from wavepair.dispatch import accuracy, choice, dispatcher, tuning_file
from wavepair.plugins import precision_policy
from wavepair.plugins.diffusers import enable

GFX942 = Chip("gfx942", 304)
KIND = recording.Kind(
    *("bfloat16", "bfloat16", 4, 2, 128, 128, True, 0, 0.1, True, -1, -1, 0.0),
    *(False, False, False, "rtna"),
)


@pytest.fixture
def in_this_process(monkeypatch):
    worker = SimpleNamespace(call=lambda function, *arguments: function(*arguments))
    for module in (bench, tune):
        monkeypatch.setattr(module, "Worker", lambda time_limit: nullcontext(worker))


@pytest.mark.slow
@torch.no_grad()
def test_the_advice_holds_when_it_is_applied(in_this_process, command, monkeypatch, tmp_path):
    """A small Wan, whose second block has logits too large for 8 bits to keep within the limit."""
    model, inputs = small_wan.transformer(3, 1).bfloat16(), small_wan.inputs(2, 16)
    model.blocks[1].attn1.norm_q.weight.mul_(8)
    inputs = {name: x if name == "timestep" else x.bfloat16() for name, x in inputs.items()}
    enable(model)
    with monkeypatch.context() as patch:
        patch.setenv("WAVEPAIR_RECORD", str(tmp_path))
        model(**inputs)
        recorder.save()

    # At these lengths fewer bits would never pay, so each plan is costed by its bits alone.
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    cycles = property(lambda plan: 1e6 if "8" in plan.kernel else 2e6, lambda plan, value: None)
    monkeypatch.setattr("wavepair.paths.hip.planner.HipPlan.cycles", cycles, raising=False)
    monkeypatch.setattr(choice, "_why_slower", lambda reduced, exact: None)
    monkeypatch.setattr(replay, "DENSITIES", (1.0,))
    status, out, _ = command("bench", tmp_path, "--max-error=3.3%", "--plot", tmp_path / "plot.svg")
    assert status == 0 and "6 calls from 6 layers, as 2 shapes" in out, out
    assert "wavepair_int8" in (tmp_path / "plot.svg").read_text()

    pasted = [shlex.split(line) for line in out.splitlines() if line.startswith(("  ex", "  un"))]
    assert "--attention-backend wavepair_int8 " in out and pasted == [
        ["export", "WAVEPAIR_KEEP_16BIT=layer=1"],
        ["unset", "WAVEPAIR_DENSITY", "WAVEPAIR_KEEP_DENSE"],
    ]
    errors, dispatch = [], dispatcher.dispatch

    def judged(route, operands):
        result = dispatch(route, operands)
        errors.append(relative_error(result.out, attention(*operands[:3])[0]))
        return result

    monkeypatch.setattr(dispatcher, "dispatch", judged)
    for setting, is_met in (("", False), ("layer=1", True)):
        monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", setting)
        errors.clear()
        enable(model, "int8")
        model(**inputs)
        assert len(errors) == 6 and max(errors) > 0.02 and (max(errors) <= 0.033) == is_met

    status, out, _ = command("bench", tmp_path, "--max-error=0.0001")
    assert status == 1 and "not even 16 bits keep every layer within 0.01%" in out


def test_the_advice_is_the_fastest_and_its_settings_mean_what_it_assumed(monkeypatch):
    choices = [Choice(p, d) for d in (1.0, 0.25) for p in ("native", "int8")]
    stages = {"first": 0, "middle": 5, "last": 9}
    places = [Place(f"b.{n}.a{x}", bool(x), s) for n in range(6) for x in (0, 1) for s in stages]

    def error(place, each):
        index = precision_policy.layer_index(place.layer)
        frail_in_8_bits = index in (1, 2, 4) and not place.cross
        frail_if_sparse = place.stage == "first" or index == 5
        return 0.002 + (each.precision == "int8") * (0.01 + frail_in_8_bits) + (
            each.density < 1
        ) * (0.01 + frail_if_sparse)  # fmt: skip

    def cost(place, each):
        return (1 if place.cross else 10 * each.density) * (
            1 if each.precision == "native" else 0.6
        )

    costs, errors = ({x: {y: f(x, y) for y in choices} for x in places} for f in (cost, error))
    found = advice.fastest(choices, costs, errors, 0.05)
    assert found.choice == ("int8", 0.25) and found.settings == {
        "WAVEPAIR_KEEP_16BIT": "layer=1-2,layer=4",
        "WAVEPAIR_DENSITY": "0.25",
        "WAVEPAIR_KEEP_DENSE": "layer=5,first_steps=20%,cross",
    }
    for name, value in found.settings.items():
        monkeypatch.setenv(name, value)
    applied = {
        x: precision_policy.LayerPolicy(*x[:2], *found.choice, precision_policy.keep_dense()).at(
            precision_policy.Step(stages[x.stage], 10)
        )
        for x in places
    }
    assert sum(costs[x][applied[x]] for x in places) == pytest.approx(found.cost)
    assert max(errors[x][applied[x]] for x in places) == found.error < 0.05
    assert advice.fastest(choices, costs, errors, 0.003)[:2] == (Choice(), {})
    assert advice.fastest(choices, costs, {}, 0.05)[:2] == (Choice(), {})  # no samples


def test_the_advice_allows_for_a_call_that_routing_steps_down():
    choices, place = list(map(Choice, ("native", "fp8", "mxfp6"))), Place("0", False, "")
    costs, errors = (
        {place: dict(zip(choices, each, strict=True))} for each in ((3, 2, 1), (0.002, 0.07, 0.04))
    )
    assert advice.fastest(choices, costs, errors, 0.05).choice == Choice()
    assert advice.fastest(choices, costs, errors, 0.08).choice == Choice("mxfp6")


def test_pasted_advice_replaces_earlier_advice(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("WAVEPAIR_FP8_P", " exact")
        lines = advice.shell_lines({"WAVEPAIR_KEEP_16BIT": "layer=1,first_steps=20%"})
    script, earlier = "\n".join([*lines, "env"]), {"WAVEPAIR_DENSITY": "0.25"}
    after = subprocess.check_output(["/bin/sh", "-ec", script], env=earlier, text=True)
    assert {line for line in after.splitlines() if "WAVEPAIR" in line} == {
        "WAVEPAIR_KEEP_16BIT=layer=1,first_steps=20%",
        "WAVEPAIR_FP8_P= exact",
    }


def test_an_fp8_caches_error_is_that_of_the_call_that_was_recorded(monkeypatch, tmp_path):
    for name, value in {"SIMULATE": "gfx950", "PATH": "hip", "RECORD": tmp_path}.items():
        monkeypatch.setenv(f"WAVEPAIR_{name}", str(value))
    q, k, v = normal_inputs(32, 64)
    k, v = (x.to(torch.float8_e4m3fn) for x in (k + 4, v))  # only 16-bit keys lose their mean
    descales = dict.fromkeys(("k_descale", "v_descale"), torch.ones(1))
    out = wavepair.flash_attn_func(q, k, v, precision="fp8", **descales)
    recorder.save()
    monkeypatch.delenv("WAVEPAIR_RECORD")
    (sample,) = recording.read(tmp_path).samples.items()
    (replayed,) = replay.errors_of(*sample, [Choice("fp8")], machine._inspect()).values()
    real = relative_error(out, attention(q, k.float(), v.float())[0])
    assert replayed == pytest.approx(real, rel=0.02)


def test_densities_are_offered_only_where_they_would_pay():
    here = Machine(Chip("gfx942", 304, simulated=True), "", 0, {})
    video = KIND._replace(heads=12, kv_heads=12, varlen=False, causal=False)

    def densities(*shapes):
        return {each.density for each in replay._choices(list(shapes), here)}

    long, short = (Shape(video, (n,), (n,)) for n in (32760, 300))
    assert densities(long, short) == set(replay.DENSITIES)
    assert densities(short) == densities(long, Shape(KIND, (9,), (9,))) == {1}


def test_merging_shapes_keeps_each_layers_work():
    place = Place("0", False, "")
    recorded = {Shape(KIND, (n,), (3 * n,)): {place: n % 3 + 1} for n in range(1, 4000, 7)}

    def work(traffic):
        return sum(shape.work * counts[place] for shape, counts in traffic.items())

    merged = traffic.merged(recorded)
    assert 12 < len(merged) <= traffic.MOST_SHAPES and work(merged) == pytest.approx(work(recorded))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({}, "sdpa by sequence (a stand-in)"),
        ({"page_size": 4, "kv_dtype": "float8_e4m3fn"}, "sdpa by sequence (a stand-in)"),
        ({"page_size": 1, "window_left": 3, "sinks": True}, "fp32 PyTorch (a stand-in)"),
        ({"varlen": False, "key_mask": True}, "sdpa"),
        ({"varlen": False}, "sdpa"),
    ],
    ids=str,
)
def test_a_shape_is_replayed_as_recorded_and_the_stock_kernel_computes_it(changes, name):
    kind = KIND._replace(**changes)
    shape = Shape(kind, *[((5, 5), (9, 9)), ((5, 0, 9), (7, 2, 9))][kind.varlen])
    call, operands = (
        traffic.call_of(shape, Chip("cpu")),
        traffic.operands(shape, torch.device("cpu")),
    )
    options = {"causal": True, "softmax_scale": 0.1, "window_size": (kind.window_left, -1)}
    bounds = {"max_seqlen_q": 9, "max_seqlen_k": 9} if kind.varlen else {}
    assert Request(**operands._asdict(), **options, **bounds).describe() == call
    stock = peers.stock(call, operands, with_aiter=False)
    with stock.context():
        error = relative_error(stock.call(), accuracy.exact(call, operands).out)
    assert stock.name == name and error < 4e-3


@pytest.fixture
def served_on_aiter(tmp_path, monkeypatch):
    """A recording of packed and paged prefills, and AITER's stand-in to replay it on."""
    shapes = [Shape(KIND._replace(page_size=size), (200, 9), (200, 40)) for size in (0, 16)]
    for name in ("hip", "triton"):
        monkeypatch.setattr(paths.load(name), "check_chip", lambda chip: "it needs the real GPU")
    counts = {Place("0", False, ""): 3}
    recording.write_calls(tmp_path / "calls-0.json", dict.fromkeys(shapes, counts), 6)
    with amd.aiter_stand_in() as aiter, amd.on_chip("gfx942"):
        yield aiter


def test_the_stock_kernel_is_aiter_in_the_hosts_rounding(
    served_on_aiter, in_this_process, command, monkeypatch, tmp_path
):
    monkeypatch.setattr(machine, "inspect", lambda worker: Machine(GFX942, "a stand-in", 0, {}))
    status, report, _ = command("bench", tmp_path, "--seconds=0.001", "--json")
    stock, ours = report["totals"]
    assert status == 0 and stock["name"] == "stock: aiter, rtna"
    assert ours["speed"] == pytest.approx(1)  # all is handed back
    functions = {name for name, _ in served_on_aiter.calls}
    assert functions == {"flash_attn_varlen_func", "mha_batch_prefill_func"}
    status, _, err = command("bench", tmp_path, "--max-error=5%")
    assert status == 2 and "no layer's error is known" in err


def test_tune_measures_the_recorded_shapes(
    served_on_aiter, in_this_process, command, monkeypatch, tmp_path
):
    monkeypatch.setattr(machine, "inspect", lambda worker: Machine(GFX942, "a stand-in", 1, {}))
    monkeypatch.setattr(Machine, "device", torch.device("cpu"))
    monkeypatch.setattr(Machine, "synchronize", lambda self: None)
    monkeypatch.setattr(tune, "sdpa_serves", lambda call: True)  # so that two paths compete
    status, *_ = command("tune", tmp_path, "--seconds=0.001", "--output", tmp_path / "t.toml")
    routes = tuning_file.read(tmp_path / "t.toml").routes
    assert status == 0 and {(x.packing, x.batch, x.len_q, x.rounding) for x in routes} == {
        ("varlen", 2, 200, "rtna"),
        ("paged", 2, 200, "rtne"),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{}"], "recorded nothing there"),
        (["{}/absent"], "is not a folder"),
        (["{}", "flux"], "cannot be given beside other shapes"),
    ],
)
def test_a_bad_folder_is_named(simulated, in_this_process, command, tmp_path, arguments, message):
    status, _, err = command("bench", *(x.format(tmp_path) for x in arguments))
    assert status == 2 and message in err


@pytest.mark.slow
def test_a_replay_records_nothing_itself(simulated, command, monkeypatch, tmp_path):
    monkeypatch.setenv("WAVEPAIR_RECORD", str(tmp_path))
    wavepair.flash_attn_func(*normal_inputs(8, 8), causal=True)
    status, out, _ = command("bench", tmp_path)
    assert status == 0 and "Some calls name no layer" in out and recording.read(tmp_path).calls == 1
