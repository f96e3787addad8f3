"""Runs the README's snippets in the simulator, with only their sizes made smaller."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.plugins import frameworks
from tests.support import models
from wavepair.cli import doctor, report
from wavepair.cli.main import main

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


LINES = [
    shlex.split(x, comments=True) for each in blocks("README.md", "sh") for x in each.splitlines()
]
COMMANDS = [words for words in LINES if words]


def command(*start):
    (words,) = (x for x in COMMANDS if x[: len(start)] == [*start])
    return words


def test_no_snippet_goes_unrun():
    """test_install.py runs the first, and plugins/test_diffusers.py the demo's recipe."""
    assert [" ".join(words[:2]) for words in COMMANDS] == [
        *("pip install", "wavepair doctor", "wavepair report", "WAVEPAIR_RECORD=traffic sglang"),
        *("wavepair bench", "make demo", "make test"),
    ]
    assert command("pip") == ["pip", "install", "."]
    languages = re.findall(r"^```(\w+)", (ROOT / "README.md").read_text(), re.M)
    assert set(languages) == {"sh", "python"}
    for target, recipe in (("demo", "-m examples.demo"), ("test", "-m pytest")):
        planned = subprocess.check_output(
            [*command("make", target), "--dry-run"], cwd=ROOT, text=True
        )
        assert recipe in planned


def test_the_python(monkeypatch, served_by):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    (code,), names = blocks("README.md", "python"), {}
    with served_by(hip=2):
        exec(code, names)
    assert names["out"].equal(names["same"].transpose(1, 2))


def test_the_manuals_sdpa(monkeypatch, served_by):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    with served_by(hip=2):
        exec(blocks("docs/drop-in.md", "python")[0], {})


@pytest.mark.slow
def test_the_first_hour(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    monkeypatch.chdir(tmp_path)
    check = doctor._in_children
    monkeypatch.setattr(doctor, "_in_children", lambda jobs, *rest: check(jobs[:1], *rest))
    monkeypatch.setattr(report, "_PARTS", (report._DOCTOR, "1x1x16"))
    for name in ("doctor", "report"):
        assert main(command("wavepair", name)[1:]) == 0
    assert "1 of 1 self-checks passed" in Path("wavepair-report.md").read_text()

    setting, *launch = command("WAVEPAIR_RECORD=traffic")
    name, folder = setting.split("=")
    launch[launch.index("--model-path") + 1] = models.wan_pipeline()
    launch += ["--num-inference-steps", 2, "--height", 128, "--width", 128, "--num-frames", 5]
    launch += ["--vae-decode-precision", "fp32", "--output-path", tmp_path]
    frameworks.run("sglang", *launch, settings={name: str(tmp_path / folder)})

    capsys.readouterr()
    assert main(command("wavepair", "bench")[1:]) == 0
    printed = capsys.readouterr().out
    assert "16 calls from 4 layers" in printed and "blocks.1.attn1, last steps" in printed, printed
    assert "The fastest within 5.00%" in printed and "--attention-backend wavepair" in printed
