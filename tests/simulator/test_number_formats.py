"""Integer, sub-byte and sparse matrix products, dot products and the MX converts.

clang's builtins choose the encodings and the wait states; the layouts here are the CDNA4 manual's.
"""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

import cdnasim
from cdnasim import timing
from tests.support import assembly
from tests.timing import snippets

LANES = np.arange(64)
FORMATS = {  # the type, its bits, and its code in the f8f6f4 instructions
    "i8": (np.int8, 8, None),
    "f16": (np.float16, 16, None),
    "bf16": (ml_dtypes.bfloat16, 16, None),
    "fp8": (ml_dtypes.float8_e4m3fn, 8, 0),
    "fp6": (ml_dtypes.float6_e2m3fn, 6, 2),
    "bf6": (ml_dtypes.float6_e3m2fn, 6, 3),
    "fp4": (ml_dtypes.float4_e2m1fn, 4, 4),
}
INTEGER = [(16, 32), (32, 16), (16, 64), (32, 32)]
MIXED = [(32, "fp6", "fp6"), (16, "fp4", "fp4"), (32, "fp6", "fp8"), (16, "fp8", "fp4")]
MIXED += [(32, "bf6", "fp4")]
SPARSE = [(16, 32, "f16", 3), (32, 16, "bf16", 1), (16, 64, "bf16", 1), (32, 32, "f16", 0)]
SPARSE += [(16, 64, "i8", 1), (32, 64, "i8", 0)]

# An operand is read as whatever type its builtin asks for, from 8 registers a lane or more.
PRELUDE = """
template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));
struct Any {
  const int* words;
  template <class T> DEVICE operator T() const { return *(const T*)(words + 32 * THREAD); }
};
#define CASE(name, T, n, call) KERNEL name(int* x, int* y, int* z, vec<T, n>* out) { \\
  const Any a{x}, b{y}, e{z}; const vec<T, n> c = out[THREAD]; \\
  out[THREAD] = __builtin_amdgcn_##call; }
"""
CONVERTS = """
KERNEL to_fp6(vec<float, 16>* x, vec<float, 16>* y, int* z, vec<unsigned, 6>* out) {
  const vec<float, 16> a = x[2 * THREAD], b = y[2 * THREAD];
  vec<unsigned, 6> codes;
  asm("v_cvt_scalef32_2xpk16_fp6_f32 %0, %1, %2, %3" : "=&v"(codes) : "v"(a), "v"(b), "v"(z[0]));
  out[THREAD] = codes;
}
CASE(overlapping, unsigned, 6, cvt_scalef32_2xpk16_fp6_f32(a, b, e))
CASE(to_bf6, unsigned, 6, cvt_scalef32_pk32_bf6_bf16(a, e))
CASE(from_fp6, float, 32, cvt_scalef32_pk32_f32_fp6(a, e))
CASE(from_bf6, _Float16, 32, cvt_scalef32_pk32_f16_bf6(a, e))
CASE(from_fp4, float, 2, cvt_scalef32_pk_f32_fp4(a, e, 2))
CASE(to_fp4, unsigned, 1, cvt_scalef32_pk_fp4_bf16(
    __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(c[0], a, Any{x + 1}, e, 1), b, e, 2))
CASE(dot_f16, float, 1, fdot2(a, b, c[0], false))
CASE(dot_bf16, float, 1, fdot2_f32_bf16(a, b, __builtin_amdgcn_fdot2_f32_bf16(a, b, c[0], 0), 0))
"""


@cache
def kernels():
    def case(name, side, result, call):
        return f"CASE({name}, {result}, {side * side // 64}, {call})\n"

    source = PRELUDE + CONVERTS
    for side, depth in INTEGER:
        call = f"mfma_i32_{side}x{side}x{depth}_i8(a, b, c, 0, 0, 0)"
        source += case(f"integer{side}_{depth}", side, "int", call)
    for side, a, b in MIXED:
        arguments = f"a, b, c, {FORMATS[a][2]}, {FORMATS[b][2]}, 0, e, 1, e"
        call = f"mfma_scale_f32_{side}x{side}x{2048 // side}_f8f6f4({arguments})"
        source += case(f"mixed_{a}_{b}", side, "float", call)
    for side, depth, name, index_set in SPARSE:
        result = "int" if name == "i8" else "float"
        call = f"smfmac_{result[0]}32_{side}x{side}x{depth}_{name}(a, b, c, e, 0, {index_set})"
        source += case(f"sparse{side}_{depth}_{name}", side, result, call)
    return assembly.from_hip(source, "gfx950", ["-O3"])


