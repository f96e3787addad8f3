import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

RACECHECK = pytest.param(
    "racecheck",
    marks=pytest.mark.xfail(reason="it reports the byte by which Gluon gives each warp its role"),
)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", RACECHECK, "synccheck", "initcheck"])
@pytest.mark.parametrize("precision", ["native", "fp8"])
def test_the_sanitizer_finds_nothing(tool, precision):
    settings = {
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # so that each tensor's bounds are known
        "WAVEPAIR_PATH": "triton",
        "WAVEPAIR_SELF_CHECK": "off",
    }
    sanitizer = "compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--print-limit", "5"
    finished = subprocess.run(
        [*sanitizer, sys.executable, "-m", "tests.gpu.every_kernel", precision],
        env={**os.environ, **settings},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "{'triton': 4, 'sparse': 1}" in finished.stdout
