"""Packs `Params` by the manifest's layout. kernels/common/params.h explains the fields."""

import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from wavepair.paths.hip.manifest import CodeObject, Kernel
from wavepair.paths.hip.runtime import Launch

# A value is a number, an Address, or the fields of a nested struct.
Fields = Mapping[str, Any]


class Address(NamedTuple):
    """Stands for a pointer, which is known only when the plan runs."""

    tensor: int  # a place in the list that `Template.bind` is given
    offset: int = 0  # bytes


class Template:
    """A launch with its argument packed, all but the pointers."""

    def __init__(self, kernel: Kernel, workgroups: int, fields: Fields, writes: set[int]) -> None:
        self._fixed = kernel.code_object.path, kernel.name, workgroups, kernel.threads
        self._role, layout = kernel.role, kernel.code_object.params
        packed = bytearray(kernel.code_object.params_bytes)
        self._pointers = []
        for name, value in _flattened(fields):
            offset, code = layout[name]
            if type(value) is Address:
                self._pointers.append((offset // 8, *value))
            else:
                struct.pack_into(code, packed, offset, value)
        self._words = array("Q", packed)
        used = {tensor for _, tensor, _ in self._pointers}
        self._reads, self._writes = sorted(used - writes), sorted(used & writes)

    def bind(self, tensors: Sequence[Any]) -> Launch:
        words = self._words[:]  # threads share the template
        for word, tensor, offset in self._pointers:
            words[word] = tensors[tensor].data_ptr() + offset
        reads, writes = [tensors[n] for n in self._reads], [tensors[n] for n in self._writes]
        return Launch(*self._fixed, words.tobytes(), reads, writes, self._role)


def unpack(code_object: CodeObject, packed: bytes) -> dict[str, Any]:
    """Nested fields have names such as q.base."""
    fields = code_object.params.items()
    return {name: struct.unpack_from(code, packed, offset)[0] for name, (offset, code) in fields}


def fast_divmod(value: int) -> Fields:
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": -(-(1 << 31 + shift) // value), "shift": shift}


def tensor(base: Address, strides: Sequence[int], rows: int, row_bytes: int) -> Fields:
    """`strides` are as `byte_strides` gives them."""
    batch, row, head = strides
    return {
        "base": base,
        "batch_stride": batch,
        "head_stride": head,
        "row_stride": row,
        "rows": rows,
        "row_bytes": row_bytes,
    }


def byte_strides(x: Tensor) -> list[int]:
    """Of batch, row and head. An axis of size 1 may carry any stride, so it is given a row's."""
    item, (*sizes, channels) = x.element_size(), x.shape
    axes = zip(sizes, x.stride(), strict=False)
    strides = [item * (stride if size > 1 else channels) for size, stride in axes]
    return strides if len(sizes) == 3 else [0, *strides]


def _flattened(fields: Fields, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if type(value) is dict:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
