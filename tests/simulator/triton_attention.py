"""Compiles a small Triton attention to a file, and prints the LDS bytes that it needs.

A script, because a process whose Triton interprets, as the tests' does, cannot also compile.
"""

import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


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


if __name__ == "__main__":
    arch, name, side, output = sys.argv[1:]
    signature = {"out": "*fp32", **dict.fromkeys("qkv", f"*{name}"), "keys": "i32"}
    aligned = {(n,): [["tt.divisibility", 16], ["tt.pointer_range", 32]] for n in range(4)}
    compiled = triton.compile(
        triton.compiler.ASTSource(triton.runtime.JITFunction(attend), signature, attrs=aligned),
        GPUTarget("hip", arch, 64),
        {"num_warps": 2, "matrix_instr_nonkdim": int(side)},
    )
    Path(output).write_bytes(compiled.asm["hsaco"])
    print(compiled.metadata.shared)
