"""Copies of the shipped gfx942 code object, with machine code changed on purpose."""

import io
import struct

from elftools.elf.elffile import ELFFile

import cdnasim
from wavepair.paths.hip import manifest

NAME = "gfx942-attention_bf16"
SHIPPED = manifest.FOLDER / f"{NAME}.hsaco"
_END_PROGRAM, _BRANCH_TO_ITSELF = 0xBF810000, 0xBF82FFFF


def without_exponentials(image, kernel):
    """Each `v_exp_f32` becomes a `v_mov_b32`, whose VOP1 opcode is 1."""
    listing = cdnasim.CodeObject(image).kernel(kernel).instructions()
    addresses = [each.address for each in listing if each.text.startswith("v_exp_f32_e32")]
    assert addresses
    return _patched(image, addresses, lambda word: word & ~(0xFF << 9) | 1 << 9)


def ending_at_once(image, kernel):
    return _patched(image, [cdnasim.CodeObject(image).kernel(kernel).entry], lambda _: _END_PROGRAM)


def looping_forever(image, kernel):
    entry = cdnasim.CodeObject(image).kernel(kernel).entry
    return _patched(image, [entry], lambda _: _BRANCH_TO_ITSELF)


def _patched(image, addresses, change):
    elf, patched = ELFFile(io.BytesIO(image)), bytearray(image)
    for address in addresses:
        offset = next(elf.address_offsets(address))
        struct.pack_into("<I", patched, offset, change(*struct.unpack_from("<I", image, offset)))
    return bytes(patched)
