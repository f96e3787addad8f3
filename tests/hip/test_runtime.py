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
from wavepair.paths.hip import manifest, runtime

REAL_LIBRARY = Path(__file__).parents[2] / ".cache/hip/lib/libamdhip64.so"

# Written against HIP's own prototypes, so it compiles only if it agrees with them.
_RECORDER = """
#include <hip/hip_runtime_api.h>
#include <string.h>
unsigned long launched[10], loads, loaded_while_relaxed;
char kernel_name[64], image_start[4], argument[ARGUMENT_BYTES];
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


def shared_library(built, *inputs):
    subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", "-shared", "-O1", *inputs, "-o", built], check=True
    )
    return built


def extension_linked_to(library, folder):
    """Stands in for torch's extension module, which reaches HIP through its dependencies."""
    source = folder / "extension.c"
    source.write_text("char* hipGetErrorName(int); char* use(void) { return hipGetErrorName(0); }")
    return shared_library(folder / "_C.so", source, library, f"-Wl,-rpath,{library.parent}")


def build_recorder(built, *flags):
    triton = find_spec("triton")
    if triton is None:
        pytest.skip("HIP's headers come with Triton, which is not installed")
    source = built.with_name("recorder.c")
    source.write_text(_RECORDER)
    headers = f"-I{Path(triton.origin).parent}/backends/amd/include", "-D__HIP_PLATFORM_AMD__"
    size = f"-DARGUMENT_BYTES={manifest.kernels()[0].code_object.params_bytes}"
    return shared_library(built, source, *headers, size, *flags)


@pytest.fixture(scope="module")
def recorder_path(tmp_path_factory):
    return build_recorder(tmp_path_factory.mktemp("hip") / "libamdhip64.so")


@pytest.fixture
def recorder(recorder_path, tmp_path):
    """A fresh copy of the recording library: the one under test, and a reader of its variables."""
    path = shutil.copy(recorder_path, tmp_path / "recorder.so")
    return runtime.Runtime(ctypes.CDLL(path)), lambda kind, name: kind.in_dll(
        ctypes.CDLL(path), name
    )


@pytest.fixture
def launch():
    return planned(*normal_inputs(500, 64, heads=3))[0][0]


def test_every_argument_arrives_as_hips_headers_declare_it(recorder, launch):
    hip, read = recorder
    stream = 0x7ABC_0000_1234
    hip.launch(launch, 0, stream)
    assert list(read(c_ulong * 10, "launched")) == [(1 << 40) + 1, 6, 1, 1, 512, 1, 1, 0, stream, 0]
    assert read(c_char * len(launch.arguments), "argument").raw == launch.arguments
    assert read(c_char * 64, "kernel_name").value == launch.kernel.encode()
    assert read(c_char * 4, "image_start").raw == b"\x7fELF"


def test_a_code_object_is_loaded_once_for_each_device(recorder, launch):
    hip, read = recorder
    for device, kernel in ((0, "one"), (0, "another"), (1, "another")) * 2:
        hip.launch(launch._replace(kernel=kernel), device, 0)
    assert read(c_ulong, "loads").value == 2


def test_loading_relaxes_the_capture_mode_and_restores_it_even_on_failure(recorder, launch):
    hip, read = recorder
    with pytest.raises(runtime.HipError, match="hipModuleGetFunction failed: hipErrorNotFound"):
        hip.launch(launch._replace(kernel="absent"), 0, 0)
    assert read(c_ulong, "loaded_while_relaxed").value == 1
    assert read(ctypes.c_int, "mode").value == 0


@pytest.mark.parametrize(("current", "switches"), [(0, True), (1, False)])
def test_a_launch_goes_to_the_tensors_device_and_stream(monkeypatch, launch, current, switches):
    events = []

    @contextmanager
    def made_current(chosen):
        events.append(("enter", chosen))
        yield
        events.append("leave")

    hip = SimpleNamespace(launch=lambda _, *where: events.append(where))
    monkeypatch.setattr(runtime, "_of_torch", lambda: hip)
    monkeypatch.setattr(torch.cuda, "device", made_current)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", {1: 77}.get, raising=False)
    runtime.launch(launch._replace(writes=[SimpleNamespace(get_device=lambda: 1)]))
    assert events == ([("enter", 1), (1, 77), "leave"] if switches else [(1, 77)])


@pytest.mark.skipif(torch.version.hip is not None, reason="this torch has loaded HIP")
def test_without_a_hip_library_the_path_declines():
    assert "libamdhip64" in runtime.why_not()


def test_of_two_loaded_copies_the_one_that_torch_links_to_is_used(
    recorder_path, tmp_path, monkeypatch, launch
):
    """As with ROCm from pip, where neither lies in torch's folder."""
    other, linked = (tmp_path / name / "libamdhip64.so" for name in ("a_devel", "b_core"))
    for path in (other, linked):
        path.parent.mkdir()
    shutil.copy(recorder_path, other)
    build_recorder(linked, "-Wl,-soname,libamdhip64.so.7")
    copies = [ctypes.CDLL(path) for path in (other, linked)]
    monkeypatch.setattr(torch._C, "__file__", str(extension_linked_to(linked, tmp_path)))
    runtime._of_torch.__wrapped__().launch(launch, 0, 0)
    assert [c_ulong.in_dll(copy, "loads").value for copy in copies] == [0, 1]


@pytest.mark.skipif(not REAL_LIBRARY.exists(), reason="`make test` fetches it, with micromamba")
@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has an AMD GPU")
def test_the_real_library_is_found_through_torch_and_reports_no_device(tmp_path):
    """In a child, so that the library stays out of this process."""
    script = f"""if True:
        import ctypes
        ctypes.CDLL("{REAL_LIBRARY}")  # first, as it needs a newer libstdc++ than torch would load
        import torch
        from wavepair.paths.hip import manifest, runtime
        torch._C.__file__ = "{extension_linked_to(REAL_LIBRARY, tmp_path)}"
        assert runtime.why_not() is None
        kernel = manifest.kernels()[0]
        launch = runtime.Launch(kernel.code_object.path, kernel.name, 1, 512, b"", (), (), "")
        runtime._of_torch().launch(launch, 0, 0)
    """
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.stderr.strip().endswith("failed: hipErrorNoDevice (100)")
