"""Builds and installs the package as a user would, offline, with this environment's build tools."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

MAIN_JOB = """
import json, sys, torch, wavepair
from importlib.util import find_spec
from torch.nn.functional import scaled_dot_product_attention

q, k, v = torch.randn(3, 1, 2, 100, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
out = wavepair.flash_attn_func(q, k, v, layout="bhsd")
exact = scaled_dot_product_attention(q.double(), k.double(), v.double())
print(json.dumps({
    "error": ((out - exact).norm() / exact.norm()).item(),
    "calls": wavepair.stats(),
    "file": wavepair.__file__,
    "peers": [name for name in ("triton", "aiter") if find_spec(name)],
}))
"""


def run(*command, cwd, **settings):
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("WAVEPAIR", "PYTHONPATH"))
    }
    done = subprocess.run(
        command, cwd=cwd, env=inherited | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(folder):
    """`build` makes the sdist, and then the wheel from that."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel.as_uri()


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return ROOT.as_uri().replace("file://", "git+file://localhost")  # pip 23 wants a host


def environment_beside_ours(folder):
    """A new environment that sees our packages, but not wavepair. Returns its own site-packages."""
    venv.create(folder / "venv")
    site = Path(sysconfig.get_path("purelib", "venv", vars={"base": folder / "venv"}))
    for name in ("most", "peers"):
        (folder / name).mkdir()
        (site / f"{name}.pth").write_text(str(folder / name))
    packages = [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    for entry in (entry for each in packages if each.is_dir() for entry in each.iterdir()):
        link = folder / ("peers" if re.search("triton|aiter", entry.name) else "most") / entry.name
        if "wavepair" not in entry.name and not link.exists():
            link.symlink_to(entry)
    return site


@pytest.mark.slow
@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_installed_outside_the_checkout_it_runs_and_has_changed_nothing_else(source, tmp_path):
    requirement = f"wavepair[sim] @ {source(tmp_path)}"
    site, python = environment_beside_ours(tmp_path), tmp_path / "venv/bin/python"

    def installed():
        return set(run(python, "-m", "pip", "list", "--format=freeze", cwd=tmp_path).split())

    before = installed()
    offline = "--no-index", "--no-build-isolation"
    run(python, "-m", "pip", "install", *offline, requirement, cwd=tmp_path)
    assert [name.partition("==")[0] for name in installed() ^ before] == ["wavepair"]
    # Without an index, a requirement that happens to be met here would go unnoticed.
    (metadata,) = site.glob("wavepair-*.dist-info/METADATA")
    assert not re.search(r"(?im)^Requires-Dist: (\S*-)?(torch|triton|aiter)", metadata.read_text())
    assert {path.name for path in site.glob("wavepair/code_objects/*.hsaco")} == {
        f"{source.parent.name}-{source.stem}.hsaco" for source in ROOT.glob("kernels/gfx*/*.hip")
    }

    (site / "peers.pth").unlink()
    for simulate, path in (("gfx942", "hip"), ("", "torch")):
        job = json.loads(run(python, "-c", MAIN_JOB, cwd=tmp_path, WAVEPAIR_SIMULATE=simulate))
        assert job["calls"] == {path: 1} and job["error"] < 4e-3
        assert Path(job["file"]).is_relative_to(site) and job["peers"] == []
    assert "wan-14b" in run(python.with_name("wavepair"), "bench", "--help", cwd=tmp_path)
