"""The kernels compile for real GPUs, and AMD builds run in the simulator."""

import json
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SHARED_BYTES = {"gfx942": 65536, "gfx950": 163840, "sm_90": 232448}
# Each further build costs seconds to compile. docs/reference/triton.md says how to run all.
SIMULATED = [
    "tests/conformance",
    "-k tails and 385 and not e4m3 or unused_slots and 5-True and not fp16"
    " or in_fp8 and (do_not_clip or zeros or different_sizes or not_finite or neighbours)"
    " or in_int8 and (shared_by_the_keys or large_in_k)",
]


def in_a_compiling_process(module, *arguments):
    command = [sys.executable, "-m", module, *arguments]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_every_variant_compiles_and_fits(arch):
    report = json.loads(in_a_compiling_process("tests.triton_path.builds", arch))
    assert len(report) == 9 + 2 * (arch == "sm_90")
    for call, kernels in report.items():
        (attention,) = (kernel for kernel in kernels if kernel["name"].endswith("attend"))
        assert all(kernel["shared"] <= SHARED_BYTES[arch] for kernel in kernels), call
        assert attention["matrix"], call
        in_fp8 = any(re.search("_fp8_fp8|_f8f6f4|QGMMA", opcode) for opcode in attention["matrix"])
        assert in_fp8 == (call in ("FP8", "FP8, varlen", "INT8", "FP8 from a cache")), call
        in_int8 = any(re.search("_i8|IGMMA", opcode) for opcode in attention["matrix"])
        assert in_int8 == (call == "INT8"), call
        assert attention["spilled"] <= (256 if arch == "sm_90" else 0), call
        if arch == "sm_90" and (in_fp8 or call in ("causal", "paged", "sparse")):
            assert attention["name"] == "attend", f"{call}: not the Hopper kernel"
            assert attention["waits per MMA"] < 0.3, f"{call}: ptxas serialised the MMAs"


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_the_amd_builds_are_right_in_the_simulator(arch):
    plugin = "-p", "tests.triton_path.simulated", "--arch", arch
    printed = in_a_compiling_process("pytest", *plugin, *SIMULATED)
    assert "16 builds ran in the simulator" in printed
