"""The simulator's gfx950 FP8 instructions, against the manual's layouts and AITER's binaries."""

import ml_dtypes
import numpy as np
import pytest
import torch

import aiter_binaries
import cdnasim
from tests.gfx950.inputs import fp8_inputs
from tests.support import assembly
from tests.support.reference import attention, relative_error

E4M3 = ml_dtypes.float8_e4m3fn
LANES = np.arange(64)

_KERNELS = """
using i4 = int __attribute__((ext_vector_type(4)));
using i8 = int __attribute__((ext_vector_type(8)));
using f4 = float __attribute__((ext_vector_type(4)));
using f16 = float __attribute__((ext_vector_type(16)));
using s2 = short __attribute__((ext_vector_type(2)));
#define SCALED(side, shape, Result) \\
  KERNEL scaled##side(i8* a, i8* b, int* scales, Result* c) { \\
    const i8 x = a[THREAD], y = b[THREAD]; \\
    const int e = scales[THREAD]; \\
    Result d = c[THREAD]; \\
    d = __builtin_amdgcn_mfma_scale_f32_##shape##_f8f6f4(x, y, d, 0, 0, 1, e, 2, e); \\
    asm volatile("" : "+v"(d) : "v"(x), "v"(y), "v"(e)); \\
    c[THREAD] = d; \\
  }
SCALED(32, 32x32x64, f16)
SCALED(16, 16x16x128, f4)
KERNEL sparse(i4* a, i8* b, int* places, f4* c) {
  c[THREAD] = __builtin_amdgcn_smfmac_f32_16x16x128_fp8_fp8(
      a[THREAD], b[THREAD], c[THREAD], places[THREAD], 0, 0);
}
KERNEL converts(float* x, unsigned* y) {
  const float value = x[THREAD];
  y[THREAD] = __builtin_amdgcn_cvt_pk_u8_f32(value, 2, 0x11223344);
  y[64 + THREAD] = __builtin_bit_cast(unsigned, __builtin_amdgcn_cvt_pknorm_u16(value / 65535, 2));
  const s2 codes = __builtin_amdgcn_cvt_scalef32_pk_fp8_f32(s2{7, 7}, value, -value, 5.f, true);
  y[128 + THREAD] = __builtin_bit_cast(unsigned, codes);
}
"""


@pytest.fixture(scope="module")
def kernels():
    return assembly.from_hip(_KERNELS, "gfx950", ["-O3"])


def small_integers(rng, *shape):
    return rng.integers(-8, 9, shape).astype(np.float32)


