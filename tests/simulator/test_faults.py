"""A planted fault stops the launch at its instruction, and the repaired code runs.

In a snippet, `<wrong|right>` marks the two versions and `!` the instruction to be blamed.
"""

# One fault to a line reads best.
# ruff: noqa: E501

import re
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest

from cdnasim import (
    BarrierMismatch,
    Check,
    LdsRace,
    MissingWaitCount,
    OutOfBounds,
    UnknownInstruction,
)
from tests.support.assembly import from_snippets, run

# Two waves. v1 is a dword's offset for each thread, and v2 that of the same lane in the other wave.
# s20 is the wave, M0 its share of LDS, and s[16:19] a buffer over the first argument's 512 bytes.
SETUP = """
v_lshlrev_b32 v1, 2, v0; v_xor_b32 v2, 256, v1; v_readfirstlane_b32 s20, v0
s_lshl_b32 m0, s20, 2; s_lshr_b32 s20, s20, 6
s_mov_b64 s[16:17], s[8:9]; s_movk_i32 s18, 512; s_mov_b32 s19, 0x20000
"""
LOAD = "global_load_dword v3, v1, s[8:9]"
OTHER_LOAD = "global_load_dword v4, v1, s[8:9]"
BUFFER_LOAD = "buffer_load_dword v3, v1, s[16:19], 0 offen"
LOAD_TO_LDS = "buffer_load_dword v1, s[16:19], 0 offen lds"
SCALAR_LOAD = "s_load_dword s21, s[8:9], 0"
USE = "!v_mov_b32 v5, v3"
SYNC = "s_waitcnt lgkmcnt(0); s_barrier"
ONLY_WAVE_1 = "s_cmp_eq_u32 s20, 0; s_cbranch_scc1 1f"

WAIT_COUNTS = {
    "global load": f"{LOAD}; <s_nop 15|s_waitcnt vmcnt(0)>; {USE}",
    "buffer load": f"{BUFFER_LOAD}; <|s_waitcnt vmcnt(0)>; {USE}",
    "LDS read": f"ds_read_b32 v3, v1; <|s_waitcnt lgkmcnt(0)>; {USE}",
    "permute": f"ds_bpermute_b32 v3, v1, v0; <|s_waitcnt lgkmcnt(0)>; {USE}",
    "scalar load": f"{SCALAR_LOAD}; <|s_waitcnt lgkmcnt(0)>; !s_mov_b32 s22, s21",
    "wrong counter": f"{LOAD}; s_waitcnt <lgkmcnt|vmcnt>(0); {USE}",
    "count one too high": f"{LOAD}; {OTHER_LOAD}; s_waitcnt vmcnt(<2|1>); {USE}",
    "LDS count one too high": f"ds_read_b32 v3, v1; ds_write_b32 v1, v0; s_waitcnt lgkmcnt(<2|1>); {USE}",
    "stores count too": f"{LOAD}; <|global_store_dword v1, v0, s[8:9]>; s_waitcnt vmcnt(1); {USE}",
    "scalar loads return in any order": f"{SCALAR_LOAD}; s_load_dword s22, s[8:9], 0; s_waitcnt lgkmcnt(<1|0>); !s_mov_b32 s23, s21",
    "a scalar load may overtake an LDS read": f"ds_read_b32 v3, v1; {SCALAR_LOAD}; s_waitcnt lgkmcnt(<1|0>); {USE}",
    "last register of a wide load": "ds_read_b128 v[4:7], v1; <|s_waitcnt lgkmcnt(0)>; !v_mov_b32 v3, v7",
    "overwritten in flight": f"{LOAD}; <|s_waitcnt vmcnt(0)>; !v_mov_b32 v3, 0",
    "overwritten by another unit's load": f"{LOAD}; !<ds_read_b32 v3, v1|{BUFFER_LOAD}>",
    "stored in flight": f"{LOAD}; <|s_waitcnt vmcnt(0)>; !global_store_dword v1, v3, s[8:9]",
    "branch on VCC": "s_load_dwordx2 vcc, s[8:9], 0; <|s_waitcnt lgkmcnt(0)>; !s_cbranch_vccz 1f; 1:",
    "a barrier is no wait": f"{LOAD}; <s_barrier|s_waitcnt vmcnt(0)>; {USE}",
    "wait that one wave skips": f"{LOAD}; <{ONLY_WAVE_1}|>; s_waitcnt vmcnt(0); 1: s_barrier; s_nop 0; {USE}",
    "own load to LDS": f"{LOAD_TO_LDS}; {LOAD}; s_waitcnt vmcnt(<2|1>); !ds_read_b32 v4, v1",
}  # fmt: skip

