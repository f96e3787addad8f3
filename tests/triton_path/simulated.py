"""A pytest plugin that runs the Triton path's CPU tests on an AMD build, in the simulator.

    python -m pytest -p tests.triton_path.simulated --arch gfx942 tests/conformance

It is loaded before tests/conftest.py can choose the interpreter, so the kernels are compiled. Only
the launch is replaced: all above it is what a public call runs on that GPU.
"""

import struct

import pytest
import torch

import cdnasim
from tests.triton_path import offline
from wavepair.core import memory, settings
from wavepair.paths.triton import kernels, launch

_WRITTEN = {
    "_attend": {"out", "lse"},
    "_smooth": {"smoothing"},
    "_quantize": {"q8", "k8", "v8", "q_descale", "k_descale", "v_descale", "q_bias"},
}
_builds = {}


def pytest_addoption(parser):
    parser.addoption("--arch", choices=["gfx942", "gfx950"], help="the chip to simulate")


def pytest_configure(config):
    if not config.option.arch or kernels.INTERPRETED:
        raise pytest.UsageError("the simulated builds need --arch, and TRITON_INTERPRET unset")


def pytest_collection_modifyitems(items):
    items[:] = filter(_would_be_interpreted, items)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{len(_builds)} builds ran in the simulator")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    arch = item.config.option.arch
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WAVEPAIR_SIMULATE", arch)
        patch.setattr(launch.Kernel, "launch", lambda *arguments: _simulate(arch, *arguments))
        return (yield)


def _would_be_interpreted(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if "row" in params:
        variant, _, device = params["row"]
        return (variant.path, device) == ("triton", "cpu")
    return params.get("device") == "cpu" or "interpreted" in item.fixturenames


def _simulate(arch, kernel, device, programs, *arguments):
    if settings.simulated_arch() != arch:
        pytest.skip("Triton 3.6 keeps the FP8 converts of the first chip that a process builds for")
    if kernel not in _builds:
        binary = kernel.compile(offline.TARGETS[arch], arguments)
        _builds[kernel] = cdnasim.CodeObject(binary.asm["hsaco"]).kernel(), binary.metadata
    entry, metadata = _builds[kernel]

    values, buffers = [], []
    for name, argument in zip(kernel.function.arg_names[:-1], arguments, strict=True):
        for x in argument if isinstance(argument, tuple) else [argument]:
            if isinstance(x, torch.Tensor):
                if written := name in _WRITTEN[entry.name]:
                    # Recycled memory could hold the right answer.
                    x.fill_(torch.nan if x.is_floating_point() else -128)
                buffers.append(cdnasim.Buffer(x.data_ptr(), memory.span_bytes(x), written))
                values.append(x.data_ptr())
            elif x is not None:
                values.append(x)
    cdnasim.launch(
        entry,
        _packed(entry, [*values, 0, 0]),  # Triton adds two scratch pointers
        [programs],
        [64 * metadata.num_warps],
        buffers,
        dynamic_lds_bytes=metadata.shared,
        checks=cdnasim.Check.STRICT | cdnasim.Check.ALLOW_EQUAL_WRITES,
    )


def _packed(entry, values):
    fields = [x for x in entry.metadata[".args"] if not x[".value_kind"].startswith("hidden")]
    segment = bytearray(fields[-1][".offset"] + fields[-1][".size"])
    for field, x in zip(fields, values, strict=True):
        code = "<f" if isinstance(x, float) else "<i" if field[".size"] == 4 else "<q"
        struct.pack_into(code, segment, field[".offset"], x)
    return bytes(segment)
