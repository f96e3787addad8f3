"""What each job of one of our launches does, from the kernels' own schedule code."""

import struct
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cdnasim
from toolchain import build, compiler
from wavepair.memory import span_bytes
from wavepair.paths.hip.plan import Launch


class Work(NamedTuple):
    """As in jobs.hip."""

    sequence: int
    head: int
    kv_head: int
    first_query: int
    queries: int  # 0 or less for a spare tile
    is_split: int
    first_block: int
    end_block: int
    tile_blocks: int


def of(launch: Launch, count: int, arch: str, tile_rows: int, block_keys: int) -> list[Work]:
    work = np.zeros((count, len(Work._fields)), np.int32)
    arrays = [cdnasim.Buffer.of(x) for x in (work, np.frombuffer(launch.arguments, np.uint8))]
    pointers = struct.pack("<2Q", *(array.address for array in arrays))
    tensors = [cdnasim.Buffer(x.data_ptr(), span_bytes(x), False) for x in launch.reads]
    cdnasim.launch(_lister(arch, tile_rows, block_keys), pointers, [count], [1], arrays + tensors)
    return [Work(*row) for row in work.tolist()]


@cache
def _lister(arch: str, tile_rows: int, block_keys: int) -> cdnasim.Kernel:
    sizes = f"-DTILE_ROWS={tile_rows}", f"-DBLOCK_KEYS={block_keys}"
    flags = (*compiler.KERNEL_FLAGS, f"-I{build.KERNELS}", *sizes)
    assembly = compiler.compile_hip(Path(__file__).with_suffix(".hip"), arch, flags)
    return cdnasim.CodeObject(compiler.assemble(assembly, arch)).kernel()