LDS_RACES = {
    "read after write": "ds_write_b32 v1, v0; s_waitcnt lgkmcnt(0); <|s_barrier>; !ds_read_b32 v3, v2",
    "write after read": "!ds_read_b32 v3, v2; s_waitcnt lgkmcnt(0); <|s_barrier>; ds_write_b32 v1, v0",
    "write after write": f"!ds_write_b32 v1, v0; <|{SYNC}>; ds_write_b32 v2, v0",
    "one instruction in two waves": "v_and_b32 v3, <255|511>, v1; !ds_write_b32 v3, v0",
    "write in flight at the barrier": "ds_write_b32 v1, v0; <|s_waitcnt lgkmcnt(0)>; s_barrier; !ds_read_b32 v3, v2",
    "read in flight at the barrier": "!ds_read_b32 v3, v2; <|s_waitcnt lgkmcnt(0)>; s_barrier; ds_write_b32 v1, v0",
    "wait after the barrier": "ds_write_b32 v1, v0; s_barrier; s_waitcnt lgkmcnt(0); <|s_barrier>; !ds_read_b32 v3, v2",
    "in flight over three barriers": f"{LOAD_TO_LDS}; s_barrier; s_barrier; <|s_waitcnt vmcnt(0)>; s_barrier; !ds_read_b32 v3, v2",
    "load to LDS, count too high": f"{LOAD_TO_LDS}; {OTHER_LOAD}; s_waitcnt vmcnt(<2|1>); s_barrier; !ds_read_b32 v3, v2",
    "a permute in the count": "ds_write_b32 v1, v0; ds_bpermute_b32 v4, v1, v0; s_waitcnt lgkmcnt(<2|1>); s_barrier; !ds_read_b32 v3, v2",
    "one byte": "ds_write_b16 v1, v0; !ds_read_u8 v3, v2 offset:<1|2>",
    "second of a pair": "ds_write_b32 v1, v0; !ds_read2st64_b32 v[4:5], v2 offset0:4 offset1:<0|2>",
    "read after atomics": f"ds_add_u32 v1, v0; ds_add_u32 v2, v0; <|{SYNC}>; !ds_read_b32 v3, v2",
    "atomic after a write": f"ds_write_b32 v1, v0; <|{SYNC}>; !ds_add_u32 v2, v0; ds_add_u32 v1, v0",
    "atomic in flight at the barrier": "ds_add_u32 v1, v0; <|s_waitcnt lgkmcnt(0)>; s_barrier; !ds_read_b32 v3, v2",
    "waves on different paths": f"{ONLY_WAVE_1}; ds_write_b32 v1, v0; <|{SYNC}>; s_endpgm; 1: <|s_barrier>; !ds_read_b32 v3, v2",
}  # fmt: skip

BARRIERS = {
    "skipped by one wave": f"<{ONLY_WAVE_1}|>; !s_barrier; 1:",
    "one more in a loop": "s_mov_b32 s21, <s20|1>; 1: !s_barrier; s_sub_u32 s21, s21, 1; s_cbranch_scc0 1b",
    "staggered groups not evened out": f"{ONLY_WAVE_1}; s_barrier; 1: !s_barrier; s_cbranch_scc0 2f; <|s_barrier>; 2:",
}  # fmt: skip

