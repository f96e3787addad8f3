"""clang's code for control flow, lane exchanges, LDS, buffers and matrices, against NumPy."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

from tests.support.assembly import from_hip, run

LANE = np.arange(64)
ROW, COLUMN = LANE // 16, LANE % 16
NONE = -1

# DPP control codes, and the lane that each lane reads.
DPP = {
    0x1B: LANE ^ 3,
    0xA1: LANE // 4 * 4 + np.tile([1, 0, 2, 2], 16),
    0x103: np.where(COLUMN < 13, LANE + 3, NONE),
    0x112: np.where(COLUMN >= 2, LANE - 2, NONE),
    0x125: np.roll(LANE.reshape(4, 16), 5, axis=1).ravel(),
    0x130: np.append(LANE[1:], NONE),
    0x134: np.roll(LANE, -1),
    0x138: np.append(NONE, LANE[:-1]),
    0x13C: np.roll(LANE, 1),
    0x140: LANE.reshape(4, 16)[:, ::-1].ravel(),
    0x141: LANE.reshape(8, 8)[:, ::-1].ravel(),
    0x142: np.repeat([NONE, 15, 31, 47], 16),
    0x143: np.repeat([NONE, 31], 32),
    0x156: np.repeat([6, 22, 38, 54], 16),
}
# ds_swizzle's offset field: xor, or and and masks of five bits each, or a quad's permutation.
SWIZZLES = {
    **{
        flip << 10 | force << 5 | keep: LANE & 32 | (LANE & keep | force) ^ flip
        for flip, force, keep in [(16, 0, 31), (7, 0, 31), (0, 3, 24), (5, 8, 23)]
    },
    0x801B: LANE ^ 3,
}
# The builtin's suffix: side, depth, the type of a lane's share of a factor, and the chips.
MATRICES = {
    "16x16x16bf16_1k": (16, 16, "short, 4", "gfx942 gfx950"),
    "32x32x8bf16_1k": (32, 8, "short, 4", "gfx942 gfx950"),
    "16x16x16f16": (16, 16, "_Float16, 4", "gfx942 gfx950"),
    "32x32x8f16": (32, 8, "_Float16, 4", "gfx942 gfx950"),
    "16x16x32_fp8_bf8": (16, 32, None, "gfx942 gfx950"),
    "32x32x16_fp8_fp8": (32, 16, None, "gfx942 gfx950"),
    "16x16x32_bf16": (16, 32, "__bf16, 8", "gfx950"),
    "32x32x16_bf16": (32, 16, "__bf16, 8", "gfx950"),
    "32x32x16_f16": (32, 16, "_Float16, 8", "gfx950"),
}
EIGHT_BIT = {
    "gfx942": {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz},
    "gfx950": {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2},
}

SOURCE = """
template <class T, int n> using vec = T __attribute__((ext_vector_type(n)));
#define IN_LDS __attribute__((address_space(3)))
DEVICE void sync() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
KERNEL collatz(unsigned* out, const unsigned* in) {
    unsigned i = WORKGROUP * 200 + THREAD, steps = 0;
    for (unsigned long x = in[i]; x != 1; ++steps) {
        if (x % 2) x = 3 * x + 1; else if (x == 40) break; else x /= 2;
        if (steps == 50 + WORKGROUP) return;
    }
    out[i] = steps;
}
KERNEL uneven_rounds(unsigned* out, const unsigned* in) {
    SHARED unsigned ring[192];
    unsigned x = in[WORKGROUP * 192 + THREAD];
    for (unsigned round = 0; round < WORKGROUP % 5; ++round) {
        ring[THREAD] = x;
        sync();
        if (THREAD / 64 == round % 3) x += ring[(THREAD + 67) % 192];
        sync();
    }
    out[WORKGROUP * 192 + THREAD] = x;
}
__attribute__((constant)) const int primes[] = {2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31};
KERNEL table(int* out, const unsigned* in) { out[THREAD] = primes[in[THREAD] % 11]; }

