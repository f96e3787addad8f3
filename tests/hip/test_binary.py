"""The shipped code objects and the flags that build them."""

import re

import numpy as np
import pytest

from cdnasim.instruction import Unit
from tests.hip.calls import each
from tests.support import assembly
from toolchain.build import KERNELS
from toolchain.compiler import KERNEL_FLAGS
from wavepair.paths.hip import manifest, simulated


def compiled(kernel):
    return simulated.load(kernel.code_object.path).kernel(kernel.name)


def test_the_manifest_lists_exactly_the_compiled_kernels():
    built = {
        (x, name) for x in manifest.FOLDER.glob("*.hsaco") for name in simulated.load(x).kernels
    }
    assert {(x.code_object.path, x.name) for x in manifest.kernels()} == built
    assert len({path for path, _ in built}) == len(list(KERNELS.glob("gfx*/*.hip")))


@each(manifest.kernels())
def test_the_manifest_agrees_with_the_code_object(kernel):
    metadata = compiled(kernel).metadata
    assert metadata[".max_flat_workgroup_size"] == kernel.threads
    assert metadata[".args"][0][".size"] == kernel.code_object.params_bytes


@each(manifest.kernels())
def test_no_kernel_spills(kernel):
    fields = ".vgpr_spill_count", ".sgpr_spill_count", ".private_segment_fixed_size"
    assert [compiled(kernel).metadata[field] for field in fields] == [0, 0, 0]
    if (kernel.role, kernel.head_dim) != ("quantize", 256):  # whose rotation holds four whole rows
        assert compiled(kernel).vector_registers <= 256, "two waves must fit on a SIMD"


@each(manifest.kernels())
def test_no_packed_instruction_stalls_the_matrix_pipe(kernel):
    assert [x.text for x in compiled(kernel).instructions() if x.opcode.startswith("v_pk_")] == []


@each(manifest.kernels("gfx942", "attention"))
def test_gfx942_uses_the_small_matrix_instruction(kernel):
    opcodes = {x.opcode for x in compiled(kernel).instructions() if x.unit is Unit.MATRIX}
    expected = {f"v_mfma_f32_16x16x16_{'f16' if kernel.qk == 'fp16' else 'bf16'}"}
    if kernel.pv == "fp8":
        expected = {"v_mfma_f32_16x16x32_fp8_fp8"}
        if not kernel.paged:  # it rotates 16-bit queries
            expected |= {"v_mfma_f32_16x16x16_bf16", "v_mfma_f32_16x16x16_f16"}
        if kernel.qk == "int8":
            expected.add("v_mfma_i32_16x16x32_i8")
    assert opcodes == expected


@each([x for x in manifest.kernels("gfx950") if x.role == "attention" or x.pv == "fp8"])
def test_no_wide_matrix_result_overlaps_an_operand(kernel):
    """The compiler allows that for the scaled instruction, on paths that no test may take."""
    products = [x for x in compiled(kernel).instructions() if x.unit is Unit.MATRIX]
    wide = [x for x in products if x.operands[0].count > 4]
    assert wide
    for instruction in wide:
        result, a, b, addend, *scales = (x.mask for x in instruction.operands)
        assert not any(result & x for x in (a, b, *scales)), instruction
        assert addend == result or not addend & result, instruction


def test_inline_asm_lives_in_one_folder():
    users = [path for path in KERNELS.glob("*/*") if re.search(r"\basm\b.*\(", path.read_text())]
    assert {path.parent.name for path in users} == {"isa"}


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
