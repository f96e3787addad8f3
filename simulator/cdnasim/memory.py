"""What a launch may address: its buffers in host memory, and each workgroup's LDS."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdnasim.faults import OutOfBounds

IDLE = -1  # the address of a lane that makes no access


class Access(NamedTuple):
    """What one instruction touched, for the checks and for observers."""

    space: str  # "global", "scalar" (global memory through the scalar cache) or "lds"
    addresses: NDArray[np.int64]  # [waves, lanes], in bytes; LDS addresses are the workgroup's own
    width: int  # bytes per lane
    is_write: bool
    data: NDArray[np.uint8] | None = None  # [waves, lanes, width], of a write to LDS
    is_atomic: bool = False  # such writes commute


@dataclass(frozen=True)
class Buffer:
    """A range of this process's memory. Its owner keeps it alive during the launch."""

    address: int
    size: int  # bytes
    writable: bool = True

    @classmethod
    def of(cls, array: NDArray, writable: bool = True) -> "Buffer":
        if not array.flags.c_contiguous:
            raise ValueError("Buffer.of needs a contiguous array")
        return cls(array.ctypes.data, array.nbytes, writable and array.flags.writeable)

    def items(self, width: int) -> NDArray:
        """A view whose element n is the `width` bytes that start at byte n."""
        return _windows((ctypes.c_uint8 * self.size).from_address(self.address), self.size, width)


class GlobalMemory:
    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._buffers = buffers

    def load(self, addresses: NDArray[np.int64], width: int) -> NDArray[np.uint8]:
        """Bytes as [*addresses.shape, width]. Idle lanes get zeros."""
        data = np.zeros(addresses.shape, f"V{width}")
        for buffer, lanes in self._locate(addresses, width, is_write=False):
            data[lanes] = buffer.items(width)[addresses[lanes] - buffer.address]
        return data[..., None].view(np.uint8)

    def store(self, addresses: NDArray[np.int64], data: NDArray[np.uint8]) -> None:
        width = data.shape[-1]
        for buffer, lanes in list(self._locate(addresses, width, is_write=True)):
            buffer.items(width)[addresses[lanes] - buffer.address] = _as_items(data)[lanes]

    def _locate(
        self, addresses: NDArray[np.int64], width: int, is_write: bool
    ) -> Iterator[tuple[Buffer, NDArray[np.bool_]]]:
        homeless = addresses != IDLE
        for buffer in self._buffers:
            if is_write and not buffer.writable:
                continue
            lanes = homeless & (addresses >= buffer.address)
            lanes &= addresses <= buffer.address + buffer.size - width
            if lanes.any():
                yield buffer, lanes
                homeless &= ~lanes
        if homeless.any():
            verb, which = ("writes", "writable ") if is_write else ("reads", "")
            where = f"{width} bytes at {int(addresses[homeless][0]):#x}"
            raise OutOfBounds(f"{verb} {where}, outside the launch's {which}buffers")


class Lds:
    """The LDS of several workgroups, laid end to end."""

    def __init__(self, workgroups: int, size: int, poison: int) -> None:
        self.size = size
        self._bytes = np.full(workgroups * size // 4 + 4, poison, np.uint32).view(np.uint8)

    def load(self, workgroups: NDArray, addresses: NDArray[np.int64], width: int) -> NDArray:
        """Bytes as [waves, lanes, width]. What idle lanes get is unspecified."""
        places = self._places(workgroups, addresses, width)
        return _windows(self._bytes, self._bytes.size, width)[places][..., None].view(np.uint8)

    def store(self, workgroups: NDArray, addresses: NDArray[np.int64], data: NDArray) -> None:
        width, busy = data.shape[-1], addresses != IDLE
        places = self._places(workgroups, addresses, width)
        _windows(self._bytes, self._bytes.size, width)[places[busy]] = _as_items(data)[busy]

    def add(self, workgroups: NDArray, addresses: NDArray[np.int64], words: NDArray) -> None:
        """Atomically, to aligned dwords."""
        places, busy = self._places(workgroups, addresses, 4), addresses != IDLE
        np.add.at(self._bytes.view(np.uint32), places[busy] // 4, words[busy])

    def _places(self, workgroups: NDArray, addresses: NDArray[np.int64], width: int) -> NDArray:
        """Idle lanes are sent to the start of their workgroup's LDS."""
        last = int(addresses.max())
        if last != IDLE and last + width > self.size:
            raise OutOfBounds(f"touches {width} bytes at {last:#x} of {self.size:#x} bytes of LDS")
        return np.maximum(addresses, 0) + workgroups[:, None] * self.size


def _windows(memory: Any, size: int, width: int) -> NDArray:
    return np.ndarray((size - width + 1,), f"V{width}", memory, strides=(1,))


def _as_items(data: NDArray[np.uint8]) -> NDArray:
    return np.ascontiguousarray(data).view(f"V{data.shape[-1]}")[..., 0]
