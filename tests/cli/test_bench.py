import ast
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support import amd
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.cli import bench, captures, plot, timing, workloads
from wavepair.cli.machine import Machine
from wavepair.cli.timing import Contender
from wavepair.core.devices import Chip
from wavepair.dispatch import accuracy

MORE_AITER = Path(__file__).with_name("more_aiter")
GFX942 = Chip("gfx942", 304)


def by_name(workload):
    return {row["name"]: row for row in workload["results"]}


@pytest.mark.slow
def test_captured_tensors_are_judged_in_the_simulator(simulated, command, tmp_path):
    q, k, v = normal_inputs(40, 70, heads=2, kv_heads=1)
    tensors = {
        f"7.{name}": x.transpose(1, 2).contiguous()
        for name, x in zip("qkv", (q, k, v), strict=True)
    }
    tensors |= {"7.scale": torch.tensor(0.25), "7.causal": torch.tensor(True)}
    save_file(tensors, tmp_path / "layers.safetensors")
    arguments = ["--tensors", tmp_path / "layers.safetensors", "--layout=bhsd", "--json"]
    status, report, err = command("bench", "1x1x64", *arguments, "--plot", tmp_path / "plot.png")
    assert status == 0 and "[2/2" in err
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    normal, captured = report["workloads"]
    assert list(by_name(normal))[:2] == ["wavepair", "sdpa"]
    assert "top-left" in captured["skipped"]["sdpa"]
    ours = by_name(captured)["wavepair"]
    exact, _ = attention(q, k, v, 0.25, causal=True)
    floor = relative_error(exact.bfloat16(), exact)
    assert ours["path"] == "hip" and floor <= ours["error"] < 2 * floor
    assert ours["microseconds"] is None and "takes no timings" in bench.render(report)


@pytest.fixture
def aiter(tmp_path, monkeypatch):
    """The stand-in's `aiter.ops.mha`, beside stand-ins for the other modules that `bench` calls."""
    shutil.copytree(amd.STAND_INS, tmp_path, dirs_exist_ok=True)
    shutil.copytree(MORE_AITER, tmp_path / "aiter", dirs_exist_ok=True)
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")  # our own kernels would need the real GPU
    with amd.aiter_from(tmp_path), amd.on_chip("gfx942"):
        from aiter.ops import mha

        yield mha


def measured(shape, rounding="rtne"):
    here = Machine(GFX942, "a stand-in", 0, {})
    return here, bench.measure(workloads.parse(shape, GFX942, rounding), here, seconds=0.001)


def test_aiters_kernels_are_timed_in_equal_rounding(aiter, tmp_path):
    here, workload = measured("1x2x200", "rtz")
    rows = by_name(workload)
    assert [name for name in rows if " in " not in name] == [
        *("wavepair", "sdpa", "aiter v3", "aiter v3 fp8", "aiter v4 int8/fp8")
    ]
    assert list(workload["skipped"]) == [
        f"aiter v4{x}" for x in ("", " fp8", " mxfp6/fp8", " mxfp4/fp8")
    ]
    assert [given["how_v3_bf16_cvt"] for _, given in aiter.calls[:2]] == [2, 2]
    assert (rows["aiter v3"]["rounding"], rows["sdpa"]["rounding"]) == ("rtz", None)
    assert rows["aiter v3"]["error"] < 3e-3 < 2e-2 < rows["aiter v3 fp8"]["error"] < 8e-2
    for row in rows.values():
        assert row["tflops"] * row["microseconds"] * 1e6 == pytest.approx(4 * 2 * 200 * 200 * 128)
    report = {"machine": here.summary(), "workloads": [workload]}
    assert "1.00x" in bench.render(report) and "skipped aiter v4: ValueError" in bench.render(
        report
    )
    plot.save(report, tmp_path / "plot.svg")
    assert "TFLOP/s" in (tmp_path / "plot.svg").read_text()


