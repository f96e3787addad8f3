"""Each dependency is caught one wait state short, and passes at the manuals' distance."""

from functools import cache

import numpy as np
import pytest

from cdnasim import Check, MissingWaitState
from tests.support.assembly import from_snippets, run

# s[16:19] is a buffer over the argument, and v1 and s20 are offsets into it.
SETUP = """
s_mov_b64 s[16:17], s[8:9]; s_movk_i32 s18, 1024; s_mov_b32 s19, 0x20000; s_mov_b32 s20, 0
s_mov_b32 m0, 0; v_mov_b32 v1, 0; s_nop 15
"""

MFMA4 = "v_mfma_f32_16x16x16_bf16 v[16:19], v[2:3], v[4:5], v[32:35]"
MFMA8 = "v_mfma_f32_32x32x8_bf16 v[16:31], v[2:3], v[4:5], v[32:47]"
MFMA16 = "v_mfma_f32_32x32x64_f8f6f4 v[16:31], v[48:55], v[56:63], v[32:47]"
WIDE_STORE = "global_store_dwordx4 v1, v[4:7], s[8:9]"
NEW_EXEC = "v_cmpx_eq_u32 vcc, v0, v0"
NEW_SCALAR = "v_readfirstlane_b32 s20, v1"
DPP = "v_mov_b32_dpp v3, v2 row_mirror"
LOAD_TO_LDS = "buffer_load_dword v1, s[16:19], 0 offen lds"
DOT = "v_dot2c_f32_f16 v2, v3, v4"
FP6 = "v_mfma_f32_32x32x64_f8f6f4 v[16:31], v[48:53], v[56:59], v[32:47] cbsz:2 blgp:4"
SWAP = "v_permlane32_swap_b32 v2, v3"
OVERFLOW_MODE = "hwreg(HW_REG_MODE, 23, 1)"

