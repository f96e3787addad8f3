"""Compares a ctypes structure with the C++ one of the same name."""

import ctypes

from tests.support import assembly
from toolchain.build import KERNELS
from toolchain.compiler import KERNEL_FLAGS


def compiled_size(structure, header):
    """The bytes that it takes as a kernel's argument. Compiling fails if any field differs."""
    source = f'#undef KERNEL\n#undef DEVICE\n#include "{header}"\n'
    source += "\n".join(_assertions(structure))
    source += f"\nKERNEL(64) takes(wavepair::{structure.__name__}) {{}}"
    flags = (*KERNEL_FLAGS, "-Wno-invalid-offsetof", f"-I{KERNELS}")
    return assembly.from_hip(source, flags=flags)["takes"].metadata[".args"][0][".size"]


def _assertions(structure):
    name = f"wavepair::{structure.__name__}"
    yield f"static_assert(sizeof({name}) == {ctypes.sizeof(structure)});"
    for field, kind in structure._fields_:
        place = getattr(structure, field)
        yield f"static_assert(__builtin_offsetof({name}, {field}) == {place.offset});"
        yield f"static_assert(sizeof({name}::{field}) == {place.size});"
        if issubclass(kind, ctypes.Structure):
            yield from _assertions(kind)