def test_aiter_also_runs_in_each_frameworks_rounding(aiter):
    rows = by_name(measured("1x2x200")[1])
    names = "wavepair", "aiter v3", "aiter v3 in vllm", "aiter v3 in sglang diffusion"
    assert [rows[name]["rounding"] for name in names] == ["rtne", "rtne", "rtna", "rtz"]
    passed = [given["how_v3_bf16_cvt"] for name, given in aiter.calls if "fp8" not in name]
    assert passed[:4] == [0, 0, 1, 2]
    assert "aiter v3 in vllm" not in by_name(measured("1x2x200,dtype=float16")[1])


def test_each_precision_has_a_row_even_where_routing_passes_it_over(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    here = Machine(Chip("gfx950", 256, simulated=True), "", 0, {})
    workload = bench.measure(workloads.parse("1x1x16", here.chip), here, seconds=1)
    rows = by_name(workload)
    assert workload["problems"] == []
    for name in workloads.REDUCED:
        row = rows.get(f"wavepair {name}") or rows[f"wavepair {name} on hip"]
        assert (row["path"], row["precision"]) == ("hip", name)
        assert row["error"] > 3 * rows["wavepair"]["error"]
    assert "wavepair fp8" not in rows


@pytest.mark.parametrize("packing", ["varlen", "page_size=16"])
def test_packed_shapes_run_beside_aiter_and_sdpa(aiter, packing):
    rows = by_name(measured(f"2x2x40,kv_heads=1,causal,{packing}")[1])
    assert all(rows[name]["error"] < 3e-3 for name in ("wavepair", "aiter v3", "sdpa by sequence"))
    assert ("aiter v3 in vllm" in rows) == (
        packing == "varlen"
    )  # its paged kernel has one rounding


def test_a_density_has_rows_beside_the_dense_ones(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_PATH", "torch")
    here = Machine(Chip("cpu"), "", 0, {})
    workload = bench.measure(workloads.parse("1x1x600,density=0.25", here.chip), here, 0.001)
    dense, sdpa, sparse = workload["results"]
    assert (sparse["name"], sparse["density"]) == ("wavepair density=0.25", 0.25)
    assert sparse["error"] > 0.1 > dense["error"] + sdpa["error"] and workload["problems"] == []


def test_a_ruinous_error_is_a_problem(monkeypatch, command, tmp_path):
    """A bias that all keys share costs FP8 its mantissa, unless the keys are smoothed."""
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", "keep")
    monkeypatch.setenv("WAVEPAIR_FP8_ROTATE", "off")
    q, k, v = normal_inputs(96, 96)
    k[..., 3] += 300
    torch.save({"q": q, "k": k, "v": v}, tmp_path / "layer.pt")
    status, report, _ = command("bench", "--tensors", tmp_path / "layer.pt", "--json")
    assert status == 1
    problem, *_ = report["problems"]
    assert "the error of wavepair fp8" in problem and "ruined" in problem


def test_a_causal_call_is_judged_bottom_right_and_never_given_to_v4(aiter):
    _, workload = measured("2x4x80,len_k=100,kv_heads=2,causal")
    assert by_name(workload)["aiter v3"]["error"] < 3e-3
    assert "no causal mask" in workload["skipped"]["aiter v4 int8/fp8"]


@pytest.mark.parametrize("module", ["ops/mha_v4.py", "ops/quant.py"])
def test_the_stand_ins_have_the_parameters_of_aiters_source(module):
    source = Path(os.environ.get("AITER_DIR", "/nonexistent"), "aiter", module)
    if not source.is_file():
        pytest.skip("AITER_DIR does not name a checkout of AITER")

    def parameters(path):
        nodes = [
            node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)
        ]
        return {node.name: [each.arg for each in node.args.args] for node in nodes}

    assert parameters(MORE_AITER / module).items() <= parameters(source).items()


def test_turns_rotate_and_neither_compiling_nor_settling_is_timed(monkeypatch):
    clock, queued, turns, last = [0.0], [], [], [None]
    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])

    def contender(name, seconds):
        def call():  # like a GPU's: it returns at once, and is slow after another's
            queued.append(seconds if last[0] == name else 1.0)
            last[0] = name

        @contextmanager
        def context():
            turns.append(name)
            yield

        return Contender(name, call, context)

    def synchronize():
        clock[0] += sum(queued)
        queued.clear()

    times = timing.interleaved([contender("a", 1e-3), contender("b", 3e-3)], 0.6, synchronize)
    assert times == {
        "a": pytest.approx((1000, 0), abs=1e-6),
        "b": pytest.approx((3000, 0), abs=1e-6),
    }
    assert "".join(turns[4::2]) == "abbaabbaabba"