# The first instruction, the second, and the wait states on gfx942 and gfx950 (None: no such pair).
RULES = [
    (MFMA4, "v_mov_b32 v6, v19", 7, 8),
    (MFMA8, "v_mov_b32 v6, v16", 11, 12),
    (MFMA16, "v_mov_b32 v6, v31", None, 20),
    ("v_mfma_f32_32x32x16_bf16 v[16:31], v[4:7], v[8:11], 0", "v_mov_b32 v6, v16", None, 12),
    ("v_mfma_f32_16x16x32_fp8_fp8 a[0:3], v[2:3], v[4:5], 0", "v_accvgpr_read_b32 v6, a3", 7, 8),
    (MFMA8, "v_mov_b32 v20, 0", 11, 12),
    (MFMA8, "ds_write_b32 v1, v20", 11, 12),
    (MFMA8, "global_store_dword v1, v20, s[8:9]", 11, 12),
    (MFMA8, "v_mfma_f32_16x16x16_bf16 v[8:11], v[16:17], v[4:5], 0", 11, 12),
    (MFMA4, "v_mfma_f32_16x16x16_bf16 v[8:11], v[2:3], v[18:19], v[16:19]", 7, 8),
    (MFMA8, "v_mfma_f32_16x16x16_bf16 v[8:11], v[2:3], v[4:5], v[16:19]", 9, 10),
    (MFMA4, "v_mfma_f32_16x16x16_bf16 v[8:11], v[2:3], v[4:5], v[18:21]", 5, 6),
    (MFMA8, "v_mfma_f32_32x32x8_bf16 v[16:31], v[2:3], v[4:5], v[16:31]", 0, 0),
    (MFMA8, "v_mfma_f32_32x32x8_f16 v[16:31], v[2:3], v[4:5], v[16:31]", 0, 10),
    (MFMA4, "v_mov_b32 v32, 0", 3, 3),
    (MFMA8, "v_mov_b32 v47, 0", 7, 7),
    (MFMA16, "v_mov_b32 v47, 0", None, 15),
    (MFMA8, "v_mov_b32 v2, v32", 0, 0),
    ("v_mov_b32 v5, 0", MFMA8, 2, 2),
    ("v_mov_b32 v40, 0", MFMA8, 2, 2),
    ("v_mov_b32 v2, 0", DPP, 2, 2),
    ("v_mov_b32 v2, 0", SWAP, None, 2),
    ("v_mov_b32 v3, 0", "v_permlane16_swap_b32 v2, v3", None, 2),
    (SWAP, SWAP, None, 2),
    ("v_mov_b32 v2, 0", "v_readlane_b32 s21, v2, 3", 1, 1),
    ("v_mov_b32 v2, 0", "v_readfirstlane_b32 s21, v2", 1, 1),
    ("v_exp_f32 v2, v3", "v_add_f32 v4, v2, v2", 1, 1),
    ("v_rcp_f32 v2, v3", "v_fmac_f32 v2, v3, v3", 1, 1),
    ("v_exp_f32 v2, v3", "v_log_f32 v4, v2", 0, 0),
    ("v_mov_b32_sdwa v2, v3 dst_sel:WORD_1", "v_mov_b32 v4, v2", 1, 1),
    ("v_cvt_pk_fp8_f32 v2, v3, v4 op_sel:[0,0,1]", "v_cvt_pk_fp8_f32 v2, v3, v4", 1, 1),
    ("v_fma_mixhi_f16 v2, v3, v3, v3", "v_mov_b32 v4, v2", 1, 1),
    ("v_fma_mix_f32 v2, v3, v3, v3 op_sel:[0,0,1] op_sel_hi:[0,0,1]", "v_mov_b32 v4, v2", 0, 0),
    (NEW_EXEC, DPP, 5, 5),
    (NEW_EXEC, MFMA8, 4, 4),
    (NEW_EXEC, SWAP, None, 4),
    (NEW_EXEC, NEW_SCALAR, 4, 4),
    (NEW_EXEC, "v_writelane_b32 v2, s20, 0", 4, 4),
    (NEW_EXEC, "v_mov_b32 v2, exec_lo", 2, 2),
    (NEW_EXEC, "v_mov_b32 v2, v3", 0, 0),
    (NEW_SCALAR, "buffer_load_dword v2, v1, s[16:19], s20 offen", 5, 5),
    ("v_readfirstlane_b32 s18, v1", "buffer_store_dword v2, v1, s[16:19], 0 offen", 5, 5),
    (NEW_SCALAR, "v_readlane_b32 s21, v2, s20", 4, 4),
    (NEW_SCALAR, "v_writelane_b32 v2, 7, s20", 4, 4),
    (NEW_SCALAR, "v_add_u32 v2, s20, v3", 2, 2),
    (NEW_SCALAR, "s_add_u32 s21, s20, 1", 0, 0),
    ("v_cmp_eq_u32 vcc, v2, v3", "v_div_fmas_f32 v4, v2, v2, v2", 4, 4),
    ("v_div_scale_f32 v2, vcc, v3, v3, v3", "v_div_fmas_f32 v4, v3, v3, v3", 4, 4),
    ("v_cmp_eq_u32 vcc, v2, v3", "v_cndmask_b32 v4, v2, v3, vcc", 0, 0),
    ("v_add_co_u32 v2, vcc, v3, v3", "v_addc_co_u32 v4, vcc, v3, v3, vcc", 0, 0),
    (WIDE_STORE, "v_mov_b32 v7, 0", 2, 2),
    (WIDE_STORE, "ds_read_b32 v7, v1", 1, 1),
    ("buffer_store_dwordx3 v[4:6], v1, s[16:19], 0 offen", "v_mov_b32 v4, 0", 2, 2),
    ("buffer_store_dwordx4 v[4:7], v1, s[16:19], s20 offen", "v_mov_b32 v4, 0", 1, 1),
    ("global_store_dwordx2 v1, v[4:5], s[8:9]", "v_mov_b32 v4, 0", 0, 0),
    ("s_mov_b32 m0, 4", "global_load_lds_dword v1, s[8:9]", 1, 1),
    ("s_mov_b32 m0, 4", LOAD_TO_LDS, 1, 1),
    (f"s_setreg_imm32_b32 {OVERFLOW_MODE}, 1", f"s_setreg_b32 {OVERFLOW_MODE}, s20", 2, 2),
    (f"s_setreg_imm32_b32 {OVERFLOW_MODE}, 1", "v_cvt_pk_fp8_f32 v2, v3, v4", 0, 0),
    ("v_exp_f32 v2, v3", "v_cvt_scalef32_pk_fp8_f32 v2, v3, v4, 1.0 op_sel:[0,0,0,1]", None, 1),
    ("v_mfma_i32_16x16x32_i8 v[16:19], v[2:3], v[4:5], 0", "v_mov_b32 v6, v16", 7, 8),
    ("v_mfma_i32_32x32x32_i8 v[16:31], v[4:7], v[8:11], 0", "v_mov_b32 v6, v16", None, 12),
    (FP6, "v_mov_b32 v6, v16", None, 12),
    (FP6.replace("v[48:53]", "v[48:55]").replace(" cbsz:2", ""), "v_mov_b32 v6, v16", None, 20),
    (DOT, DOT, 0, 0),
    (DOT, "v_dot2c_f32_f16 v5, v2, v4", 3, 3),
    (DOT, "v_dot2_f32_f16 v5, v3, v4, v2", 3, 3),
    (DOT, "v_mov_b32 v2, 0", 3, 3),
    (DOT, "ds_write_b32 v1, v2", 3, 3),
    ("v_dot2c_f32_bf16 v2, v3, v4", MFMA8, None, 3),
    ("v_cvt_scalef32_pk_fp4_f32 v2, v1, v1, 1.0", "v_mov_b32 v4, v2", None, 1),
]
CASES = [
    (arch, first, second, needed)
    for first, second, *counts in RULES
    for arch, needed in zip(("gfx942", "gfx950"), counts, strict=True)
    if needed is not None
]

