"""The calls into the HIP runtime: against its headers, the real library, and a recording one."""

import ctypes
import shutil
import subprocess
import sys
from contextlib import contextmanager
from ctypes import c_char, c_ulong
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.launches import planned
from tests.support.reference import normal_inputs
from wavepair.paths.hip import library
from wavepair.paths.hip.arguments import Params

REAL_LIBRARY = Path(__file__).parents[2] / ".cache/hip/lib/libamdhip64.so"

# Written against HIP's own prototypes, so it compiles only if it agrees with them.
_RECORDER = """
#include <hip/hip_runtime_api.h>
#include <string.h>
unsigned long launched[10], loads, loaded_while_relaxed;
char kernel_name[64], image_start[4], argument[512];
hipStreamCaptureMode mode = hipStreamCaptureModeGlobal;

const char* hipGetErrorName(hipError_t error) { return "hipErrorNotFound"; }
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* other) {
  hipStreamCaptureMode old = mode;
  mode = *other, *other = old;
  return hipSuccess;
}
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  memcpy(image_start, image, 4);
  loaded_while_relaxed = mode == hipStreamCaptureModeRelaxed;
  *module = (hipModule_t)(++loads << 40);
  return hipSuccess;
}
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  strcpy(kernel_name, name);
  *function = (hipFunction_t)((unsigned long)module + 1);
  return strcmp(name, "absent") ? hipSuccess : hipErrorNotFound;
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz,
                                 unsigned bx, unsigned by, unsigned bz, unsigned lds,
                                 hipStream_t stream, void** parameters, void** extra) {
  unsigned long all[] = {(unsigned long)function, gx, gy, gz, bx, by, bz, lds,
                         (unsigned long)stream, (unsigned long)extra};
  memcpy(launched, all, sizeof all);
  memcpy(argument, parameters[0], ARGUMENT_BYTES);
  return hipSuccess;
}
"""


@pytest.fixture(scope="module")
def recorder_path(tmp_path_factory):
    triton = find_spec("triton")
    if triton is None:
        pytest.skip("HIP's headers come with Triton, which is not installed")
    source = tmp_path_factory.mktemp("hip") / "recorder.c"
    source.write_text(_RECORDER)
    flags = [f"-I{Path(triton.origin).parent}/backends/amd/include", "-D__HIP_PLATFORM_AMD__"]
    flags += [f"-DARGUMENT_BYTES={ctypes.sizeof(Params)}", "-shared", "-O1"]
    built = source.with_name("libamdhip64.so")
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags, source, "-o", built], check=True)
    return built


@pytest.fixture
def recorder(recorder_path, tmp_path):
    """A fresh copy of the recording library: the one under test, and a reader of its variables."""
    path = shutil.copy(recorder_path, tmp_path / "recorder.so")
    return library.Library(path), lambda kind, name: kind.in_dll(ctypes.CDLL(path), name)


@pytest.fixture
def launch():
    return planned(*normal_inputs(500, 64, heads=3))[0][0]


def test_every_argument_arrives_as_hips_headers_declare_it(recorder, launch):
    hip, read = recorder
    stream = 0x7ABC_0000_1234
    hip.launch(launch, 0, stream)
    assert list(read(c_ulong * 10, "launched")) == [(1 << 40) + 1, 6, 1, 1, 512, 1, 1, 0, stream, 0]
    assert read(c_char * len(launch.arguments), "argument").raw == launch.arguments
    assert read(c_char * 64, "kernel_name").value == b"attention_rtne"
    assert read(c_char * 4, "image_start").raw == b"\x7fELF"


def test_a_code_object_is_loaded_once_for_each_device(recorder, launch):
    hip, read = recorder
    for device, kernel in ((0, "attention_rtne"), (0, "merge_rtz"), (1, "merge_rtz")) * 2:
        hip.launch(launch._replace(kernel=kernel), device, 0)
    assert read(c_ulong, "loads").value == 2


def test_loading_relaxes_the_capture_mode_and_restores_it_even_on_failure(recorder, launch):
    hip, read = recorder
    with pytest.raises(library.HipError, match="hipModuleGetFunction failed: hipErrorNotFound"):
        hip.launch(launch._replace(kernel="absent"), 0, 0)
    assert read(c_ulong, "loaded_while_relaxed").value == 1
    assert read(ctypes.c_int, "mode").value == 0


def test_a_launch_goes_to_the_tensors_device_and_its_current_stream(monkeypatch, launch):
    device, events = torch.device("cuda", 1), []

    @contextmanager
    def made_current(chosen):
        events.append(("enter", chosen))
        yield
        events.append("leave")

    hip = SimpleNamespace(launch=lambda _, *where: events.append(where))
    monkeypatch.setattr(library, "_loaded_by_torch", lambda: hip)
    monkeypatch.setattr(torch.cuda, "device", made_current)
    streams = {device: SimpleNamespace(cuda_stream=77)}
    monkeypatch.setattr(torch.cuda, "current_stream", streams.get)
    library.launch(launch._replace(writes=(SimpleNamespace(device=device),)))
    assert events == [("enter", device), (1, 77), "leave"]


@pytest.mark.skipif(torch.version.hip is not None, reason="this torch has loaded HIP")
def test_without_a_hip_library_the_path_declines():
    assert "libamdhip64" in library.why_not()


def test_of_two_loaded_copies_torchs_own_is_used_even_through_a_link(tmp_path, monkeypatch):
    own = tmp_path / "lib/torch/lib/libamdhip64.so"
    own.parent.mkdir(parents=True)
    (tmp_path / "lib64").symlink_to("lib")
    files = b"/opt/rocm/lib/libamdhip64.so.6", bytes(own), b"/data/not-utf-8-\xe9"
    (tmp_path / "maps").write_bytes(b"".join(b"0-1 r-xp 0 08:01 7  %s\n" % x for x in files))
    monkeypatch.setattr(library, "_MAPS", tmp_path / "maps")
    monkeypatch.setattr(library, "Library", Path)
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "lib64/torch/__init__.py"))
    assert library._loaded_by_torch.__wrapped__() == own


@pytest.mark.skipif(not REAL_LIBRARY.exists(), reason="`make test` fetches it, with micromamba")
@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has an AMD GPU")
def test_the_real_library_is_found_once_loaded_and_reports_no_device():
    """In a child, so that the library stays out of this process."""
    script = f"""if True:
        import ctypes
        ctypes.CDLL("{REAL_LIBRARY}")
        from wavepair.paths.hip import catalog, library, launches
        assert library.why_not() is None
        launch = launches.Launch(catalog.kernels()[0].path, "attention_rtne", 1, 512, b"", (), ())
        library._loaded_by_torch().launch(launch, 0, 0)
    """
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.stderr.strip().endswith("failed: hipErrorNoDevice (100)")
