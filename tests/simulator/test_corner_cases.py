"""Behaviour that compiled C does not reach. Each expected value is worked out from the manuals."""

from functools import cache

import numpy as np
import pytest

from tests.support.assembly import from_snippets, run

ONE, TWO, INF, MINUS_ZERO = 0x3F800000, 0x40000000, 0x7F800000, 0x80000000
QUIET_NAN, SIGNALLING_NAN = 0x7FC00001, 0x7F800001
OLD = 0xAAAABBBB
SCC = "s_cselect_b32 s23, 1, 0; v_mov_b32 v4, s23"
RESULT = "v_mov_b32 v4, s23"
STORE = "s_mov_b64 s[16:17], s[8:9]; s_mov_b32 s18, 4; s_mov_b32 s19, 0x20000; buffer_store"
FIRST, WAIT = "off, s[16:19], 0", "s_waitcnt 0"
MODES = {
    "clang": {},
    "aiter": {"ieee_mode": 0, "dx10_clamp": 0, "float_denorm_mode_32": 0},
    "saturating": {"fp16_overflow": 1},
    "gfx950": {"arch": "gfx950"},
}
OVERFLOW_MODE = "hwreg(HW_REG_MODE, 23, 1)"
SATURATE = f"s_setreg_imm32_b32 {OVERFLOW_MODE}, 1"
HUGE, LARGEST = 0x7F000000, 0x7F7FFFFF
# Every element of A and B is a half of v1, and C is v2.
MFMA = (
    "v_mov_b32 v6, v1; v_mov_b32 v7, v1; v_mov_b32 v8, v2; s_nop 1;"
    "v_mfma_f32_16x16x16_bf16 v[8:11], v[6:7], v[6:7], v[8:11]; s_nop 7; v_mov_b32 v4, v8"
)

