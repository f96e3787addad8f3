"""The Python interface: entry state, poison, reports, and what it refuses."""

import re
import struct
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import cdnasim
from tests.support.assembly import from_hip, from_snippet, run
from toolchain import compiler

SOURCE = """
KERNEL place(unsigned* out) {
    unsigned sizes[] = {__builtin_amdgcn_workgroup_size_x(), __builtin_amdgcn_workgroup_size_y(),
                        __builtin_amdgcn_workgroup_size_z(), __builtin_amdgcn_grid_size_x(),
                        __builtin_amdgcn_grid_size_y()};
    unsigned x = WORKGROUP * sizes[0] + THREAD;
    unsigned y = __builtin_amdgcn_workgroup_id_y() * sizes[1] + __builtin_amdgcn_workitem_id_y();
    unsigned z = __builtin_amdgcn_workgroup_id_z() * sizes[2] + __builtin_amdgcn_workitem_id_z();
    out[(z * sizes[4] + y) * sizes[3] + x] += 10000 * z + 100 * y + x + 1;
}
KERNEL through_lds(unsigned* out) {
    extern SHARED volatile unsigned staged[];
    ((__attribute__((address_space(3))) volatile unsigned*)staged)[THREAD] = THREAD;
}
"""


@cache
def kernel(name="place"):
    return from_hip(SOURCE)[name]


def test_three_axes_of_grid_and_block():
    out = np.zeros((2 * 3, 3 * 5, 4 * 7), np.uint32)
    run(kernel(), out, grid=[4, 3, 2], block=[7, 5, 3])
    z, y, x = np.indices(out.shape)
    assert (out == 10000 * z + 100 * y + x + 1).all()


def test_some_workgroups_with_a_report_and_an_observer():
    out, stores = np.zeros((3, 2, 128), np.uint32), []

    def observe(instruction, waves, accesses):
        stores.extend(
            (waves.tolist(), a.addresses[:, 0] - out.ctypes.data) for a in accesses if a.is_write
        )

    report = run(kernel(), out, grid=[2, 3], block=[128], workgroups=[1, 4], observer=observe)
    assert out.all(axis=2).tolist() == out.any(axis=2).tolist() == [[0, 1], [0, 0], [1, 0]]
    assert report.wave_instructions == 4 * len(report.executed)
    ((waves, offsets),) = stores
    assert (waves, offsets.tolist()) == ([0, 1, 2, 3], [512, 768, 2048, 2304])


def test_dynamic_lds():
    run(kernel("through_lds"), np.uint64(0), dynamic_lds_bytes=256)
    with pytest.raises(cdnasim.OutOfBounds, match="of LDS"):
        run(kernel("through_lds"), np.uint64(0), dynamic_lds_bytes=252)


def test_idle_lanes_need_no_lds():
    idle = from_snippet("s_mov_b64 exec, 0; ds_read_b32 v1, v2", group_segment_fixed_size=0)
    assert any(i.opcode == "ds_read_b32" for i in run(idle, *np.zeros(4, np.uint64)).executed)


def test_unwritten_registers_and_lds_are_poisoned():
    leak = from_snippet(
        """v_mov_b32 v1, 0; ds_read_b32 v4, v1; v_mov_b32 v5, s50; v_accvgpr_read_b32 v6, a9
        s_waitcnt 0; global_store_dwordx4 v1, v[4:7], s[8:9]"""
    )
    out, rest = np.zeros(4, np.uint32), np.zeros(3, np.uint64)
    run(leak, out, *rest)
    assert np.isnan(out.view(np.float32)).all() and np.isnan(out.view(np.float16)).all()
    run(leak, out, *rest, poison=12345)
    assert (out == 12345).all()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"grid": [0]}, "grid must be one to three positive sizes"),
        ({"block": [1, 1, 1, 1]}, "block must be one to three positive sizes"),
        ({"block": [513]}, "takes blocks of 512 threads, not 513"),
        ({"arguments": bytes(4)}, "takes 8 bytes of arguments, not 4"),
        ({"dynamic_lds_bytes": 65537}, "bytes of LDS exceed what gfx942 has"),
        ({"dynamic_lds_bytes": -4}, "dynamic_lds_bytes is negative"),
        ({"workgroups": [1]}, "workgroups must lie in the grid"),
    ],
)
def test_bad_launch(change, reason):
    good = {"arguments": bytes(8), "grid": [1], "block": [64], "buffers": []}
    with pytest.raises(ValueError, match=reason):
        cdnasim.launch(kernel(), **good | change)


@pytest.mark.parametrize(
    ("descriptor", "reason"),
    [
        ({"next_free_vgpr": 264}, "8 waves of 264 registers exceed a CU"),
        ({"float_round_mode_32": 3}, "rounding or denormal mode"),
        ({"float_denorm_mode_32": 1}, "rounding or denormal mode"),
        ({"float_denorm_mode_16_64": 0}, "rounding or denormal mode"),
    ],
)
def test_bad_descriptor(descriptor, reason):
    with pytest.raises(ValueError, match=reason):
        run(from_snippet("", **descriptor), *np.zeros(4, np.uint64), block=[512])


def test_each_wave_keeps_its_own_mode_across_a_barrier():
    one_saturates = from_snippet(
        """v_readfirstlane_b32 s20, v0; s_cmp_eq_u32 s20, 0; s_cbranch_scc1 1f
        s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1
        1: .rept 20; s_nop 0; .endr; s_barrier
        v_cvt_f16_f32 v2, 0x7f000000; v_lshlrev_b32 v1, 1, v0; global_store_short v1, v2, s[8:9]"""
    )
    out = np.zeros((2, 64), np.float16)
    run(one_saturates, out, *np.zeros(3, np.uint64), block=[128])
    assert out[:, 0].tolist() == [np.inf, 65504]


def test_bad_code_objects():
    with pytest.raises(ValueError, match="not a code object"):
        cdnasim.CodeObject(b"plain text, and long enough to be a header" * 2)
    with pytest.raises(ValueError, match="not a gfx942 or gfx950"):
        cdnasim.CodeObject(compiler.assemble("s_endpgm", "gfx90a"))
    bare = compiler.assemble("s_endpgm", "gfx942")
    with pytest.raises(ValueError, match="no AMDGPU metadata"):
        cdnasim.CodeObject(bare)
    with pytest.raises(ValueError, match="not linked"):
        cdnasim.CodeObject(bare[:16] + struct.pack("<H", 1) + bare[18:])


@pytest.mark.parametrize("name", [None, "missing"])
def test_a_kernel_must_be_named_among_several(name):
    with pytest.raises(KeyError, match="there are: place, through_lds"):
        kernel().code.kernel(name)


def test_buffer_needs_a_contiguous_array():
    with pytest.raises(ValueError, match="contiguous"):
        cdnasim.Buffer.of(np.zeros(8)[::2])


def test_the_manuals_example(capsys):
    manual = (Path(__file__).parents[2] / "docs/reference/simulator.md").read_text()
    example, printed = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", manual, re.S).groups()
    exec(example, {})
    assert capsys.readouterr().out == printed