def words(values, name):
    """[lane, item] as 32 registers a lane, packed from the lowest bit up."""
    dtype, bits, _ = FORMATS[name]
    codes = np.asarray(values, np.float32).astype(dtype).view(f"u{-(-bits // 8)}")
    lanes = [sum(int(code) << bits * n for n, code in enumerate(row)) for row in codes]
    return np.stack([np.frombuffer(x.to_bytes(128, "little"), np.uint32) for x in lanes])


def raw(values, dtype=np.float32):
    """[lane, register] as 32 registers a lane."""
    values = np.asarray(values).astype(dtype).reshape(64, -1)
    return np.pad(values, ((0, 0), (0, 32 - values.shape[1])))


def operand(matrix, name):
    """[row or column, k]. A lane has one run of k, or two if they take 8 registers."""
    side, depth = matrix.shape
    runs = 2 if side * depth * FORMATS[name][1] == 64 * 256 else 1
    lanes = matrix.reshape(side, runs, 64 // side, -1).transpose(2, 0, 1, 3)
    return words(lanes.reshape(64, -1), name)


def as_result(matrix, dtype):
    side = len(matrix)
    register = np.arange(side * side // 64)
    row = register // 4 * 8 + 4 * (LANES // side)[:, None] + register % 4
    return np.ascontiguousarray(matrix[row, (LANES % side)[:, None]].astype(dtype))


def run(name, a, b, extra, out):
    assembly.run(kernels()[name], a, b, extra, out)
    return out


@pytest.mark.parametrize(("side", "depth"), INTEGER)
def test_an_integer_product_is_exact_and_wraps(side, depth):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (2, side, depth))
    c = rng.choice([0x4B400001, 2**31 - 1, -7], (side, side))
    a_words, b_words = operand(a, "i8"), operand(b, "i8")
    out = run(f"integer{side}_{depth}", a_words, b_words, a_words, as_result(c, np.int32))
    np.testing.assert_array_equal(out, as_result(c + a @ b.T, np.int32))


@pytest.mark.parametrize(("side", "a_format", "b_format"), MIXED)
def test_a_scaled_product_of_any_two_formats(side, a_format, b_format):
    rng, blocks = np.random.default_rng(0), 64 // side
    a, b = rng.choice([-6, -1.5, 0, 0.5, 1, 3, 4], (2, side, 32 * blocks))
    codes = rng.integers(126, 130, (64, 2))
    a_scales, b_scales = (2.0 ** (x - 127).reshape(blocks, side).T.repeat(32, 1) for x in codes.T)
    out = np.ones((64, side * side // 64), np.float32)
    scales = raw(codes @ [1, 256], np.uint32)
    run(f"mixed_{a_format}_{b_format}", operand(a, a_format), operand(b, b_format), scales, out)
    np.testing.assert_array_equal(out, as_result(1 + (a * a_scales) @ (b * b_scales).T, "f4"))


@pytest.mark.parametrize(("side", "depth", "name", "index_set"), SPARSE)
def test_a_sparse_product(side, depth, name, index_set):
    rng, run_length = np.random.default_rng(0), depth * side // 64
    kept, b = rng.integers(-8, 9, (64, run_length // 2)), rng.integers(-8, 9, (side, depth))
    places = np.sort(rng.random((64, run_length // 4, 4)).argsort()[..., :2]).reshape(64, -1)
    items, a = np.arange(run_length // 2), np.zeros((side, depth))
    k = run_length * (LANES // side)[:, None] + items // 2 * 4 + places
    a[(LANES % side)[:, None], k] = kept
    indices = raw((places << 2 * items).sum(1) << run_length * index_set, np.uint32)
    out = np.ones((64, side * side // 64), np.int32 if name == "i8" else np.float32)
    run(f"sparse{side}_{depth}_{name}", words(kept, name), operand(b, name), indices, out)
    np.testing.assert_array_equal(out, as_result(1 + a @ b.T, out.dtype))


def each_lane(row):
    return np.tile(row, (64, 1))


SCALE = raw(np.full(64, 5.0))  # only its exponent counts, so it is 4


def test_narrowing_rounds_to_even_and_saturates():
    x = each_lane(4 * np.resize([0.0625, 0.1875, 2.6, -100, np.inf], 16))
    y = each_lane(4 * np.arange(16) / 8)
    pairs = np.stack([each_lane(np.resize([0, 0.25, 2.5, -7.5, 7.5], 16)), y / 4], axis=-1)
    out = run("to_fp6", raw(x), raw(y), SCALE, np.zeros((64, 8), np.uint32))
    np.testing.assert_array_equal(out[:, :6], words(pairs.reshape(64, 32), "fp6")[:, :6])

    x = words(each_lane(4 * np.resize([4.5, 5.5, -64], 32)), "bf16")
    out = run("to_bf6", x, x, SCALE, np.zeros((64, 8), np.uint32))
    expected = words(each_lane(np.resize([4, 6, -28], 32)), "bf6")
    np.testing.assert_array_equal(out[:, :6], expected[:, :6])

    x, y = raw(each_lane([4 * 2.5, -400])), words(each_lane([4 * 0.75, 4 * 3.5]), "bf16")
    out = run("to_fp4", x, y, SCALE, np.full(64, 0xAABBCCDD, np.uint32))
    assert set(out) == {0xAA62F4DD}  # 2 and -6 in byte 1; 1 and 4 in byte 2


def test_clangs_overlapping_convert_is_refused():
    """The pinned clang lacks LLVM's pull request 188809, so the builtin is unsafe."""
    with pytest.raises(cdnasim.UnknownInstruction, match="overlap"):
        run("overlapping", SCALE, SCALE, SCALE, np.zeros((64, 8), np.uint32))


def test_narrowing_a_nan_is_refused():
    x = raw(each_lane([np.nan, 1]))
    with pytest.raises(cdnasim.UnknownInstruction, match="NaN"):
        run("to_fp4", x, raw(np.zeros(64)), SCALE, np.zeros(64, np.uint32))


@pytest.mark.parametrize(
    ("name", "dtype", "items"),
    [("fp6", np.float32, slice(32)), ("bf6", np.float16, slice(32)), ("fp4", "f4", slice(4, 6))],
)
def test_widening(name, dtype, items):
    values = np.random.default_rng(0).choice([-6, -1.5, 0, 0.5, 1, 3, 4], (64, 32))
    x, expected = words(values, name), 4 * values[:, items]
    out = run(f"from_{name}", x, x, SCALE, np.zeros(expected.shape, dtype))
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(("name", "times"), [("f16", 1), ("bf16", 2)])
def test_a_dot_product_flushes_denormals(name, times):
    a, b = np.random.default_rng(0).integers(-8, 9, (2, 64, 2)).astype(float)
    a[0], b[0] = (0, 0), (1024, 0)
    expected = (a * b).sum(1) * times + LANES
    a[0, 0] = float(ml_dtypes.finfo(FORMATS[name][0]).tiny) / 2
    out = run(f"dot_{name}", words(a, name), words(b, name), SCALE, LANES.astype(np.float32))
    np.testing.assert_array_equal(out, expected)


MATRIX_CYCLES = {  # tables 28 and 33 of the manual
    "v_mfma_i32_16x16x64_i8 a[0:3], v[4:7], v[8:11], a[0:3]": 16,
    "v_mfma_i32_32x32x32_i8 a[0:15], v[4:7], v[8:11], a[0:15]": 32,
    "v_mfma_f32_32x32x64_f8f6f4 a[0:15], v[4:9], v[12:15], a[0:15] cbsz:2 blgp:4": 32,
    "v_mfma_f32_32x32x64_f8f6f4 a[0:15], v[4:9], v[12:19], a[0:15] cbsz:2": 64,
    "v_smfmac_f32_16x16x64_bf16 a[0:3], v[4:7], v[8:15], v2": 16,
}


def test_cycles_of_the_matrix_pipe():
    bodies = {x: f"v_mov_b32 v2, 0x4444; {x}; s_nop 15; s_nop 15" for x in MATRIX_CYCLES}
    traces = {x: snippets.trace(kernel) for x, kernel in snippets.build(bodies, "gfx950").items()}
    found = {x: timing.profile(timing.run(trace)).matrix_cycles for x, trace in traces.items()}
    assert found == MATRIX_CYCLES
