"""What each job of one of our launches does, from the kernels' own schedule code."""

import struct
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cdnasim
from toolchain import build, compiler
from wavepair.core.memory import span_bytes
from wavepair.paths.hip.manifest import Kernel
from wavepair.paths.hip.runtime import Launch


class Work(NamedTuple):
    """One wave's, as in jobs.hip."""

    sequence: int
    head: int
    kv_head: int
    first_query: int
    queries: int  # 0 for a spare wave tile
    is_split: int
    first_block: int
    end_block: int
    blocks_seen: int


def of(launch: Launch, count: int, kernel: Kernel) -> list[list[Work]]:
    work = np.zeros((count, kernel.waves, len(Work._fields)), np.int32)
    arrays = [cdnasim.Buffer.of(x) for x in (work, np.frombuffer(launch.arguments, np.uint8))]
    pointers = struct.pack("<2Q", *(array.address for array in arrays))
    tensors = [cdnasim.Buffer(x.data_ptr(), span_bytes(x), False) for x in launch.reads]
    lister = _lister(kernel.code_object.arch, kernel.wave_rows, kernel.block_keys)
    cdnasim.launch(lister, pointers, [count], [kernel.waves], arrays + tensors)
    return [[Work(*row) for row in job] for job in work.tolist()]


@cache
def _lister(arch: str, wave_rows: int, block_keys: int) -> cdnasim.Kernel:
    sizes = f"-DWAVE_ROWS={wave_rows}", f"-DBLOCK_KEYS={block_keys}"
    flags = (*compiler.KERNEL_FLAGS, f"-I{build.KERNELS}", *sizes)
    assembly = compiler.compile_hip(Path(__file__).with_suffix(".hip"), arch, flags)
    return cdnasim.CodeObject(compiler.assemble(assembly, arch)).kernel()
