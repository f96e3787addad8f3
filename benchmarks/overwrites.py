"""The fewest wait states between a gfx950 matrix instruction and an overwrite of its inputs.

It reads the disassembly, along every path. Loads count where they issue.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import aiter_binaries
import cdnasim
import wavepair
from cdnasim.checks.overwrites import overwrites
from cdnasim.instruction import Unit

_HORIZON = 48
_OPERANDS = ("A", "B", "scale", "index")
_WRITERS = {Unit.VALU: "VALU", Unit.MATRIX: "MFMA", Unit.LDS: "load", Unit.VMEM: "load"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="code objects; by default, wavepair's")
    add("--aiter", action="store_true", help="AITER's attention binaries instead")
    add("--list", type=int, metavar="N", help="list the ALU's overwrites within N wait states")
    options = parser.parse_args()
    folder = Path(wavepair.__file__).with_name("code_objects")
    files = options.files or (
        aiter_binaries.attention_binaries("gfx950") if options.aiter else folder.rglob("*.hsaco")
    )
    for path in sorted(files):
        code = cdnasim.CodeObject(path)
        for kernel in code.kernels.values() if code.arch == "gfx950" else ():
            name = f"{path.parent.name}/{path.stem}" if options.aiter else kernel.name
            if options.list is None:
                print(f"{name:48}", ", ".join(_least(kernel)) or f"none within {_HORIZON}")
            else:
                for distance, operand, matrix, writer in overwrites(kernel, options.list):
                    if _WRITERS[writer.unit] != "load":
                        print(f"{name}: {operand} of {matrix}, after {distance}, by {writer}")


def _least(kernel: cdnasim.Kernel) -> Iterator[str]:
    least: dict[tuple[str, str], int] = {}
    for each in overwrites(kernel, _HORIZON):
        least.setdefault((_WRITERS[each.writer.unit], each.operand), each.wait_states)
    for writer in dict.fromkeys(_WRITERS.values()):
        if found := [f"{x} {least[writer, x]}" for x in _OPERANDS if (writer, x) in least]:
            yield f"by {writer}: {' '.join(found)}"


if __name__ == "__main__":
    main()
