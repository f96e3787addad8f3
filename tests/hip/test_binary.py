"""The shipped code objects and the flags that build them."""

import ctypes
import re

import numpy as np
import pytest

from tests.support import assembly, layouts
from toolchain.build import KERNELS
from toolchain.compiler import KERNEL_FLAGS
from wavepair.paths.hip import arguments, catalog, simulated

CODE_OBJECTS = sorted(catalog.kernels()[0].path.parent.glob("*.hsaco"))


def test_every_listed_code_object_is_built():
    assert {kernel.path for kernel in catalog.kernels()} <= set(CODE_OBJECTS)


@pytest.mark.parametrize("path", CODE_OBJECTS, ids=lambda path: path.stem)
def test_no_kernel_spills(path):
    fields = ".vgpr_spill_count", ".sgpr_spill_count", ".private_segment_fixed_size"
    for name, kernel in simulated.load(path).kernels.items():
        assert [kernel.metadata[field] for field in fields] == [0, 0, 0], name
        assert kernel.vector_registers <= 256, "two waves must fit on a SIMD"


def test_the_gfx942_kernels_use_the_small_matrix_instruction_and_no_packed_fp32():
    for name, kernel in simulated.load(catalog.kernels()[0].path).kernels.items():
        opcodes = {instruction.opcode for instruction in kernel.instructions()}
        special = {opcode for opcode in opcodes if opcode.startswith(("v_mfma", "v_pk_"))}
        assert special == (set() if "merge" in name else {"v_mfma_f32_16x16x16_bf16"})


def test_inline_asm_lives_in_one_folder():
    users = [path for path in KERNELS.glob("*/*") if re.search(r"\basm\b.*\(", path.read_text())]
    assert {path.parent.name for path in users} == {"isa"}


def test_the_python_arguments_have_the_layout_of_the_header():
    size = layouts.compiled_size(arguments.Params, "common/params.h")
    assert size == ctypes.sizeof(arguments.Params)


_SPECIAL_VALUES = """
KERNEL special(float* x, int masked) {
  const float score = masked ? -__builtin_inff() : x[0];
  x[2] = score == -__builtin_inff();
  x[3] = x[1] != x[1];
}
"""


@pytest.mark.parametrize(("extra", "survive"), [((), True), (("-ffast-math", "-w"), False)])
def test_minus_infinity_and_nan_survive_the_math_flags(extra, survive):
    """-ffast-math is there to show that this test can fail."""
    kernel = assembly.from_hip(_SPECIAL_VALUES, flags=(*KERNEL_FLAGS, *extra))["special"]
    x = np.array([1, np.nan, 9, 9], np.float32)
    assembly.run(kernel, x, np.int32(1))
    assert (x[2:].tolist() == [1, 1]) == survive
