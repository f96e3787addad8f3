"""Triton's code for a small attention. Its compiler, not this test, lays out the matrices."""

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import cdnasim
from tests.support.assembly import run


def attend(out, q, k, v, keys):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    queries = tl.load(q + rows * 64 + columns)
    top, total = tl.full([64], -float("inf"), tl.float32), tl.zeros([64], tl.float32)
    result = tl.zeros([64, 64], tl.float32)
    for start in range(0, keys, 64):
        tile, present = (start + rows) * 64 + columns, start + rows < keys
        scores = tl.dot(queries, tl.trans(tl.load(k + tile, present, 0.0))) / 8
        scores = tl.where(start + columns < keys, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        values = tl.load(v + tile, present, 0.0)
        result = tl.dot(weights.to(values.dtype), values, result * shrink[:, None])
        top, total = new_top, total * shrink + tl.sum(weights, 1)
    tl.store(out + rows * 64 + columns, result / total[:, None])


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("name", "dtype", "side", "tolerance"),
    [("bf16", ml_dtypes.bfloat16, 32, 2e-3), ("fp16", np.float16, 16, 3e-4)],
)
def test_attention(arch, name, dtype, side, tolerance):
    signature = {"out": "*fp32", **dict.fromkeys("qkv", f"*{name}"), "keys": "i32"}
    aligned = {(n,): [["tt.divisibility", 16], ["tt.pointer_range", 32]] for n in range(4)}
    compiled = triton.compile(
        triton.compiler.ASTSource(triton.runtime.JITFunction(attend), signature, attrs=aligned),
        GPUTarget("hip", arch, 64),
        {"num_warps": 2, "matrix_instr_nonkdim": side},
    )
    kernel = cdnasim.CodeObject(compiled.asm["hsaco"]).kernel()
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((length, 64)).astype(dtype) for length in (64, 150, 150))
    out, no_scratch = np.zeros((64, 64), np.float32), [np.uint64(0)] * 2
    lds_bytes = compiled.metadata.shared
    report = run(
        kernel, out, q, k, v, np.int32(150), *no_scratch, block=[128], dynamic_lds_bytes=lds_bytes
    )
    assert any(f"v_mfma_f32_{side}x{side}" in i.opcode for i in report.executed)
    weights = np.exp(q.astype(float) @ k.astype(float).T / 8)
    exact = weights / weights.sum(1, keepdims=True) @ v.astype(float)
    assert np.linalg.norm(out - exact) < tolerance * np.linalg.norm(exact)
