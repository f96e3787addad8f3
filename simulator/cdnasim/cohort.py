"""The registers of waves that run in lockstep.

Waves at the same instruction, with the same mode and recent history, form a cohort, and one NumPy
operation executes an instruction for all of them. A branch they disagree on splits the cohort.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cdnasim.code_object import Kernel
from cdnasim.faults import UnknownInstruction
from cdnasim.instruction import EXEC, Kind, Operand
from cdnasim.memory import GlobalMemory, Lds

LANES = 64
LANE_IDS = np.arange(LANES)


@dataclass(frozen=True)
class Machine:
    """What all the cohorts of a batch of workgroups share."""

    kernel: Kernel
    image_address: int  # where the code object lies in global memory
    memory: GlobalMemory
    lds: Lds
    waves_per_workgroup: int
    poison: int
    converts_truncate: bool


class Cohort:
    def __init__(self, machine: Machine, vector: NDArray, scalar: NDArray) -> None:
        self.machine = machine
        self.pc = machine.kernel.entry
        self.waves = np.arange(scalar.shape[1])  # numbered within the batch
        self.vector = vector  # uint32 [register, wave, lane]
        self.scalar = scalar  # uint32 [register, wave]
        self.scc = np.zeros(len(self.waves), bool)
        self.saturates = machine.kernel.starts_saturating  # MODE.FP16_OVFL
        self._refresh_active()

    @property
    def workgroups(self) -> NDArray:
        return self.waves // self.machine.waves_per_workgroup

    def subset(self, chosen: NDArray[np.bool_]) -> "Cohort":
        part = copy.copy(self)
        part.waves, part.scc = self.waves[chosen], self.scc[chosen]
        part.vector = self.vector.compress(chosen, axis=1)
        part.scalar = self.scalar.compress(chosen, axis=1)
        part._refresh_active()
        return part

    def absorb(self, others: Sequence["Cohort"]) -> None:
        parts = [self, *others]
        self.waves = np.concatenate([part.waves for part in parts])
        self.scc = np.concatenate([part.scc for part in parts])
        self.vector = np.concatenate([part.vector for part in parts], axis=1)
        self.scalar = np.concatenate([part.scalar for part in parts], axis=1)
        self._refresh_active()

    def read_scalar(self, operand: Operand, dtype: DTypeLike) -> NDArray:
        """A scalar register or a constant, broadcastable to [wave]."""
        if operand.kind is Kind.SCALAR:
            return _assemble(self.scalar, operand, np.dtype(dtype))
        if operand.kind is Kind.CONSTANT:
            return _constant(operand.text, operand.value, np.dtype(dtype))
        raise UnknownInstruction(f"the operand {operand.text} is not simulated")

    def read(self, operand: Operand, dtype: DTypeLike) -> NDArray:
        """Any source, broadcastable to [wave, lane]. It may be a view of the register."""
        if operand.kind is Kind.VECTOR:
            return _assemble(self.vector, operand, np.dtype(dtype))
        return self.read_scalar(operand, dtype)[:, None]

    def read_mask(self, operand: Operand) -> NDArray[np.bool_]:
        return _lanes_of(self.read_scalar(operand, np.uint64))

    def registers(self, operand: Operand) -> NDArray[np.uint32]:
        """A vector operand as [register, wave, lane]."""
        return self.vector[operand.index : operand.index + operand.count]

    def write_scalar(self, operand: Operand, value: NDArray) -> None:
        if operand.kind is not Kind.SCALAR:
            raise UnknownInstruction(f"the operand {operand.text} is not simulated")
        for offset, word in enumerate(_words(value)):
            self.scalar[operand.index + offset] = word
        if operand.index >= EXEC:
            self._refresh_active()

    def write_mask(self, operand: Operand, lanes: NDArray[np.bool_]) -> None:
        """Inactive lanes write 0."""
        bits = np.packbits(lanes & self.active, axis=-1, bitorder="little")
        self.write_scalar(operand, np.ascontiguousarray(bits).view(np.uint64)[:, 0])

    def write(self, operand: Operand, value: NDArray, only: NDArray | None = None) -> None:
        """Writes the active lanes, or those of them in `only`."""
        enabled = self._write_enable if only is None else self.active & only
        for offset, word in enumerate(_words(value)):
            np.copyto(self.vector[operand.index + offset], word, where=enabled)

    def write_registers(self, operand: Operand, words: NDArray[np.uint32]) -> None:
        np.copyto(self.registers(operand), words, where=self._write_enable)

    def _refresh_active(self) -> None:
        self.active = _lanes_of(_join(self.scalar[EXEC], self.scalar[EXEC + 1]))
        self.all_active = bool(self.active.all())
        self._write_enable = True if self.all_active else self.active  # True is NumPy's fast path


def _assemble(file: NDArray[np.uint32], operand: Operand, dtype: np.dtype) -> NDArray:
    word = file[operand.index]
    if dtype.itemsize == 4:
        return word.view(dtype)
    if dtype.itemsize == 2:
        return word.astype(np.uint16).view(dtype)
    return _join(word, file[operand.index + 1]).view(dtype)


def _join(low: NDArray[np.uint32], high: NDArray[np.uint32]) -> NDArray[np.uint64]:
    return high.astype(np.uint64) << np.uint64(32) | low


def _words(value: NDArray) -> tuple[NDArray[np.uint32], ...]:
    if value.itemsize == 4:
        return (value.view(np.uint32),)
    if value.itemsize == 2:
        return (value.view(np.uint16).astype(np.uint32),)
    bits = value.view(np.uint64)
    return bits.astype(np.uint32), (bits >> np.uint64(32)).astype(np.uint32)


def _lanes_of(mask: NDArray[np.uint64]) -> NDArray[np.bool_]:
    return np.unpackbits(mask[:, None].view(np.uint8), axis=-1, bitorder="little").view(bool)


@cache
def _constant(text: str, value: int | float, dtype: np.dtype) -> NDArray:
    """`text` keeps 1 and 1.0 apart in the cache."""
    size = dtype.itemsize
    if isinstance(value, float):
        return np.array([value], f"f{size}").view(dtype)
    if dtype == np.int64 and 1 << 31 <= value < 1 << 32:  # a signed literal is sign-extended
        value -= 1 << 32
    return np.array([value % (1 << 8 * size)], f"u{size}").view(dtype)