OUT_OF_BOUNDS = {
    "load past the end": f"!{LOAD} offset:<4|0>",
    "load before the start": f"!{LOAD} offset:<-4|0>",
    "load across the end": "!global_load_dword<x2 v[4:5]| v4>, v1, s[8:9]",
    "store past the end": "!global_store_dword v1, v0, s[8:9] offset:<4|0>",
    "store to an input": "!global_store_dword v1, v0, <s[10:11]|s[8:9]>",
    "unwritten address": "!global_load_dword v3, <v9|v1>, s[8:9]",
    "address -1": "v_mov_b64 v[4:5], <-1|s[8:9]>; !global_load_ubyte v3, v[4:5], off",
    "scalar load": "!s_load_dwordx2 s[22:23], s[8:9], <508|504>",
    "past the arguments": "!s_load_dword s22, s[0:1], <32|28>",
    "buffer that claims too much": f"s_movk_i32 s18, <516|512>; !{BUFFER_LOAD} offset:4",
    "active lanes only": f"s_mov_b64 exec, <-1|1>; !{LOAD} offset:4",
    "LDS read": "!ds_read_b32 v3, v1 offset:<3588|3584>",
    "LDS write": "v_lshlrev_b32 v3, 3, v0; !ds_write_b64 v3, v[4:5] offset:<3076|3072>",
    "load to LDS": f"s_addk_i32 m0, <3588|3584>; s_nop 0; !{LOAD_TO_LDS}",
    "load to below LDS": "v_add_u32 v3, 4, v1; !global_load_lds_dword <v3, s[8:9] offset:-4|v1, s[8:9]>",
    "register not asked for": "!.long <0x7ffe0280|0x7e060280>",  # v_mov_b32 v255 or v3
    "jump out of the code": "s_mov_b64 s[22:23], 0; !<s_setpc_b64 s[22:23]|s_nop 0>",
}  # fmt: skip

REFUSED = {
    "opcode": "!<v_cubeid_f32|v_fma_f32> v3, v0, v0, v0",
    "bytes that are no instruction": "!<.long 0xffffffff|s_nop 0>",
    "scratch": "!<scratch_load_dword v3, off, s20|s_nop 0>",
    "modifier": "!v_add_f32_e64 v3, v0, v0 <mul:2|>",
    "operand": "!s_mov_b32 s21, <ttmp0|s20>",
    "matrix broadcast": "!v_mfma_f32_16x16x16_f16 v[4:7], v[8:9], v[8:9], 0 <blgp:1|>",
    # The assembler refuses it. The result is v[16:31], A v[16:17], and C v[18:33] or v[16:31].
    "wide matrix result over part of its addend": "!.long 0xd3cc0010, <0x044a1110|0x04421110>",
    "another bit of MODE": "!s_setreg_imm32_b32 hwreg(HW_REG_MODE, <4|23>, 1), 1",
    "more than one bit of MODE": "!s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, <2|1>), 1",
    "all of MODE": "!s_setreg_b32 hwreg(HW_REG_MODE<|, 23, 1>), s18",
    "another hardware register": "!s_setreg_imm32_b32 hwreg(HW_REG_<TRAPSTS|MODE>, 23, 1), 1",
    "a mode for each wave": "!s_setreg_b32 hwreg(HW_REG_MODE, 23, 1), <s20|s18>",
    "bf16 overflow under FP16_OVFL": "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), <1|0>; v_mov_b32 v3, 0x7f7fffff; !v_cvt_pk_bf16_f32 v4, v3, v3",
    "op_sel on a convert's scale": "!v_cvt_scalef32_pk_f32_fp8 v[4:5], v0, v1 op_sel:[<0,1|1,0>,0]",
    "DPP on a reversed opcode": "!v_sub<rev|>_u32_dpp v3, v0, v0 row_mirror",
    "SDWA sign extension": "!v_mov_b32_sdwa v3, v0 dst_sel:BYTE_1 dst_unused:UNUSED_<SEXT|PAD>",
    "an index with no stride": "!buffer_load_dword v3, v1, s[16:19], 0 <idxen|offen>",
    "swizzled buffer": f"<s_bitset1_b32 s17, 31|>; !{BUFFER_LOAD}",
    "misaligned buffer load": f"!{BUFFER_LOAD} offset:<2|4>",
    "buffer that ends inside a dword": f"s_movk_i32 s18, <510|508>; !{BUFFER_LOAD}",
    "negative buffer offset": f"v_add_u32 v1, <-4|0>, v1; !{BUFFER_LOAD} offset:4",
    "misaligned load to LDS": f"s_addk_i32 m0, <2|4>; s_nop 0; !{LOAD_TO_LDS}",
    "misaligned transposed read": "v_lshlrev_b32 v3, 3, v0; !ds_read_b64_tr_b16 v[4:5], v3 offset:<4|8>",
    "transposed read by some lanes": "v_mov_b32 v3, 0; s_mov_b64 exec, <1|-1>; !ds_read_b64_tr_b16 v[4:5], v3",
}  # fmt: skip