def test_a_models_name_takes_options():
    call = workloads.parse("Llama-8B-16K, dtype=float16, len_k=99", GFX942).call
    assert (call.batch, call.heads, call.kv_heads, call.seqlen_q, call.seqlen_k) == (
        1,
        32,
        8,
        16384,
        99,
    )
    assert call.causal and call.dtype == torch.float16 and call.chip == GFX942


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["wan"], "'wan' is neither a shape"),
        (["1x0x64"], "'1x0x64' is neither a shape"),
        (["1x2x64,casual"], "unknown option 'casual'; did you mean causal?"),
        (["1x2x64,causal=false"], "causal takes no value"),
        (["1x2x64,causal="], "causal takes no value"),
        ([f"1x2x{10**20}"], "is larger than any tensor"),
        ([f"1x2x64,head_dim={10**20}"], "head_dim takes a whole number from 1 to"),
        (["1x2x64,len_k=1 2"], "a space inside the number '1 2'"),
        (["1x2x16 384"], "a space inside the number '16 384'"),
        (["1x2x64,len_k=-1"], "len_k takes a whole number"),
        (["1x4x64,kv_heads=3"], "4 heads, which is not a multiple of k's 3"),
        (["1x2x64,mxfp6"], "in every precision"),
        (["1x2x64,fp8,int8"], "names both fp8 and int8"),
        (["1x2x64,fp8_cache"], "takes none of"),
        (["1x2x64,density=2"], "density takes a number in (0, 1]"),
        (["1x2x64,density=.5,causal"], "not with causal"),
        (["1x2x64", "--max-error=5%"], "--max-error needs a recording"),
        (["--plot=plot.gif"], "must end in one of"),
        (["--plot=absent/plot.png"], "there is no folder absent"),
        (["--tensors=absent.pt"], "cannot read tensors from absent.pt"),
    ],
)
def test_a_bad_argument_is_named(simulated, command, arguments, message):
    status, out, err = command("bench", *arguments)
    assert (status, out) == (2, "") and message in err


def test_a_time_limit_that_no_clock_can_hold_is_refused(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("bench", "--time-limit=1e18")
    assert "'1e18' is not a number of seconds" in capsys.readouterr().err


@pytest.mark.parametrize("variable", ["WAVEPAIR_KEEP_16BIT", "WAVEPAIR_KEEP_DENSE"])
def test_a_setting_that_only_plugins_read_is_checked_too(command, monkeypatch, variable):
    monkeypatch.setenv(variable, "lyer=1")
    status, _, err = command("bench")
    assert status == 2 and variable in err


def test_an_answer_of_exactly_zero_has_no_error():
    assert accuracy.relative_error(torch.zeros(4), torch.zeros(4).double()) == 0


X = torch.zeros(1, 4, 2, 128, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([X, X, X], "holds a list"),
        ({"query": X}, "no tensor named q"),
        ({"q": X, "k": X}, "v must be a tensor"),
        ({"q": X, "k": X, "v": X, "is_causal": True}, "unknown key 'is_causal'"),
        ({"q": X, "k": X, "v": X, "scale": X}, "scale must be a finite"),
        ({"q": X, "k": X, "v": X, "causal": 0.5}, "causal must be a bool"),
        ({"a.q": X, "a.k": X, "a.v": X, "causal": True}, "unknown key 'causal'; did you mean a.c"),
        ({"q": X, "k": X / 0, "v": X}, "k must hold finite values"),
        ({"q": X[0], "k": X, "v": X}, "q must have 4 dimensions"),
        (dict.fromkeys("qkv", X.float()), "must be bfloat16 or float16"),
    ],
)
def test_a_bad_capture_is_named(tmp_path, contents, message):
    torch.save(contents, tmp_path / "capture.pt")
    with pytest.raises(ValueError, match=message):
        captures.read(tmp_path / "capture.pt", "bshd", GFX942, "rtne")