# What proven code gets away with, and for each the nearest thing that it is not known to.
OVER_A_BRANCH = f"{MFMA8}; s_nop 2; s_cbranch_execz 1f; 1: v_mov_b32 v6, "
SLACK = {
    ("gfx942", OVER_A_BRANCH + "v16"): OVER_A_BRANCH + "v31",
    ("gfx950", f"{SWAP}; s_nop 0; {SWAP}"): f"{SWAP}; {SWAP}",
    (
        "gfx942",
        f"s_mov_b32 m0, 4; {LOAD_TO_LDS}",
    ): "s_mov_b32 m0, 4; global_load_lds_dword v1, s[8:9]",
    ("gfx942", f"{WIDE_STORE}; ds_read_b32 v7, v1"): f"{WIDE_STORE}; s_nop 0; v_mov_b32 v7, 0",
}

HIDDEN = {
    "by a loop's back edge": "s_mov_b32 s21, 1; 1: v_mov_b32 v6, v16; s_sub_u32 s21, s21, 1;"
    f"{MFMA8}; s_cbranch_scc0 1b",
    "on the path of one wave": f"v_readfirstlane_b32 s21, v0; s_cmp_eq_u32 s21, 64; {MFMA8};"
    "s_cbranch_scc1 1f; s_nop 15; 1: v_mov_b32 v6, v16",
    "by a barrier": f"{MFMA8}; s_barrier; v_mov_b32 v6, v16",
    "by a no-op whose count has only four bits": f"{MFMA8}; s_nop 16; v_mov_b32 v6, v16",
}


def apart(first, second, states):
    gap = [f"s_nop {min(states - done, 16) - 1}" for done in range(0, states, 16)]
    return ";".join([first, *gap, second])


@cache
def kernels(arch):
    bodies = [*HIDDEN.values()]
    bodies += [x for (chip, body), worse in SLACK.items() if chip == arch for x in (body, worse)]
    for chip, first, second, needed in CASES:
        bodies += [apart(first, second, n) for n in (needed - 1, needed) if chip == arch]
    return from_snippets({body: SETUP + body for body in bodies}, arch)


def execute(arch, body, **options):
    return run(kernels(arch)[body], np.zeros(256, np.uint32), *[np.uint64(0)] * 3, **options)


@pytest.mark.parametrize(("arch", "first", "second", "needed"), CASES)
def test_rule(arch, first, second, needed):
    *_, planted, _ = execute(arch, apart(first, second, needed)).executed
    assert second.startswith(planted.opcode)
    if needed:
        short = apart(first, second, needed - 1)
        *_, culprit, _ = execute(arch, short, checks=Check.ALL & ~Check.WAIT_STATES).executed
        reason = f"needs {needed} wait states after `{first.split()[0]}.* and has {needed - 1}$"
        with pytest.raises(MissingWaitState, match=reason) as caught:
            execute(arch, short)
        assert caught.value.instruction is culprit
        assert culprit.text in str(caught.value)


@pytest.mark.parametrize(("arch", "body"), SLACK)
def test_slack_is_narrow_and_strict_allows_none(arch, body):
    execute(arch, body, checks=Check.ALL)
    with pytest.raises(MissingWaitState):
        execute(arch, body, checks=Check.STRICT)
    with pytest.raises(MissingWaitState):
        execute(arch, SLACK[arch, body], checks=Check.ALL)


@pytest.mark.parametrize("how", HIDDEN)
def test_a_hidden_dependency_is_found(how):
    with pytest.raises(MissingWaitState, match=r"v6, v16` at .*needs 11 wait states"):
        execute("gfx942", HIDDEN[how], block=[192])
