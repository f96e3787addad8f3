"""What a program written against release 0.1.0 relies on. Add to this file; never loosen it.

It imports nothing internal, so it passes unchanged on that release too.
"""

import inspect
import json
import os
import subprocess
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import cdnasim
import wavepair

TUNING_FILE = Path(__file__).with_name("tuning-v1.toml")
REQUIRED = inspect.Parameter.empty
POSITIONAL = {"dropout_p": 0.0, "softmax_scale": None, "causal": False, "window_size": (-1, -1)}
NAMED = {
    "softcap": 0.0,
    "deterministic": False,
    "return_attn_probs": False,
    "layout": "bshd",
    "precision": "native",
    "rounding": "rtne",
    "return_lse": False,
    **dict.fromkeys(["alibi_slopes", "out", "q_descale", "k_descale", "v_descale"]),
}
LENGTHS = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
OPERATOR_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, float dropout_p, float? softmax_scale, bool causal, "
    "SymInt[] window_size, float softcap, Tensor? alibi_slopes, bool deterministic, str layout, "
    "str precision, str rounding, bool return_lse, Tensor? q_descale, Tensor? k_descale, "
    "Tensor? v_descale, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, "
    "SymInt max_seqlen_k, Tensor? block_table"
)
SETTINGS = {
    "WAVEPAIR_PATH": ["hip", "aiter", "triton", "torch"],
    "WAVEPAIR_SIMULATE": ["gfx942", "gfx950"],
    "WAVEPAIR_SELF_CHECK": ["on", "off"],
    "WAVEPAIR_TUNING": ["off", str(TUNING_FILE)],
    "WAVEPAIR_KEEP_16BIT": ["layer=0-2,layer=39,first_steps=2,last_steps=1,cross"],
    "WAVEPAIR_FP8_P": ["lean", "exact"],
    "WAVEPAIR_FP8_ROTATE": ["on", "off"],
    "WAVEPAIR_FP8_MEAN_KEY": ["keep", "remove"],
}

Q, K, V = torch.randn(3, 1, 20, 2, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
STARTS = torch.tensor([0, 20], dtype=torch.int32)


def assert_causal_attention(out, limit=4e-3):
    wide = (x.double().transpose(1, 2) for x in (Q, K, V))
    exact = scaled_dot_product_attention(*wide, is_causal=True, scale=0.1).transpose(1, 2)
    assert (out - exact).norm() < limit * exact.norm()


def run(*arguments, **settings):
    environment = os.environ | {"WAVEPAIR_SELF_CHECK": "off"} | settings
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "required", "named"),
    [
        ("flash_attn_func", "qkv", NAMED),
        ("flash_attn_varlen_func", [*"qkv", *LENGTHS], NAMED | {"block_table": None}),
    ],
)
def test_arguments_keep_their_places_names_and_defaults(name, required, named):
    parameters = inspect.signature(getattr(wavepair, name)).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    positional = dict.fromkeys(required, REQUIRED) | POSITIONAL
    assert list(defaults.items())[: len(positional)] == list(positional.items())
    assert {parameters[x].kind for x in positional} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    assert {x: defaults[x] for x in named} == named
    assert REQUIRED not in [defaults[x] for x in defaults.keys() - required]


def test_the_functions_and_classes(monkeypatch):
    functions = {"flash_attn_func", "flash_attn_varlen_func", "explain", "stats"}
    assert {"Explanation", "UnsupportedCallError", *functions} <= {*wavepair.__all__}
    before, options = wavepair.stats().get("torch", 0), (0.0, 0.1, True, (-1, -1))
    assert_causal_attention(wavepair.flash_attn_func(Q, K, V, *options, **NAMED))
    out, lse = wavepair.flash_attn_varlen_func(
        *(Q[0], K, V, STARTS, STARTS, 20, 20, *options),
        **NAMED | {"block_table": STARTS[None, :1], "return_lse": True},
    )
    assert_causal_attention(out)
    assert lse.shape == (2, 20) and wavepair.stats()["torch"] == before + 2

    found = wavepair.explain(Q, K, V, **POSITIONAL, **NAMED)
    assert (found.path, found.precision) == ("torch", "native")
    assert list(found.declined) == ["hip", "aiter", "triton"]
    made = wavepair.Explanation("hip", "fp8", {})
    assert made == wavepair.Explanation(path="hip", precision="fp8", declined={})
    assert str(made).startswith("runs on hip")
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")
    with pytest.raises(RuntimeError) as raised:
        wavepair.flash_attn_func(Q, K, V)
    assert raised.type is wavepair.UnsupportedCallError


@pytest.mark.parametrize(
    ("arch", "options", "limit"),
    [
        *(("gfx942", {"rounding": x}, 8e-3) for x in ("rtne", "rtna", "rtz")),
        ("gfx950", {"precision": "fp8"}, 0.065),
    ],
)
def test_the_kernels(monkeypatch, arch, options, limit):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    before = wavepair.stats().get("hip", 0)
    assert_causal_attention(wavepair.flash_attn_func(Q, K, V, 0.0, 0.1, True, **options), limit)
    assert wavepair.stats()["hip"] == before + 1


@pytest.mark.parametrize(
    "schema",
    [
        f"wavepair::attention({OPERATOR_ARGUMENTS}) -> Tensor[]",
        f"wavepair::attention_into(Tensor(a!) out, {OPERATOR_ARGUMENTS}) -> Tensor",
        "wavepair::refuse_backward(Tensor gradient) -> Tensor",
    ],
    ids=lambda schema: schema.partition("(")[0],
)
def test_an_exported_graph_still_fits_the_operators(schema):
    released = torch._C.parse_schema(schema)
    operator = getattr(torch.ops.wavepair, released.name.removeprefix("wavepair::")).default
    assert operator._schema.is_backward_compatible_with(released)


