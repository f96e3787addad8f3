"""Compiles what a call would launch on a GPU that is not here."""

import re
import subprocess
import tempfile
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from wavepair.api.request import Request
from wavepair.core.devices import Chip
from wavepair.paths import triton as path
from wavepair.paths.triton import launch

TARGETS = {
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx950": GPUTarget("hip", "gfx950", 64),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
}
UNITS = {"gfx90a": 104, "gfx942": 304, "gfx950": 256, "sm_80": 108, "sm_90": 132}


def launches(arch, q, k, v, **options):
    """The call's result, never written, and each launch as (kernel, programs, arguments)."""
    request = Request(q, k, v, **options)
    call = request.describe()._replace(chip=Chip(arch, UNITS[arch]))
    recorded = []

    def record(kernel, device, programs, *arguments, scratch=None):
        recorded.append((kernel, programs, arguments))

    with mock.patch.object(launch.Kernel, "launch", record):
        return path.plan(call).run(request.operands(call, None)), recorded


def compiled(arch, q, k, v, **options):
    _, recorded = launches(arch, q, k, v, **options)
    return [kernel.compile(TARGETS[arch], arguments) for kernel, _, arguments in recorded]


def machine_code(binary):
    return binary.asm["amdgcn"] if "amdgcn" in binary.asm else _cuobjdump(binary, "-sass")


def spilled_bytes(binary):
    if "amdgcn" in binary.asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", binary.asm["amdgcn"])[1])
    return int(re.search(r"STACK:(\d+)", _cuobjdump(binary, "-res-usage"))[1])


def _cuobjdump(binary, flag):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True
        )
