"""How soon a gfx950 matrix instruction's inputs are overwritten: in snippets, AITER's and ours."""

from functools import cache
from pathlib import Path

import pytest

import aiter_binaries
import cdnasim
import wavepair
from cdnasim.checks.overwrites import overwrites
from cdnasim.instruction import Unit
from tests.support.assembly import from_snippets

PROVEN = 4  # the fewest wait states that any of AITER's attention binaries leaves an ALU
MFMA = "v_mfma_scale_f32_32x32x64_f8f6f4 v[32:47], v[8:15], v[16:23], v[32:47], v2, v3"
SPARSE = "v_smfmac_f32_16x16x128_fp8_fp8 v[32:35], v[8:11], v[16:23], v2"
SNIPPETS = {
    f"{MFMA}; v_mov_b32 v15, 0": [(0, "A")],
    f"{MFMA}; s_nop 2; v_mov_b32 v16, 0; v_mov_b32 v3, 0": [(3, "B"), (4, "scale")],
    f"{MFMA}; ds_read_b32 v8, v0": [(0, "A")],
    f"{MFMA}; v_mfma_f32_16x16x32_bf16 v[16:19], v[48:51], v[48:51], 0": [(0, "B")],
    f"{MFMA}; v_permlane32_swap_b32 v4, v2": [(0, "scale")],
    f"{SPARSE}; v_mov_b32 v2, 0": [(0, "index")],
    f"{MFMA}; s_cbranch_scc0 1f; s_nop 5; 1: v_mov_b32 v8, 0": [(1, "A")],
    f"{MFMA}; s_cbranch_scc0 1f; v_mov_b32 v8, 0; 1:": [(1, "A")],
    f"1: v_mov_b32 v8, 0; s_nop 7; {MFMA}; s_cbranch_scc0 1b": [(1, "A")],
    f"{MFMA}; s_branch 1f; v_mov_b32 v8, 0; 1:": [],
    f"{MFMA}; s_nop 7; v_mov_b32 v8, 0": [],
    f"{MFMA}; v_mov_b32 v4, v8; ds_write_b32 v0, v16; s_mov_b32 s8, 0": [],
}
JUMP = f"{MFMA}; s_setpc_b64 s[8:9]"


@cache
def kernels():
    return from_snippets({body: body for body in (*SNIPPETS, JUMP)}, "gfx950")


def by_an_alu(paths, within):
    """A load's data comes dozens of cycles after it issues, and AITER leaves loads no gap."""
    codes = [code for code in map(cdnasim.CodeObject, paths) if code.arch == "gfx950"]
    assert codes
    return [
        f"{kernel.name}: {each.operand} of {each.matrix} by {each.writer}"
        for code in codes
        for kernel in code.kernels.values()
        for each in overwrites(kernel, within)
        if each.writer.unit in (Unit.VALU, Unit.MATRIX)
    ]


@pytest.mark.parametrize("body", SNIPPETS)
def test_the_shortest_path_counts(body):
    assert [each[:2] for each in overwrites(kernels()[body], within=8)] == SNIPPETS[body]


def test_a_computed_jump_is_refused():
    with pytest.raises(cdnasim.UnknownInstruction, match="s_setpc"):
        overwrites(kernels()[JUMP], within=8)


@pytest.mark.slow
def test_what_aiter_proves():
    closest = aiter_binaries.find("gfx950/fmha_v4_fwd/fwd_hd128_i8fp8.co")
    if not closest:
        pytest.skip("AITER's wheel has no 8-bit binary; set AITER_DIR to a checkout")
    assert by_an_alu(aiter_binaries.attention_binaries("gfx950"), PROVEN) == []
    assert by_an_alu([closest], PROVEN + 1)


def test_our_gfx950_kernels_stay_within_it():
    folder = Path(wavepair.__file__).with_name("code_objects")
    assert by_an_alu(folder.glob("gfx950-*.hsaco"), PROVEN) == []