def test_the_operators_run_on_the_released_arguments():
    arguments = Q, K, V, 0.0, 0.1, True, [-1, -1], 0.0, None, False, "bshd", "native", "rtne", True
    arguments += None, None, None, None, None, 0, 0, None
    out, lse = torch.ops.wavepair.attention(*arguments)
    assert_causal_attention(out)
    into = torch.empty_like(out)
    assert torch.equal(torch.ops.wavepair.attention_into(into, *arguments), lse)
    assert torch.equal(into, out)


@pytest.mark.slow
def test_the_settings_and_the_tuning_file():
    """Without the file the first call is `hip`'s. The others are not of its route's kind."""
    program = f"""
import os, torch, wavepair
x = torch.empty(1, 128, 16, 128, dtype=torch.bfloat16)
print(wavepair.explain(x, x, x).path, wavepair.explain(x, x, x, causal=True).path)
for name, values in {SETTINGS}.items():
    for os.environ[name] in values:
        wavepair.explain(x, x, x, precision="fp8")
"""
    settings = {name: values[-1] for name, values in SETTINGS.items()}
    settings |= {"WAVEPAIR_PATH": "", "WAVEPAIR_SIMULATE": "gfx942"}
    finished = run("-c", program, **settings)
    assert (finished.stdout, finished.returncode) == ("torch hip\n", 0), finished.stderr


@pytest.mark.parametrize(
    "other_kind",
    [
        *("", "causal = true", "grouped = true", 'packing = "varlen"'),
        *('dtype = "float16"', 'precision = "fp8"', 'rounding = "rtz"'),
    ],
)
def test_a_route_steers_only_calls_of_its_own_kind(monkeypatch, tmp_path, other_kind):
    sizes = "batch = 1\nheads = 2\nlen_q = 20\nlen_k = 20\nhead_dim = 128\nhead_dim_v = 128"
    (tmp_path / "tuning.toml").write_text(
        'format = 1\n[gpu]\narch = "gfx942"\ncompute_units = 304\n'
        f'[[route]]\n{sizes}\norder = ["torch", "hip"]\n{other_kind}'
    )
    monkeypatch.setenv("WAVEPAIR_TUNING", str(tmp_path / "tuning.toml"))
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    assert wavepair.explain(Q, K, V).path == ("hip" if other_kind else "torch")


@pytest.mark.slow
def test_the_command_line(tmp_path):
    command = partial(run, "-m", "wavepair", WAVEPAIR_SIMULATE="gfx942")
    shared = "--json", "--time-limit", 600, "--seconds", 1, "--rounding", "rtz"
    torch.save({"q": Q, "k": K, "v": V, "scale": 0.1, "causal": True}, tmp_path / "layer.pt")
    files = "--tensors", tmp_path / "layer.pt", "--layout", "bshd", "--plot", tmp_path / "plot.svg"
    shape = "1x2x9,len_k=20,kv_heads=1,head_dim=128,head_dim_v=128,dtype=bfloat16,rounding=rtna"
    finished = command("bench", f"{shape},causal", *shared, *files)
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout)
    assert report["problems"] == [] and report["machine"]["arch"] == "gfx942"
    assert [each["rounding"] for each in report["workloads"]] == ["rtna", "rtz"]
    row = report["workloads"][0]["results"][0]
    assert (row["name"], row["path"], row["precision"]) == ("wavepair", "hip", "native")
    assert {"rounding", "microseconds", "spread", "tflops", "error"} <= row.keys()
    assert (tmp_path / "plot.svg").exists()

    finished = command("tune", "flux,varlen,fp8,page_size=16", *shared, "--output", tmp_path / "t")
    assert finished.returncode == 2 and "tune needs a GPU" in finished.stderr

    finished = command("doctor", "--json", "--time-limit", 600, WAVEPAIR_SIMULATE="")
    assert {"machine", "kernels", "plugins", "problems"} <= json.loads(finished.stdout).keys()


def test_the_plugins():
    groups = "sglang.srt.plugins", "sglang.multimodal_gen.plugins", "vllm.general_plugins"
    for group in (*groups, "console_scripts"):
        (entry, *_) = metadata.entry_points(group=group, name="wavepair")
        assert callable(entry.load())

    from diffusers.models.attention_dispatch import AttentionBackendName

    from wavepair.plugins.diffusers import enable

    target, precision, *_ = inspect.signature(enable).parameters.values()
    assert (target.name, precision.name, precision.default) == ("target", "precision", "native")
    assert {"wavepair", "wavepair_fp8"} <= {name.value for name in AttentionBackendName}


def test_the_simulator():
    faults = "BarrierMismatch LdsRace MissingWaitCount MissingWaitState OutOfBounds"
    for name in [*faults.split(), "UnknownInstruction"]:
        assert issubclass(getattr(cdnasim, name), cdnasim.Fault)
    checks = "NONE WAIT_COUNTS WAIT_STATES LDS_RACES BARRIERS ALL NO_SLACK STRICT"
    assert {*checks.split(), "ALLOW_EQUAL_WRITES"} <= cdnasim.Check.__members__.keys()
    options = "checks dynamic_lds_bytes poison converts_truncate workgroups observer"
    inspect.signature(cdnasim.launch).bind(*range(5), **dict.fromkeys(options.split()))
    assert cdnasim.Buffer(address=16, size=4, writable=True) and callable(cdnasim.Buffer.of)
    assert callable(cdnasim.CodeObject.kernel) and callable(cdnasim.Kernel.instructions)
    assert hasattr(cdnasim.Report, "wave_instructions")