GROUPS = [
    (MissingWaitCount, Check.WAIT_COUNTS, WAIT_COUNTS),
    (LdsRace, Check.LDS_RACES, LDS_RACES),
    (BarrierMismatch, Check.BARRIERS, BARRIERS),
    (OutOfBounds, None, OUT_OF_BOUNDS),
    (UnknownInstruction, None, REFUSED),
]
CASES = {
    f"{fault.__name__}: {name}": (fault, check, text)
    for fault, check, group in GROUPS
    for name, text in group.items()
}
MARK = "s_setprio 3"  # stands just before the instruction to be blamed


@cache
def kernels():
    snippets = {
        (name, version): SETUP + re.sub(r"<(.*?)\|(.*?)>", pick, text).replace("!", f"{MARK};")
        for name, (_, _, text) in CASES.items()
        for version, pick in (("wrong", r"\1"), ("right", r"\2"))
    }
    return from_snippets(snippets, "gfx950", next_free_vgpr=64, accum_offset=64)


def execute(kernel, checks):
    writable, read_only = np.zeros((2, 256), np.uint32)[:, :128]  # with a gap between them
    read_only.flags.writeable = False
    run(kernel, writable, read_only, *[np.uint64(0)] * 2, grid=[2], block=[128], checks=checks)


@pytest.mark.parametrize("name", CASES)
def test_planted_fault(name):
    fault, check, _ = CASES[name]
    wrong = kernels()[name, "wrong"]
    mark = next(i for i in wrong.instructions() if i.text == MARK)
    culprit = wrong.instruction_at(mark.address + mark.size)
    with pytest.raises(fault) as caught:
        execute(wrong, Check.ALL if check else Check.NONE)
    assert str(caught.value).startswith(f"{wrong.name}: `{culprit.text}` at {culprit.address:#x}")
    if check:
        execute(wrong, Check.STRICT & ~check)
    execute(kernels()[name, "right"], Check.STRICT)


SAME_PLACE = "v_and_b32 v3, 255, v1; v_mov_b32 v6, 0"
EQUAL_WRITES = {  # and whether they race even when allowed
    f"ds_write_b32 v3, v3; {SYNC}; ds_read_b32 v4, v3": False,
    "ds_write2_b32 v3, v6, v6 offset1:64; ds_write_b8 v3, v6": False,
    f"s_mov_b32 m0, 0; s_nop 0; {LOAD_TO_LDS}": False,
    "ds_write_b32 v3, v0": True,
    "v_and_b32 v4, 64, v0; v_lshlrev_b32 v7, 24, v4; ds_write_b64 v6, v[6:7]": True,
    "ds_write_b32 v3, v3; s_barrier; ds_write_b32 v3, v6": True,
    f"{ONLY_WAVE_1}; ds_read_b32 v4, v3; 1: ds_write_b32 v3, v3": True,
    "s_cmp_eq_u32 s20, 1; s_cbranch_scc1 1f; ds_read_b32 v4, v3; 1: ds_write_b32 v3, v3": True,
}


def test_equal_writes_pass_only_where_allowed():
    snippets = {body: f"{SETUP} {SAME_PLACE}; {body}" for body in EQUAL_WRITES}
    for body, kernel in from_snippets(snippets).items():
        with pytest.raises(LdsRace):
            execute(kernel, Check.STRICT)
        with pytest.raises(LdsRace) if EQUAL_WRITES[body] else nullcontext():
            execute(kernel, Check.STRICT | Check.ALLOW_EQUAL_WRITES)
