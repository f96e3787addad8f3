"""Triton's code for a small attention. Its compiler, not this test, lays out the matrices."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import cdnasim
from tests.support.assembly import run


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("name", "dtype", "side", "tolerance"),
    [("bf16", ml_dtypes.bfloat16, 32, 2e-3), ("fp16", np.float16, 16, 3e-4)],
)
def test_attention(arch, name, dtype, side, tolerance, tmp_path):
    script, binary = Path(__file__).with_name("triton_attention.py"), tmp_path / "attend.hsaco"
    lds_bytes = int(
        subprocess.check_output([sys.executable, script, arch, name, str(side), binary])
    )
    kernel = cdnasim.CodeObject(binary).kernel()
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((length, 64)).astype(dtype) for length in (64, 150, 150))
    out, no_scratch = np.zeros((64, 64), np.float32), [np.uint64(0)] * 2
    report = run(
        kernel, out, q, k, v, np.int32(150), *no_scratch, block=[128], dynamic_lds_bytes=lds_bytes
    )
    assert any(f"v_mfma_f32_{side}x{side}" in i.opcode for i in report.executed)
    weights = np.exp(q.astype(float) @ k.astype(float).T / 8)
    exact = weights / weights.sum(1, keepdims=True) @ v.astype(float)
    assert np.linalg.norm(out - exact) < tolerance * np.linalg.norm(exact)
