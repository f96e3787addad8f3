"""Short sequences whose cycles were measured on hardware. The model must give them exactly."""

import pytest

from cdnasim import timing
from tests.timing import snippets
from tests.timing.snippets import lower_waves, times, upper_waves

TEXT = {
    "mfma": "v_mfma_f32_16x16x16_bf16 a[0:3], v[8:9], v[10:11], a[0:3]",
    "mfma32": "v_mfma_f32_32x32x16_f16 a[0:15], v[8:11], v[12:15], a[0:15]",
    "add": "v_add_f32 v2, v3, v4",
    "cmp": "v_cmp_gt_f32 vcc, v3, v4",
    "select": "v_cndmask_b32 v2, v3, v4, vcc",
    "fma": "v_fma_f32 v2, v3, v4, v5",
    "max3": "v_max3_f32 v2, v3, v4, v5",
    "perm": "v_perm_b32 v2, v3, v4, v5",
    "exp": "v_exp_f32 v2, v3",
    "rcp": "v_rcp_f32 v2, v3",
    "packed": "v_pk_mul_f32 v[2:3], v[4:5], v[6:7]",
}
PLAIN = ("add", "cmp", "select", "fma", "max3", "perm")
ALIGNED, SHIFTED = ".p2align 5; ", ".p2align 5; s_nop 0; "
FEW, MANY = 24, 72

# Cycles per repetition in one wave [PCO].
ONE_WAVE = {
    **dict.fromkeys((*PLAIN, "packed"), 4),
    **dict.fromkeys(("mfma", "exp", "rcp"), 16),
    **{f"mfma {f'{x} ' * n}": 16 if n < 4 else 20 for x in PLAIN for n in (1, 2, 3, 4)},
    **{f"mfma {'exp ' * n}": 4 + 16 * n for n in (1, 2, 3, 4)},
    **{f"mfma {'packed ' * n}": 24 + 4 * n for n in (1, 2, 3, 4)},
    "exp add": 20,
    "exp packed": 20,
    "exp rcp": 32,
    "mfma add add add mfma exp": 36,
    "mfma mfma exp": 36,
    "mfma mfma add add add exp": 48,
}
# The same when one wave of a SIMD runs the first stream and its partner the second, and then they
# swap [PCO]. The fifth cycle of its 8-byte instructions is that of code at 4 mod 8.
TWO_WAVES = {
    **{("mfma", "add " * n): 16 if n < 4 else 20 for n in (1, 2, 3, 4)},
    **{("mfma", "fma " * n): 16 if n < 4 else 21 for n in (1, 2, 3, 4)},
    **{("mfma", "exp " * n): 4 + 16 * n for n in (1, 2, 3, 4)},
    **{("mfma", "packed " * n): 16 + 5 * n for n in (1, 2, 3, 4)},
    ("exp", "add"): 20,
    ("exp", "fma"): 20.5,
    ("exp", "exp"): 32,
}
GFX950 = {  # [GATT, GCO]
    "exp": 8,
    "mfma32" + " add" * 6: 32,
    "mfma32" + " add" * 7: 36,
    "mfma32" + " exp" * 3: 32,
    "mfma32 packed": 48,
    "mfma32" + " add" * 9 + " packed": 48,
}


def repeated(sequence, count):
    return times(count, "; ".join(TEXT[name] for name in sequence.split()))


def swapping(streams, count):
    first, second = (SHIFTED + repeated(stream, count) for stream in streams)
    phases = (lower_waves(a) + ";" + upper_waves(b) for a, b in ((first, second), (second, first)))
    return "; s_barrier; ".join(phases)


def per_repetition(cases, write, waves=1, arch="gfx942"):
    kernels = snippets.build({(x, n): write(x, n) for x in cases for n in (FEW, MANY)}, arch)
    cycles = {key: timing.run(snippets.trace(x, waves)).cycles for key, x in kernels.items()}
    return {x: (cycles[x, MANY] - cycles[x, FEW]) / (MANY - FEW) for x in cases}


def aligned(sequence, count):
    return ALIGNED + repeated(sequence, count)


def test_one_wave():
    assert per_repetition(ONE_WAVE, aligned) == ONE_WAVE


def test_two_waves_of_a_simd():
    both_phases = per_repetition(TWO_WAVES, swapping, waves=8)
    assert {streams: cycles / 2 for streams, cycles in both_phases.items()} == TWO_WAVES


def test_gfx950():
    assert per_repetition(GFX950, aligned, arch="gfx950") == GFX950


def test_code_at_4_mod_8_averages_5_cycles():
    expected = {"fma": 5, "packed": 5, "add": 4}  # [PCO]
    assert per_repetition(expected, lambda x, n: SHIFTED + repeated(x, n)) == expected


@pytest.mark.parametrize(("start", "measured"), [(ALIGNED, 288), (SHIFTED, 352)])
def test_one_nop_before_a_loop(start, measured):
    (kernel,) = snippets.build(
        {0: start + snippets.loop(repeated("packed", 64))}, "gfx950"
    ).values()
    assert snippets.cycles_per_iteration(kernel, waves=1) == measured  # [ALN]


@pytest.mark.parametrize(
    ("arch", "read", "stride", "measured"),
    [
        ("gfx942", "ds_read_b128 v[4:7]", 16, 32),
        ("gfx950", "ds_read_b128 v[4:7]", 16, 16),
        ("gfx950", "ds_read_b128 v[4:7]", 32, 32),
    ],
)
def test_lds_reads_from_all_four_simds(arch, read, stride, measured):
    def reads(_, count):
        return f"v_mul_u32_u24 v1, {stride}, v0; {times(count, f'{read}, v1')} s_waitcnt lgkmcnt(0)"

    assert per_repetition([read], reads, waves=4, arch=arch) == {read: measured}  # [G942, GLDS]