def as_operand(matrix):
    """[row or column, k] as the lanes' bytes: two runs of 16 values of k."""
    side, depth = matrix.shape
    k = 16 * (LANES // side)[:, None] + np.arange(32) // 16 * (depth // 2) + np.arange(32) % 16
    return matrix[(LANES % side)[:, None], k].astype(E4M3)


def as_result(matrix):
    side = len(matrix)
    register = np.arange(side * side // 64)
    row = register // 4 * 8 + 4 * (LANES // side)[:, None] + register % 4
    return matrix[row, (LANES % side)[:, None]]


@pytest.mark.parametrize("side", [32, 16])
def test_each_block_of_32_has_its_own_scale(kernels, side):
    rng, blocks = np.random.default_rng(0), 64 // side
    a, b = small_integers(rng, 2, side, 32 * blocks)
    c, codes = small_integers(rng, side, side), rng.integers(125, 130, (64, 4)).astype(np.uint8)
    codes[3, 1] = 255  # NaN, for row 3
    scales = np.where(codes == 255, np.nan, 2.0 ** (codes - 127.0)).reshape(blocks, side, 4)
    a_scales, b_scales = (scales[..., byte].T.repeat(32, axis=1) for byte in (1, 2))
    result = as_result(c)
    assembly.run(kernels[f"scaled{side}"], as_operand(a), as_operand(b), codes, result)
    np.testing.assert_array_equal(result, as_result(c + (a * a_scales) @ (b * b_scales).T))


def test_a_sparse_product(kernels):
    rng = np.random.default_rng(0)
    kept, b, c = small_integers(rng, 64, 16), small_integers(rng, 16, 128), np.ones((16, 16), "f4")
    places = np.sort(rng.random((64, 8, 4)).argsort()[..., :2]).reshape(64, 16)
    a = np.zeros((16, 128))
    a[(LANES % 16)[:, None], 32 * (LANES // 16)[:, None] + np.arange(16) // 2 * 4 + places] = kept
    words, result = (places << 2 * np.arange(16)).sum(1).astype(np.uint32), as_result(c)
    assembly.run(kernels["sparse"], kept.astype(E4M3), as_operand(b), words, result)
    np.testing.assert_array_equal(result, as_result(c + a @ b.T))
    with pytest.raises(cdnasim.UnknownInstruction, match="ascending"):
        assembly.run(kernels["sparse"], kept.astype(E4M3), as_operand(b), words * 0, result)


@pytest.mark.parametrize(
    ("truncate", "whole"), [(False, [0, 0, 0, 1, 2, 118, 300]), (True, [0, 0, 0, 0, 2, 117, 300])]
)
def test_converts(kernels, truncate, whole):
    x = np.resize(np.float32([np.nan, -np.inf, -3, 0.75, 2.25, 117.6, 300.2]), 64)
    y = np.zeros((3, 64), np.uint32)
    assembly.run(kernels["converts"], x, y, converts_truncate=truncate)
    assert y[0, :7].tolist() == [0x11003344 | min(n, 255) << 16 for n in whole]
    assert y[1, :7].tolist() == [0xFFFF0000 | n for n in whole]
    low, high = y[2, 2:7].view(np.uint16).reshape(-1, 2).T
    assert (low == 7).all()
    quarters = high.copy().view(E4M3).astype(np.float32).reshape(-1, 2)  # 5 has the exponent of 4
    assert quarters.tolist() == [[n, -n] for n in (-0.75, 0.1875, 0.5625, 30, 72)]


def run_v4(recipe, q, k, v, descales):
    """It leaves out wait states between matrix instructions, so only barriers are checked."""
    if not aiter_binaries.find(aiter_binaries.v4_path(recipe)):
        pytest.skip("AITER's wheel has no v4 binary; set AITER_DIR to a checkout")
    launch = aiter_binaries.v4_launch(recipe, q, k, v, descales)
    launch.run(checks=cdnasim.Check.BARRIERS)
    return launch.out


@pytest.mark.parametrize("keys", [333, 512])
def test_aiter_v4_gives_attention(keys):
    """It uses the scaled and the sparse instruction, and rounds Q a second time."""
    q, k, v = fp8_inputs(256, keys)
    descales = tuple(torch.tensor([x]) for x in (0.5, 2.0, 0.7))
    exact, _ = attention(*(x.double() * d for x, d in zip((q, k, v), descales, strict=True)))
    assert relative_error(run_v4("fp8", q, k, v, descales), exact) < 0.05


def test_aiter_v4_with_a_scale_for_every_32_channels():
    """This shows which lane's scale meets which bytes. Q carries the softmax's scale, in log2."""
    q, k, v = fp8_inputs(256, 256)
    generator = torch.Generator().manual_seed(0)
    q_codes, k_codes = (
        torch.randint(low, low + 3, (1, 256, 1, 4), generator=generator, dtype=torch.uint8)
        for low in (122, 126)
    )
    wide_q, wide_k = (
        x.double() * (codes - 127.0).exp2().repeat_interleave(32, -1)
        for x, codes in ((q, q_codes), (k, k_codes))
    )
    exact, _ = attention(wide_q, wide_k, v, scale=np.log(2))
    assert relative_error(run_v4("mxfp8", q, k, v, (q_codes, k_codes, torch.ones(1))), exact) < 0.04
