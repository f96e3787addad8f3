"""HIP to a code object, with the clang and lld of the `ziglang` wheel. No ROCm is needed."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

# Version 5 loads on every ROCm that has these chips; clang's default, 6, is newer than some.
_CODE_OBJECT_VERSION = "-mcode-object-version=5"

_HIP_FLAGS = (
    *("-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpulib", "-nogpuinc"),
    *("-std=c++20", "-O3", _CODE_OBJECT_VERSION),
)

# docs/reference/kernels.md gives the reason for each. -ffast-math and -ffinite-math-only must
# never join them: they delete the -inf of masks and the tests for NaN.
KERNEL_FLAGS = (
    *("-Wall", "-Wextra", "-Werror", "-ffp-contract=off", "-fno-slp-vectorize"),
    *("-Xclang", "-target-feature", "-Xclang", "-packed-fp32-ops"),
    *("-mllvm", "-amdgpu-mfma-vgpr-form"),
    *("-mllvm", "-structurizecfg-skip-uniform-regions"),
)


class CompileError(RuntimeError):
    pass


def compile_hip(source: Path, arch: str, flags: Sequence[str] = KERNEL_FLAGS) -> str:
    """The assembly of a HIP file."""
    return _run("clang", *_HIP_FLAGS, f"--offload-arch={arch}", *flags, "-S", source, "-o", "-")


def declarations(folder: Path, source: Path, arch: str) -> tuple[str, list[str]]:
    """The LLVM IR from which a manifest is read, and every file that the source includes.

    `folder` is the include path. The source and those files are relative to it.
    """
    with tempfile.TemporaryDirectory() as scratch:
        depfile = Path(scratch, "depfile")
        # The driver ignores -MD when it compiles only for the device.
        depend = "-Xclang", "-dependency-file", "-Xclang", depfile, "-Xclang", "-MT", "-Xclang", "x"
        flags = *_HIP_FLAGS, f"--offload-arch={arch}", "-I.", "-DWAVEPAIR_MANIFEST", *depend
        debug = "-O0", "-g", "-fno-eliminate-unused-debug-types"
        ir = _run("clang", *flags, *debug, "-emit-llvm", "-S", source, "-o", "-", cwd=folder)
        return ir, [name for name in depfile.read_text().split()[1:] if name != "\\"]


def assemble(assembly: str, arch: str) -> bytes:
    """A linked code object that runs with XNACK and SRAM ECC on or off."""
    with tempfile.TemporaryDirectory() as scratch:
        text, unlinked, linked = (Path(scratch, f"kernel.{kind}") for kind in ("s", "o", "hsaco"))
        text.write_text(assembly)
        target = ("-target", "amdgcn-amd-amdhsa", f"-mcpu={arch}", _CODE_OBJECT_VERSION)
        _run("clang", *target, "-c", text, "-o", unlinked)
        _run("ld.lld", "-shared", unlinked, "-o", linked)
        return linked.read_bytes()


def _run(*command: str | Path, cwd: Path | None = None) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "ziglang", *command], capture_output=True, text=True, cwd=cwd
    )
    if done.returncode != 0:
        raise CompileError(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout
