"""What a .hip file states with kernels/common/manifest.h, read from the compiler's LLVM IR.

The IR holds each `KernelInfo` as a list of integers. Its debug information names them, and gives
the layout of the kernels' argument.
"""

import re
from collections.abc import Iterator
from typing import Any

_Node = dict[str, str]
_STRUCT_CODES = {"unsigned int": "I", "unsigned long long": "Q", "int": "i", "float": "f"}


def of(ir: str) -> dict[str, Any]:
    """The manifest of one code object. `params` gives each field's offset and `struct` code."""
    infos = re.findall(r"^@info_(\w+) = .*KernelInfo\" \{(.*)\}", ir, re.MULTILINE)
    if not infos:
        return {"kernels": []}
    types = _Types(ir)
    params = types.aliased("KernelArgument")
    fields = types.elements(types.named("KernelInfo"))
    kernels = []
    for name, integers in infos:
        values = zip(fields, map(int, re.findall(r"\bi\d+ (-?\d+)", integers)), strict=True)
        kernels.append({"name": name} | {f["name"]: types.decode(f, n) for f, n in values})
    return {
        "kernels": kernels,
        "formats": {name: n for n, name in types.enumerators(types.named("Format")).items()},
        "params_bytes": int(params["size"]) // 8,
        "params": dict(types.layout(params)),
    }


class _Types:
    def __init__(self, ir: str) -> None:
        self._lists = dict(re.findall(r"^(!\d+) = !\{(.*)\}$", ir, re.MULTILINE))
        self._nodes: dict[str, _Node] = {
            number: {
                key: text.strip('"') for key, text in re.findall(r'(\w+): (".*?"|[^,]+)', body)
            }
            | {"kind": kind}
            for number, kind, body in re.findall(
                r"^(!\d+) = .*?!DI(\w+)\((.*)\)$", ir, re.MULTILINE
            )
        }

    def named(self, name: str) -> _Node:
        composites = (node for node in self._nodes.values() if node["kind"] == "CompositeType")
        return next(node for node in composites if node.get("name") == name)

    def aliased(self, name: str) -> _Node:
        alias = next(node for node in self._nodes.values() if node.get("name") == name)
        return self._nodes[alias["baseType"]]

    def elements(self, composite: _Node) -> list[_Node]:
        """Fields or enumerators."""
        nodes = (self._nodes[n] for n in self._lists[composite["elements"]].split(", "))
        return [node for node in nodes if node["kind"] != "Subprogram"]

    def enumerators(self, enum: _Node) -> dict[int, str]:
        """kNearestEven is spelled nearest_even."""
        return {
            int(node["value"]): re.sub(r"(?<!^)(?=[A-Z])", "_", node["name"][1:]).lower()
            for node in self.elements(enum)
        }

    def decode(self, field: _Node, number: int) -> Any:
        kind = self._nodes[field["baseType"]]
        if of_enum := re.fullmatch(r"SetOf<(?:\w+::)*(\w+)>", kind["name"]):
            members = self.enumerators(self.named(of_enum[1]))
            return [name for bit, name in members.items() if number >> bit & 1]
        if kind.get("tag") == "DW_TAG_enumeration_type":
            return self.enumerators(kind)[number]
        return bool(number) if kind["name"] == "bool" else number

    def layout(
        self, struct: _Node, prefix: str = "", start: int = 0
    ) -> Iterator[tuple[str, tuple[int, str]]]:
        """Nested fields have names such as q.base."""
        for field in self.elements(struct):
            name, offset = prefix + field["name"], start + int(field.get("offset", 0)) // 8
            kind = field
            while "baseType" in kind:  # through typedefs and enums
                kind = self._nodes[kind["baseType"]]
            if kind["kind"] == "BasicType":
                yield name, (offset, _STRUCT_CODES[kind["name"]])
            else:
                yield from self.layout(kind, f"{name}.", offset)