# The code, its inputs in v1-v3 and s20-s22, what lane 0 leaves in v4 (at first OLD), and the mode.
CASES = [
    ("v_max_f32 v4, v1, v2", [MINUS_ZERO, 0], 0),
    ("v_max_f32 v4, v1, v2", [0, MINUS_ZERO], 0),
    ("v_min_f32 v4, v1, v2", [0, MINUS_ZERO], MINUS_ZERO),
    ("v_min_f32 v4, v1, v2", [MINUS_ZERO, 0], MINUS_ZERO),
    ("v_max_f32 v4, v1, v2", [ONE, SIGNALLING_NAN], QUIET_NAN),
    ("v_max_f32 v4, v1, v2", [ONE, SIGNALLING_NAN], ONE, "aiter"),
    ("v_max3_f32 v4, v1, v2, v3", [QUIET_NAN, ONE, QUIET_NAN], ONE),
    ("v_med3_f32 v4, v1, v2, v3", [TWO, QUIET_NAN, ONE], ONE),
    ("v_add_f32_e64 v4, v1, v1 clamp", [QUIET_NAN], 0),
    ("v_add_f32_e64 v4, v1, v1 clamp", [QUIET_NAN], QUIET_NAN, "aiter"),
    ("v_add_f32 v4, v1, v1", [3], 6),
    ("v_add_f32 v4, v1, v1", [0x00400000], 0, "aiter"),
    ("v_mul_f32 v4, -0.5, v1", [0x00800000], MINUS_ZERO, "aiter"),
    ("v_exp_f32 v4, v1", [0xC3020000], 0),  # 2^-130 is a denormal
    ("v_rcp_f32 v4, v1", [0x00400000], INF),
    # (1 + 2^-23)(2^-24 - 2^-47) + (1 + 2^-23) is a tie only once it is rounded to float64.
    ("v_fma_f32 v4, v1, v2, v3", [ONE + 1, 0x337FFFFE, ONE + 1], ONE + 1),
    ("v_fmamk_f32 v4, v1, 0x41200000, v2", [TWO, ONE], 0x41A80000),
    ("v_fmaak_f32 v4, v1, v2, 0x41200000", [TWO, ONE], 0x41400000),
    ("v_mov_b32 v4, 0.15915494", [], 0x3E22F983),
    ("v_frexp_mant_f32 v4, v1", [0x41400000], 0x3F400000),
    ("v_frexp_exp_i32_f32 v4, v1", [0x41400000], 4),
    ("v_cvt_u32_f32 v4, -1.0", [], 0),
    ("v_cvt_i32_f32 v4, v1", [INF], 0x7FFFFFFF),
    ("v_cvt_i32_f32 v4, v1", [QUIET_NAN], 0),
    ("v_cvt_pkrtz_f16_f32 v4, v1, v2", [0xBF801FFF, 0x7F000000], 0x7BFFBC00),
    ("v_cvt_pk_fp8_f32 v4, v1, v2", [INF, ONE], 0xAAAA4080),
    ("v_cvt_pk_fp8_f32 v4, v1, v2 op_sel:[0,0,1]", [INF, QUIET_NAN], 0x807FBBBB, "saturating"),
    (f"{SATURATE}; v_cvt_pk_fp8_f32 v4, v1, v2", [INF, HUGE | MINUS_ZERO], 0xAAAAFF7F),
    (f"{SATURATE}; v_cvt_pk_fp8_f32 v4, v1, v2", [INF, QUIET_NAN], 0xAAAA7F7E, "gfx950"),
    (f"s_setreg_b32 {OVERFLOW_MODE}, s20; v_cvt_f16_f32 v4, v2", [1, HUGE], 0x7BFF),
    (f"s_setreg_b32 {OVERFLOW_MODE}, s20; v_cvt_f16_f32 v4, v2", [2, HUGE], 0x7C00, "saturating"),
    ("v_cvt_f16_f32 v4, v1", [HUGE | MINUS_ZERO], 0xFBFF, "saturating"),
    ("v_cvt_f16_f32 v4, v1", [INF], 0x7C00, "saturating"),
    ("v_add_f16 v4, v1, v1", [0x7BFF], 0x7BFF, "saturating"),
    ("v_pk_mul_f16 v4, v1, v1", [0x7C007000], 0x7C007BFF, "saturating"),
    ("v_fma_f16 v4, v1, v1, v1", [0x7000], 0xAAAA7BFF, "saturating"),
    ("v_fma_mixlo_f16 v4, v1, v1, v1", [HUGE], 0xAAAA7BFF, "saturating"),
    ("v_mul_f32 v4, v1, v1", [HUGE], INF, "saturating"),
    ("v_cvt_pk_f16_f32 v4, v1, v2", [HUGE, INF], 0x7C007C00, "gfx950"),
    (f"{SATURATE}; v_cvt_pk_f16_f32 v4, v1, v2", [HUGE, INF], 0x7C007BFF, "gfx950"),
    (MFMA, [0x7F007F00, 0], INF),
    (MFMA, [0x7F007F00, 0], LARGEST, "saturating"),
    (MFMA, [0x5E005E00, LARGEST], LARGEST, "saturating"),
    (MFMA, [0x7F807F80, 0], INF, "saturating"),
    (MFMA, [0x3F803F80, ONE], 0x41880000, "saturating"),
    # The bytes are 1, 2, -4 and 0.5 in E4M3, and only the scale's exponent counts.
    ("v_cvt_scalef32_pk_f32_fp8 v[4:5], v1, 1.0", [0x30C84038], ONE, "gfx950"),
    ("v_cvt_scalef32_pk_f32_fp8 v[6:7], v1, v2 op_sel:[1,0,0]; v_mov_b32 v4, v7",
     [0x30C84038, 0xC0E00000], TWO, "gfx950"),
    ("v_cvt_scalef32_pk_bf16_fp8 v4, v1, 0.5 op_sel:[1,0,0]", [0x30C84038], 0x3E80C000, "gfx950"),
    ("v_cvt_scalef32_pk_f16_fp8 v4, v1, 2.0", [0x30C84038], 0x44004000, "gfx950"),
    ("v_cvt_scalef32_pk_f16_bf8 v4, v1, 1.0", [0x30C84038], 0x40003800, "gfx950"),
    ("v_add_u16 v4, v1, v2", [0x1FFFF, 3], 2),
    ("v_mad_u16 v4, v1, v2, v3 op_sel:[1,0,0,0]", [0x30000, 5, 1], 0xAAAA0010),
    ("v_fma_f16 v4, v1, 2.0, v1 op_sel:[0,0,0,1]", [0x3C00], 0x4200BBBB),
    ("v_fma_mixhi_f16 v4, v1, v2, v2 op_sel:[1,0,0] op_sel_hi:[1,0,0]", [TWO, ONE], 0x4200BBBB),
    ("v_mov_b32_sdwa v4, sext(v1) dst_sel:WORD_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_1",
     [0x8000], 0xFF80BBBB),
    ("v_perm_b32 v4, v1, v2, v3", [0x80112233, 0x44557766, 0x0B080C0D], 0xFF0000FF),
    ("v_perm_b32 v4, v1, v2, v3", [0x80112233, 0x44557766, 0x00070104], 0x66807733),
    ("v_alignbyte_b32 v4, v1, v2, 5", [0x11223344, 0x55667788], 0x44556677),
    ("v_bfe_i32 v4, v1, 28, 8", [0x90000000], 0xFFFFFFF9),
    ("v_bfe_u32 v4, v1, 4, 32", [0xFFFFFFFF], 0),
    ("v_ffbh_i32 v4, v1", [0xFFFF0000], 16),
    ("v_lshl_add_u64 v[4:5], v[2:3], 5, 0", [0, 3, 0], 3),
    ("v_mad_u64_u32 v[6:7], vcc, v1, v1, -1; s_nop 1; v_mov_b32 v4, vcc_lo", [1], 0xFFFFFFFF),
    ("s_mov_b64 exec, 5; v_cmp_eq_u32 vcc, v1, v1; s_nop 1; v_mov_b32 v4, vcc_lo", [], 5),
    ("v_cmpx_gt_u32 vcc, 3, v0; s_nop 1; v_mov_b32 v4, exec_lo", [], 7),
    ("v_add_lshl_u32 v4, v1, v2, 33", [1, 2], 6),
    ("v_bfm_b32 v4, 4, 8", [], 0xF00),
    ("v_mul_hi_u32_u24 v4, v1, v1", [0xFF800000], 0x4000),
    ("v_min3_f32 v4, v1, v2, v3", [TWO, QUIET_NAN, ONE], ONE),
    ("v_subrev_f32 v4, v1, v2", [ONE, TWO], ONE),
    ("v_fma_mixlo_f16 v4, -v1, v2, v2", [TWO, ONE], 0xAAAABC00),
    ("v_pk_sub_i16 v4, v1, v2 op_sel:[1,0] op_sel_hi:[0,1]", [0x50001, 0x20003], 0xFFFF0002),
    (f"{STORE}_short_d16_hi v1, {FIRST}; buffer_load_sbyte v4, {FIRST} offset:1; {WAIT}",
     [0x80001111], 0xFFFFFF80),
    (f"{STORE}_byte v1, {FIRST}; buffer_load_ushort v4, {FIRST}; {WAIT}", [0x1FF], 0xFF),
    (f"{STORE}_dword v1, {FIRST}; s_mov_b32 s19, 0; buffer_load_dword v4, {FIRST}; {WAIT}", [1], 0),
    ("v_swap_b32 v4, v1", [9], 9),
    ("s_mov_b64 exec, 2; v_writelane_b32 v4, s20, 64; s_mov_b64 exec, 1", [9], 9),
    ("ds_write2_b32 v1, v2, v3; ds_read_b32 v4, v1; s_waitcnt 0", [0, 5, 6], 5),
    ("ds_write_b16_d16_hi v1, v2; ds_read_i16 v4, v1; s_waitcnt 0", [0, 0x8001FFFF], 0xFFFF8001),
    (f"s_add_i32 s23, s20, 1; {SCC}", [0x7FFFFFFF], 1),
    (f"s_add_u32 s23, s20, 1; {SCC}", [0x7FFFFFFF], 0),
    (f"s_lshl2_add_u32 s23, s20, 0; {SCC}", [0x40000000], 1),
    (f"s_max_i32 s23, s20, s20; {SCC}", [3], 1),
    (f"s_cmp_eq_u32 0, 0; s_mul_i32 s23, 0, 0; {SCC}", [], 1),
    (f"s_cmpk_eq_i32 s20, 0xffff; {SCC}", [0xFFFFFFFF], 1),
    (f"s_cmpk_eq_u32 s20, 0xffff; {SCC}", [0xFFFFFFFF], 0),
    (f"s_absdiff_i32 s23, s20, 1; {RESULT}", [0x80000000], 0x7FFFFFFF),
    (f"s_flbit_i32 s23, s20; {RESULT}", [0xFFFFFFFF], 0xFFFFFFFF),
    (f"s_bfe_i64 s[22:23], s[20:21], 0x80020; {RESULT}", [0, 0x80], 0xFFFFFFFF),
    (f"s_bfe_u64 s[22:23], s[20:21], 0x240008; {RESULT}", [0, 0xABCD], 0xB),
    (f"s_flbit_i32_i64 s23, s[20:21]; {RESULT}", [1, 0], 63),
    (f"s_mov_b32 s23, 3; s_mulk_i32 s23, 0xfffe; s_bitset0_b32 s23, 1; {RESULT}", [], 0xFFFFFFF8),
    (f"s_pack_lh_b32_b16 s23, s20, s21; {RESULT}", [0x11112222, 0x33334444], 0x33332222),
    (f"s_pack_hh_b32_b16 s23, s20, s21; {RESULT}", [0x11112222, 0x33334444], 0x33331111),
    (f"s_bfm_b64 s[22:23], 8, 28; {RESULT}", [], 15),
    (f"s_mov_b64 s[22:23], 0x80000000; {RESULT}", [], 0),
    (f"s_mov_b64 s[22:23], -16; {RESULT}", [], 0xFFFFFFFF),
    ("s_mov_b64 exec, 6; s_andn2_saveexec_b64 s[22:23], 3; v_mov_b32 v4, exec_lo", [], 1),
]  # fmt: skip
CASES = [(*case, "clang")[:4] for case in CASES]


@cache
def kernels(mode):
    setup = "".join(f"s_mov_b32 s2{n}, s1{n}; v_mov_b32 v{n + 1}, s1{n};" for n in range(3))
    store = "s_mov_b64 exec, 1; v_mov_b32 v9, 0; global_store_dword v9, v4, s[8:9]"
    codes = [code for code, *_, its_mode in CASES if its_mode == mode]
    bodies = {code: f"{setup} v_mov_b32 v4, {OLD}; {code}; {store}" for code in codes}
    return from_snippets(bodies, **MODES[mode])


@pytest.mark.parametrize(("code", "inputs", "expected", "mode"), CASES)
def test_corner_case(code, inputs, expected, mode):
    out = np.zeros(1, np.uint32)
    run(kernels(mode)[code], out, *np.uint32([*inputs, *[0] * (6 - len(inputs))]))
    assert hex(out[0]) == hex(expected)