template <class T> DEVICE void reverse(T* out, const T* in) {
    SHARED T staged[512];
    for (int n = 0; n < 4; ++n) staged[n * 128 + THREAD] = in[n * 128 + THREAD];
    sync();
    for (int n = 0; n < 4; ++n) out[4 * THREAD + n] = staged[511 - 4 * THREAD - n];
}
template <int n> struct alignas(n & -n) Bytes { char bytes[n]; };
#define REVERSE(n) KERNEL reverse##n(Bytes<n>* out, const Bytes<n>* in) { reverse(out, in); }
REVERSE(1) REVERSE(2) REVERSE(4) REVERSE(8) REVERSE(12) REVERSE(16)

KERNEL through_buffers(int* out, int* in, int in_bytes, int out_bytes, int skip) {
    auto from = __builtin_amdgcn_make_buffer_rsrc(in, 0, in_bytes, 0x20000);
    auto to = __builtin_amdgcn_make_buffer_rsrc(out, 0, out_bytes, 0x20000);
    auto x = __builtin_amdgcn_raw_buffer_load_b128(from, 16 * THREAD + 8, skip, 0);
    __builtin_amdgcn_raw_buffer_store_b128(x, to, 16 * THREAD, 0, 0);
}
KERNEL straight_to_lds(int* out, int* in) {
    SHARED int staged[130];
    auto from = __builtin_amdgcn_make_buffer_rsrc(in, 0, 400, 0x20000);
    auto place = (IN_LDS int*)staged + __builtin_amdgcn_readfirstlane(THREAD);
    __builtin_amdgcn_raw_ptr_buffer_load_lds(from, place, 4, 4 * (THREAD ^ 1), 0, 8, 0);
    __builtin_amdgcn_s_waitcnt(0);
    sync();
    out[THREAD] = staged[2 + (THREAD ^ 64)];
}
KERNEL lanes(int* out, const int* in, int pick) {
    int x = in[THREAD], lane = __builtin_amdgcn_mbcnt_hi(-1, __builtin_amdgcn_mbcnt_lo(-1, 0));
    out += lane;
    out[0] = __builtin_amdgcn_ds_bpermute(4 * (lane * 5 + 3), x);
    out[64] = __builtin_amdgcn_ds_permute(4 * (lane * 5 + 3), x);
    out[128] = __builtin_amdgcn_readlane(x, pick);
    out[192] = __builtin_amdgcn_ballot_w64(x % 2) >> lane & 1;
    if (lane >= 9) {
        out[256] = __builtin_amdgcn_readfirstlane(x);
        out[320] = __builtin_amdgcn_ds_bpermute(4 * (lane - 4), x);
    }
}
KERNEL wave_sum(float* out, const float* in) {
    float x = in[THREAD];
    #define ADD(control, rows) x += __builtin_amdgcn_update_dpp(0.f, x, control, rows, 15, true);
    ADD(0x111, 15) ADD(0x112, 15) ADD(0x114, 15) ADD(0x118, 15) ADD(0x142, 10) ADD(0x143, 12)
    out[THREAD] = x;
}
KERNEL approximate(float* out, const float* in) {
    float x = in[THREAD];
    out += THREAD;
    out[0] = __builtin_exp2f(x), out[64] = __builtin_expf(x), out[128] = __builtin_logf(x);
    out[192] = __builtin_amdgcn_rsqf(x), out[256] = __builtin_amdgcn_fractf(x);
}
KERNEL eight_bit(int* codes, float* back, const vec<float, 4>* in) {
    auto x = in[THREAD];
    int word = __builtin_amdgcn_cvt_pk_fp8_f32(x.x, x.y, 0, false);
    codes[THREAD] = word = __builtin_amdgcn_cvt_pk_bf8_f32(x.z, x.w, word, true);
    back += 4 * THREAD;
    back[0] = __builtin_amdgcn_cvt_f32_fp8(word, 0);
    back[1] = __builtin_amdgcn_cvt_f32_fp8(word, 1);
    *(vec<float, 2>*)(back + 2) = __builtin_amdgcn_cvt_pk_f32_bf8(word, true);
}
#ifdef __gfx950__
KERNEL swaps(vec<unsigned, 2>* out, const unsigned* in) {
    out[THREAD] = __builtin_amdgcn_permlane16_swap(in[THREAD], in[64 + THREAD], false, false);
    out[64 + THREAD] = __builtin_amdgcn_permlane32_swap(in[THREAD], in[64 + THREAD], false, false);
}
#endif
"""


@cache
def kernels(arch):
    source = SOURCE
    for code in DPP:
        source += f"""KERNEL dpp{code}(int* out, const int* in) {{
            int x = in[THREAD];
            out[THREAD] = __builtin_amdgcn_update_dpp(-1, x, {code}, 15, 15, false);
            out[64 + THREAD] = __builtin_amdgcn_update_dpp(-1, x, {code}, 0b1101, 0b0111, true);
            if (THREAD % 5)
                out[128 + THREAD] = __builtin_amdgcn_update_dpp(-1, x, {code}, 15, 15, false);
        }}"""
    for code in SWIZZLES:
        source += f"""KERNEL swizzle{code}(int* out, const int* in) {{
            out[THREAD] = __builtin_amdgcn_ds_swizzle(in[THREAD], {code});
        }}"""
    for name, (side, _, share, chips) in MATRICES.items():
        factor, result = f"vec<{share}>" if share else "long", f"vec<float, {side * side // 64}>"
        if arch in chips:
            source += f"""KERNEL mfma{name}({result}* c, {factor}* a, {factor}* b) {{
                a += THREAD, b += THREAD, c += THREAD;
                auto once = __builtin_amdgcn_mfma_f32_{name}(*a, *b, *c, 0, 0, 0);
                *c = 2 * __builtin_amdgcn_mfma_f32_{name}(*a, *b, once, 0, 0, 0);
            }}"""
    return from_hip(source, arch)


@pytest.fixture(params=["gfx942", "gfx950"])
def arch(request):
    return request.param


@pytest.fixture
def random():
    return np.random.default_rng(0)


def integers(random, *shape):
    return random.integers(1, 10_000, shape, np.int32)


def outputs(kernel, shape, *inputs, **options):
    out = np.full(shape, -7, inputs[0].dtype)
    run(kernel, out, *inputs, **options)
    return out


def test_divergent_loop_with_two_exits_and_a_partial_wave(arch, random):
    def steps(x, most):
        for count in range(most + 1):
            if x in (1, 40):
                return count
            x = 3 * x + 1 if x % 2 else x // 2
        return most + 1 if x == 1 else -7

    x = integers(random, 3, 200)
    out = outputs(kernels(arch)["collatz"], x.shape, x, grid=[3], block=[200])
    assert out.tolist() == [[steps(n, 50 + group) for n in x[group].tolist()] for group in range(3)]


def test_workgroups_that_loop_unevenly_over_barriers(arch, random):
    x = integers(random, 50, 192)  # more waves than one batch holds
    out = outputs(kernels(arch)["uneven_rounds"], x.shape, x, grid=[50], block=[192])
    for group, row in enumerate(x):
        for turn in range(group % 5):
            row += np.roll(row, -67) * (np.arange(192) // 64 == turn % 3)
    assert (out == x).all()


def test_constants_in_the_code_object(arch, random):
    x, primes = integers(random, 64), np.array([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31])
    assert (outputs(kernels(arch)["table"], 64, x) == primes[x % 11]).all()


@pytest.mark.parametrize("width", [1, 2, 4, 8, 12, 16])
def test_lds_at_each_width(arch, width, random):
    x = random.integers(-128, 128, (512, width), np.int8)
    assert (outputs(kernels(arch)[f"reverse{width}"], x.shape, x, block=[128]) == x[::-1]).all()


def test_buffer_range_is_checked_for_each_dword_and_counts_the_scalar_offset(arch, random):
    x = integers(random, 101)
    out = outputs(kernels(arch)["through_buffers"], 256, x, *np.int32([4 * 101, 4 * 201, 4 * 5]))
    assert out.tolist() == [*x[7:], *[0] * 107, *[-7] * 55]


def test_load_to_lds_adds_its_offset_on_both_sides_and_writes_zeros_out_of_range(arch, random):
    x, thread = integers(random, 100), np.arange(128)
    out = outputs(kernels(arch)["straight_to_lds"], 128, x, block=[128])
    assert (out == np.pad(x, (0, 30))[2 + (thread ^ 65)]).all()


@pytest.mark.parametrize("code", DPP, ids=hex)
def test_dpp(arch, code, random):
    x, source = integers(random, 64), DPP[code]
    plain, masked, divergent = outputs(kernels(arch)[f"dpp{code}"], (3, 64), x)
    assert (plain == np.where(source == NONE, -1, x[source])).all()
    assert (masked == np.where((ROW == 1) | (COLUMN > 11), -1, x[source] * (source != NONE))).all()
    assert (divergent == np.where(LANE % 5, np.where(source % 5, plain, -1), -7)).all()


def test_dpp_folded_into_arithmetic(arch, random):
    x = integers(random, 64).astype(np.float32)
    assert (outputs(kernels(arch)["wave_sum"], 64, x) == x.cumsum()).all()


@pytest.mark.parametrize("code", SWIZZLES, ids=hex)
def test_swizzle(arch, code, random):
    x = integers(random, 64)
    assert (outputs(kernels(arch)[f"swizzle{code}"], 64, x) == x[SWIZZLES[code]]).all()


def test_permutes_ballots_and_lane_reads(arch, random):
    x, other = integers(random, 64), (LANE * 5 + 3) % 64
    pulled, pushed, picked, odd, first, near = outputs(
        kernels(arch)["lanes"], (6, 64), x, np.int32(41)
    )
    assert (pulled == x[other]).all() and (pushed[other] == x).all()
    assert (picked == x[41]).all() and (odd == x % 2).all()
    assert first.tolist() == [-7] * 9 + [x[9]] * 55
    assert near.tolist() == [-7] * 9 + [0] * 4 + [*x[9:-4]]


def test_permlane_swaps(random):
    x = integers(random, 2, 64)
    out = outputs(kernels("gfx950")["swaps"], (2, 64, 2), x).transpose(0, 2, 1)
    rows = x.reshape(8, 16)
    assert (out[0].reshape(8, 16) == rows[[0, 4, 2, 6, 1, 5, 3, 7]]).all()
    assert (out[1].reshape(8, 16) == rows[[0, 1, 4, 5, 2, 3, 6, 7]]).all()


@np.errstate(all="ignore")
def test_transcendentals(arch, random):
    x = np.float32([0, -np.inf, np.inf, np.nan, -140, 200, *30 * random.standard_normal(58)])
    wide = x.astype(np.float64)
    exact = [np.exp2(wide), np.exp(wide), np.log(wide), 1 / np.sqrt(wide), wide - np.floor(wide)]
    out = outputs(kernels(arch)["approximate"], (5, 64), x)
    np.testing.assert_allclose(out, np.float32(exact), rtol=3e-7)


@np.errstate(all="ignore")
def test_eight_bit_floats_follow_the_chip(arch, random):
    x = np.float32(random.standard_normal((64, 4)) * 4.0 ** random.integers(-8, 8, (64, 4)))
    codes, back = np.zeros((64, 4), np.uint8), np.zeros_like(x)
    run(kernels(arch)["eight_bit"], codes, back, x)
    for columns, name in ((np.s_[:, :2], "fp8"), (np.s_[:, 2:], "bf8")):
        narrow = x[columns].astype(EIGHT_BIT[arch][name])
        assert (codes[columns] == narrow.view(np.uint8)).all()
        np.testing.assert_array_equal(back[columns], narrow.astype(np.float32))


@pytest.mark.parametrize(
    ("arch", "name"), [(arch, name) for name, row in MATRICES.items() for arch in row[3].split()]
)
def test_matrix_layout(arch, name, random):
    side, depth, share, _ = MATRICES[name]
    if share:
        types = [ml_dtypes.bfloat16 if "bf16" in name else np.float16] * 2
    else:
        types = [EIGHT_BIT[arch][word] for word in name.split("_")[1:]]
    a, b = random.integers(-7, 8, (2, side, depth))
    c = np.float32(random.integers(-99, 99, (side, side)))
    # A lane holds a run of k for one row of A or column of B, and runs of four rows of C.
    lane, run_length = LANE[:, None], side * depth // 64
    factors = lane % side, lane // side * run_length + np.arange(run_length)
    register = np.arange(side * side // 64)
    result = register // 4 * (256 // side) + lane // side * 4 + register % 4, lane % side
    out = np.ascontiguousarray(c[result])
    held = [np.ascontiguousarray(x[factors].astype(t)) for x, t in zip((a, b), types, strict=True)]
    run(kernels(arch)[f"mfma{name}"], out, *held)
    assert (out == 2 * (c + 2 * a @ b.T)[result]).all()
