"""Runs a launch on an AMD GPU, through the HIP library that torch has already loaded."""

import ctypes
import os
import threading
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

from wavepair.paths.hip.launches import Launch

# Result type, then parameter types, from hip_runtime_api.h.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "hipGetErrorName": (c_char_p, c_int),
    "hipThreadExchangeStreamCaptureMode": (c_int, POINTER(c_int)),
    "hipModuleLoadData": (c_int, POINTER(c_void_p), c_void_p),
    "hipModuleGetFunction": (c_int, POINTER(c_void_p), c_void_p, c_char_p),
    "hipModuleLaunchKernel": (
        c_int,
        *(c_void_p, *[c_uint] * 3, *[c_uint] * 3),  # function, grid, block
        *(c_uint, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),  # LDS, stream, arguments, extra
    ),
}
_CAPTURE_MODE_RELAXED = 2
_MAPS = Path("/proc/self/maps")


class HipError(RuntimeError):
    pass


class Library:
    def __init__(self, path: str | Path) -> None:
        self._hip = ctypes.CDLL(str(path))
        for name, (result, *parameters) in _PROTOTYPES.items():
            function = getattr(self._hip, name)
            function.restype, function.argtypes = result, parameters
        self._lock = threading.Lock()
        # The runtime may read an image long after loading it, so each is kept beside its module.
        self._modules: dict[tuple[int, Path], tuple[c_void_p, bytes]] = {}
        self._functions: dict[tuple[int, Path, str], c_void_p] = {}

    def launch(self, launch: Launch, device: int, stream: int) -> None:
        """`device` must be the current one. Returns without waiting for the kernel."""
        key = device, launch.code_object, launch.kernel
        function = self._functions.get(key) or self._load_function(*key)
        parameters = (c_void_p * 1)(ctypes.cast(c_char_p(launch.arguments), c_void_p))
        sizes = launch.workgroups, 1, 1, launch.threads, 1, 1
        self._call("hipModuleLaunchKernel", function, *sizes, 0, stream, parameters, None)

    def _load_function(self, device: int, code_object: Path, name: str) -> c_void_p:
        # A first call may come inside a graph capture, where only the relaxed mode allows loading.
        function, mode = c_void_p(), c_int(_CAPTURE_MODE_RELAXED)
        self._call("hipThreadExchangeStreamCaptureMode", byref(mode))
        try:
            with self._lock:
                module = self._load_module(device, code_object)
                self._call("hipModuleGetFunction", byref(function), module, name.encode())
        finally:
            self._call("hipThreadExchangeStreamCaptureMode", byref(mode))
        self._functions[device, code_object, name] = function
        return function

    def _load_module(self, device: int, code_object: Path) -> c_void_p:
        if (device, code_object) not in self._modules:
            module, image = c_void_p(), code_object.read_bytes()
            self._call("hipModuleLoadData", byref(module), image)
            self._modules[device, code_object] = module, image
        return self._modules[device, code_object][0]

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._hip, name)(*arguments):
            raise HipError(
                f"{name} failed: {self._hip.hipGetErrorName(status).decode()} ({status})"
            )


def why_not() -> str | None:
    return None if _loaded_by_torch() else "torch has not loaded a HIP library (libamdhip64)"


def launch(launch: Launch) -> None:
    library, device = _loaded_by_torch(), launch.writes[0].device
    assert library
    with torch.cuda.device(device):
        library.launch(launch, device.index, torch.cuda.current_stream(device).cuda_stream)


@cache
def _loaded_by_torch() -> Library | None:
    """A second copy of the runtime would know nothing of torch's streams."""
    lines = os.fsdecode(_MAPS.read_bytes()).splitlines() if _MAPS.exists() else []
    paths = {line.split(maxsplit=5)[5] for line in lines if "/libamdhip64.so" in line}
    torch_folder = Path(torch.__file__).parent.resolve()  # as the paths of mapped files are
    bundled = [path for path in paths if Path(path).is_relative_to(torch_folder)]
    return Library(min(bundled or paths)) if paths else None
