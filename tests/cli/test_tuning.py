"""The tuning file, and the routing that follows from it."""

import codecs
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import wavepair
from tests.support.reference import normal_inputs
from wavepair.cli import workloads
from wavepair.core.devices import Chip
from wavepair.dispatch import dispatcher, routing, tuning, tuning_file
from wavepair.dispatch.tuning_file import Gpu, Route, TuningFileError

SAMPLE = Path(__file__).parents[1] / "released/tuning-v1.toml"
TEXT = SAMPLE.read_text()


@pytest.fixture
def file(tmp_path, monkeypatch):
    """The sample, where the simulated GPU looks by default."""
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("WAVEPAIR_TUNING")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    path = tmp_path / "wavepair/gfx942-304.toml"
    path.parent.mkdir()
    path.write_text(TEXT)
    return path


def path_for(tokens=128, heads=16, kv_heads=None, **options):
    dispatcher.forget()
    q, k = (torch.empty(1, tokens, n, 128).bfloat16() for n in (heads, kv_heads or heads))
    return wavepair.explain(q, k, k, **options).path


def contents(path):
    gpu, notes, routes = tuning_file.read(path)
    return gpu, notes, [vars(route) for route in routes]


def test_format_1_keeps_its_meaning():
    gpu, notes, (first, second, third) = tuning_file.read(SAMPLE)
    assert gpu == Gpu("gfx942", 304) and notes["wavepair"] == "0.1.0"
    assert first.order == ["torch", "aiter", "hip", "triton"] and first.microseconds["hip"] == 30
    # The second leaves out every key that the first gives its default.
    assert Route(**vars(first) | {"len_q": 512, "len_k": 512}) == second
    assert list(vars(third).values()) == [
        *(2, 16, 512, 16384, 192, 128, True, True),
        *("paged", "float16", "fp8", "rtz", ["triton"], {}),
    ]


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.upper().encode(),
        TEXT.replace("true", "True").replace("[[route]]", "[[Route]]").encode(),
        TEXT.encode("utf-16"),
        f"# réglé à la main\n{TEXT}".encode("cp1252"),
        TEXT.replace(" = ", "\xa0=\t").replace('"torch"', "' torch '").rstrip().encode(),
    ],
    ids=["BOM", "CRLF", "CR", "capitals", "mixed case", "UTF-16", "cp1252", "spacing"],
)
def test_a_file_edited_by_hand_loads_the_same(tmp_path, data):
    (tmp_path / "edited").write_bytes(data)
    assert contents(tmp_path / "edited") == contents(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "causal = true",
            "casual = true",
            "route 3 has an unknown key 'casual'; did you mean causal",
        ),
        ("[gpu]", "[card]", "unknown key 'card'; expected one of: format, gpu"),
        ("format = 1", "", "lacks the key 'format'"),
        ("format = 1", 'format = "1"', "format = '1'; expected a whole number"),
        ("len_k = 512", "", "route 2 lacks the key 'len_k'"),
        ("len_k = 512", "len_k = 0", "route 2 has len_k = 0; expected a whole number above 0"),
        ("len_k = 512", "len_k = true", "len_k = True; expected a whole number"),
        ("len_k = 512", "len_k = 16,384", "line 35"),
        ("causal = true", 'causal = "no"', "causal = 'no'; expected true or false"),
        ('"float16"', '"half"', "dtype = 'half'; expected one of: bfloat16, float16"),
        ('["triton"]', '["tritn"]', "order = ['tritn']; expected a list of paths from: hip,"),
        ('["triton"]', '"triton"', "order = 'triton'; expected a list"),
        ('["triton"]', "[]", "order = []"),
        ("hip = 30.0", 'hip = "fast"', "expected a table of numbers"),
        (
            "len_q = 512\nlen_k = 512",
            "len_q = 128\nlen_k = 128",
            "routes 1 and 2 describe the same",
        ),
    ],
)
def test_a_mistake_is_named(file, old, new, message):
    file.write_text(TEXT.replace(old, new))
    with pytest.raises(TuningFileError, match=f"{re.escape(str(file))}: .*{re.escape(message)}"):
        path_for()


def test_a_call_follows_the_nearest_route_of_its_kind(file, served_by):
    with served_by(torch=1):
        wavepair.flash_attn_func(*normal_inputs(128, 128, heads=16))
    assert [path_for(n) for n in (31, 32, 255, 257, 9999)] == [
        "hip",
        "torch",
        "torch",
        "hip",
        "hip",
    ]
    assert [path_for(heads=n) for n in (3, 4, 64, 65)] == ["hip", "torch", "torch", "hip"]
    assert path_for(causal=True) == path_for(kv_heads=4) == path_for(rounding="rtz") == "hip"


def test_torch_is_not_preferred_for_a_call_that_sdpa_cannot_compute(file):
    assert path_for(return_lse=True) == "hip"


def test_a_measured_route_replaces_the_shipped_rules(file, monkeypatch):
    monkeypatch.setattr(routing, "rules", lambda: [routing.Yield("hip", "torch", "a guess", {})])
    assert (path_for(512), path_for(9999)) == ("hip", "torch")


def test_settings_override_the_file(file, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_TUNING", "OFF")
    assert path_for() == "hip"
    monkeypatch.setenv("WAVEPAIR_TUNING", str(file.rename(file.with_name("Moved.toml"))))
    assert path_for() == "torch"
    monkeypatch.setenv("WAVEPAIR_TUNING", str(file))
    with pytest.raises(TuningFileError, match=r"304\.toml: No such file"):
        path_for()
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    assert path_for() == "hip"


@pytest.mark.parametrize(
    ("old", "new", "notice"),
    [
        (
            "= 304",
            "= 80",
            "it is for gfx942 with 80 compute units, and this GPU is gfx942 with 304",
        ),
        ('"gfx942"', '"sm_90"', "it is for sm_90"),
        (
            "format = 1",
            "format = 2\nnovelty = 3",
            "it has format 2, and this release reads up to 1",
        ),
    ],
)
def test_a_file_that_is_not_for_us_is_ignored_with_one_notice(file, caplog, old, new, notice):
    file.write_text(TEXT.replace(old, new))
    assert path_for() == path_for(100) == "hip"
    (message,) = caplog.messages
    assert f"ignoring tuning file {file}: {notice}" in message


def test_what_is_written_reads_back_and_keeps_links_and_permissions(file):
    link = file.with_name("link")
    link.symlink_to(file)
    file.chmod(0o640)
    tuning_file.write(link, tuning_file.read(SAMPLE))
    assert contents(file) == contents(SAMPLE) and file.read_text() != TEXT
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o640


def test_a_failed_write_leaves_the_old_file_and_nothing_else(file, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tuning_file.write(file, tuning_file.read(SAMPLE))
    assert file.read_text() == TEXT and list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("precision", workloads.REDUCED)
def test_a_route_of_each_precision_is_saved_and_steers_only_it(precision, monkeypatch, tmp_path):
    chip, path = Chip("gfx950", 256), tmp_path / "tuning.toml"
    calls = {name: workloads.parse(f"1x8x512,{name}", chip).call for name in workloads.REDUCED}
    route = replace(tuning.route_of(calls[precision]), order=["triton"])
    tuning_file.write(path, tuning_file.Tuning(tuning.gpu_of(chip), {}, [route]))
    monkeypatch.setenv("WAVEPAIR_TUNING", str(path))
    assert [name for name, call in calls.items() if tuning.order(call)] == [precision]
