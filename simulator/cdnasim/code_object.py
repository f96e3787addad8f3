"""An AMDGPU code object and its kernels, after LLVM's AMDGPUUsage."""

import io
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from cdnasim.disassembler import disassemble
from cdnasim.instruction import Instruction
from cdnasim.parser import parse

_ARCH_BY_MACHINE_FLAG = {0x4C: "gfx942", 0x4F: "gfx950"}
_METADATA_NOTE = 32


class CodeObject:
    """A linked code object (`.hsaco` or `.co`), given as a path or as its bytes."""

    def __init__(self, source: bytes | str | os.PathLike[str]) -> None:
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        try:
            elf: Any = ELFFile(io.BytesIO(data))
        except ELFError as error:
            raise ValueError(f"not a code object: {error}") from error
        machine = elf["e_flags"] & 0xFF
        if elf["e_machine"] != "EM_AMDGPU" or machine not in _ARCH_BY_MACHINE_FLAG:
            raise ValueError(f"not a gfx942 or gfx950 code object (machine flag {machine:#x})")
        if elf["e_type"] != "ET_DYN":
            raise ValueError("the code object is not linked; pass it through `ld.lld -shared`")
        self.arch = _ARCH_BY_MACHINE_FLAG[machine]
        self.image = _loaded_image(elf)
        symbols = {symbol.name: symbol for symbol in _symbols(elf)}
        text = elf.get_section_by_name(".text")
        self.text_start, self.text_end = text["sh_addr"], text["sh_addr"] + text["sh_size"]
        self.kernels = {
            entry[".name"]: Kernel(self, entry, symbols[entry[".symbol"]]["st_value"])
            for entry in _metadata(elf)["amdhsa.kernels"]
        }

    def kernel(self, name: str | None = None) -> "Kernel":
        """The kernel of that name; with no name, the only one."""
        if name is None and len(self.kernels) == 1:
            return next(iter(self.kernels.values()))
        if name not in self.kernels:
            raise KeyError(f"no kernel named {name!r}; there are: {', '.join(self.kernels)}")
        return self.kernels[name]


class Kernel:
    """One entry point, and the resources that its descriptor asks for."""

    def __init__(self, code: CodeObject, metadata: dict[str, Any], descriptor: int) -> None:
        self.code, self.arch, self.metadata = code, code.arch, metadata
        self.name: str = metadata[".name"]
        self.lds_bytes, self.scratch_bytes, entry_offset, rsrc3, rsrc1, rsrc2, properties = (
            struct.unpack_from("<II8xq20xIIIH", code.image, descriptor)
        )
        self.entry: int = descriptor + entry_offset
        self.vector_registers: int = 8 * ((rsrc1 & 0x3F) + 1)
        self.first_accumulator: int = 4 * ((rsrc3 & 0x3F) + 1)
        self.flushes_denormals = (rsrc1 >> 16) & 3 == 0
        # Round to nearest; fp32 denormals all kept or all flushed; fp16 denormals kept.
        self.has_usual_float_mode = (rsrc1 >> 12) & 0xFF in (0xC0, 0xF0)
        self.clamps_nan_to_zero = bool(rsrc1 >> 21 & 1)  # MODE.DX10_CLAMP
        self.propagates_signalling_nans = bool(rsrc1 >> 23 & 1)  # MODE.IEEE
        self.starts_saturating = bool(rsrc1 >> 26 & 1)  # MODE.FP16_OVFL
        self.user_sgprs: int = (rsrc2 >> 1) & 0x1F
        self.user_sgpr_enables: int = properties & 0x7F
        self.workgroup_id_axes = [axis for axis in range(3) if rsrc2 >> (7 + axis) & 1]
        self.thread_id_axes: int = ((rsrc2 >> 11) & 3) + 1
        self._decoded: dict[int, Instruction] = {}

    def instruction_at(self, address: int) -> Instruction:
        if address not in self._decoded:
            text, size = disassemble(self.arch, self.code.image, address)
            self._decoded[address] = parse(text, address, size, self.first_accumulator)
        return self._decoded[address]

    def instructions(self) -> Iterator[Instruction]:
        """The listing, up to the next kernel; padding is included."""
        later = [other.entry for other in self.code.kernels.values() if other.entry > self.entry]
        address, end = self.entry, min(later, default=self.code.text_end)
        while address < end:
            instruction = self.instruction_at(address)
            yield instruction
            address += instruction.size


def _loaded_image(elf: Any) -> bytes:
    segments = list(elf.iter_segments("PT_LOAD"))
    image = np.zeros(max(s["p_vaddr"] + s["p_memsz"] for s in segments), np.uint8)
    for segment in segments:
        data = np.frombuffer(segment.data(), np.uint8)
        image[segment["p_vaddr"] :][: len(data)] = data
    return image.tobytes()


def _symbols(elf: Any) -> Iterator[Any]:
    for table in elf.iter_sections("SHT_DYNSYM"):
        yield from table.iter_symbols()


def _metadata(elf: Any) -> dict[str, Any]:
    for section in elf.iter_sections("SHT_NOTE"):
        for note in section.iter_notes():
            if note["n_name"] == "AMDGPU" and note["n_type"] in (
                _METADATA_NOTE,
                "NT_AMDGPU_METADATA",
            ):
                return msgpack.unpackb(note["n_descdata"])
    raise ValueError("the code object has no AMDGPU metadata note")
