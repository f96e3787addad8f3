"""Runs a launch on an AMD GPU, through the HIP runtime that torch itself uses."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Result type, then parameter types, from hip_runtime_api.h.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "hipGetErrorName": (c_char_p, c_int),
    "hipThreadExchangeStreamCaptureMode": (c_int, POINTER(c_int)),
    "hipModuleLoadData": (c_int, POINTER(c_void_p), c_void_p),
    "hipModuleGetFunction": (c_int, POINTER(c_void_p), c_void_p, c_char_p),
    "hipModuleLaunchKernel": (
        c_int,
        *(c_void_p, *[c_uint] * 3, *[c_uint] * 3),  # function, grid, block
        *(c_uint, c_void_p, POINTER(c_char_p), c_void_p),  # LDS, stream, arguments, extra
    ),
}
_CAPTURE_MODE_RELAXED = 2


class Launch(NamedTuple):
    code_object: Path
    kernel: str
    workgroups: int
    threads: int
    arguments: bytes  # a Params
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    role: str


class HipError(RuntimeError):
    pass


class Runtime:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._hip = library
        for name, (result, *parameters) in _PROTOTYPES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, parameters
        self._lock = threading.Lock()
        # The runtime may read an image long after loading it, so each is kept beside its module.
        self._modules: dict[tuple[int, Path], tuple[c_void_p, bytes]] = {}
        self._functions: dict[tuple[int, Path, str], c_void_p] = {}

    def launch(self, launch: Launch, device: int, stream: int) -> None:
        """`device` must be the current one. Returns without waiting for the kernel."""
        code_object, name, workgroups, threads, arguments = launch[:5]
        key = device, code_object, name
        function = self._functions.get(key) or self._load_function(*key)
        if status := self._hip.hipModuleLaunchKernel(
            function, workgroups, 1, 1, threads, 1, 1, 0, stream, c_char_p(arguments), None
        ):
            raise self._error("hipModuleLaunchKernel", status)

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
            raise self._error(name, status)

    def _error(self, name: str, status: int) -> HipError:
        return HipError(f"{name} failed: {self._hip.hipGetErrorName(status).decode()} ({status})")


def why_not() -> str | None:
    return None if _of_torch() else "torch is not linked to a HIP library (libamdhip64)"


def launch(launch: Launch) -> None:
    runtime, device = _of_torch(), launch.writes[0].get_device()
    assert runtime
    # The public forms of these two take longer than all the rest of a repeated call.
    stream = torch._C._cuda_getCurrentRawStream(device)
    if device == torch._C._cuda_getDevice():
        runtime.launch(launch, device, stream)
    else:
        with torch.cuda.device(device):
            runtime.launch(launch, device, stream)


@cache
def _of_torch() -> Runtime | None:
    """A process may hold several copies of HIP, and only one knows torch's streams.

    A symbol that is looked up in torch's extension module comes from the copy that it links to.
    """
    library = ctypes.CDLL(torch._C.__file__)
    return Runtime(library) if hasattr(library, "hipModuleLaunchKernel") else None
