"""Machine code to text, through AMD's build of LLVM."""

import ctypes
import threading
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_LONGEST_INSTRUCTION_BYTES = 16
_lock = threading.Lock()  # an LLVM disassembler context is not thread-safe


def disassemble(arch: str, code: bytes, offset: int) -> tuple[str, int]:
    """The instruction at `offset`, and its size in bytes."""
    window = code[offset : offset + _LONGEST_INSTRUCTION_BYTES]
    text = ctypes.create_string_buffer(512)
    with _lock:
        size = _llvm().LLVMDisasmInstruction(
            _context(arch), window, len(window), offset, text, len(text)
        )
    if size == 0:
        return f".long {int.from_bytes(window[:4], 'little'):#010x}", 4
    return text.value.decode().strip(), size


@cache
def _context(arch: str) -> int:
    return _llvm().LLVMCreateDisasmCPU(b"amdgcn-amd-amdhsa", arch.encode(), None, 0, None, None)


@cache
def _llvm() -> ctypes.CDLL:
    package = find_spec("rocm")
    folders = (package and package.submodule_search_locations) or []
    found = [path for folder in folders for path in Path(folder).glob("llvm/librocmllvm.so")]
    if not found:
        raise ImportError("cdnasim needs rocm-llvm-python: install wavepair with the `sim` extra")
    llvm = ctypes.CDLL(str(found[0]))
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        getattr(llvm, f"LLVMInitializeAMDGPU{part}")()
    pointer, size, text = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p
    llvm.LLVMCreateDisasmCPU.restype = pointer
    llvm.LLVMCreateDisasmCPU.argtypes = [text, text, pointer, ctypes.c_int, pointer, pointer]
    llvm.LLVMDisasmInstruction.restype = size
    llvm.LLVMDisasmInstruction.argtypes = [pointer, text, size, size, text, size]
    return llvm
