// Instructions of gfx942.
#pragma once

#include "isa/math.h"

namespace wavepair {

constexpr int kLdsBytes = 64 * 1024;

// `maximum`, for values with no sign bit. They order as integers do, with NaN on top.
DEVICE float maximum_magnitude(float a, float b) {
  return bit_cast<float>(max(bit_cast<u32>(a), bit_cast<u32>(b)));
}

// sum + both fp16 halves of `pair`, in fp32. The factor is hidden, or the compiler would convert
// each half first.
DEVICE float add_halves(u32 pair, float sum) {
  const auto halves = bit_cast<Vector<_Float16, 2>>(pair);
  float one = 1;
  asm("" : "+s"(one));
  return fma(halves[1], one, fma(halves[0], one, sum));
}

// ---- FP8: e4m3fnuz, up to 240. It has no -0, and that code is its only NaN. ----

constexpr bool kFp8IsFnuz = true;
constexpr u32 kFp8TopExponent = 6;  // [2^6, 2^7) is the last octave that it has whole

// As `pack_fp8`, for a / unit and b / unit, where unit is a power of two.
template <bool kHighHalf>
DEVICE u32 pack_scaled_fp8(float a, float b, float unit, u32 word) {
  return pack_fp8<kHighHalf>(a * reciprocal(unit), b * reciprocal(unit), word);
}

// ---- Matrix instructions. Each returns c + a b for 16x16 results, in 16 cycles. ----
//
// Lane l holds quarter l / 16 of the values of k, for row l % 16 of a and for column l % 16 of b,
// and rows 4 (l / 16) + 0..3 of that column of c.

template <class Half>
DEVICE f32x4 mfma_16x16x16(u32x2 a, u32x2 b, f32x4 c) {
  if constexpr (__is_same(Half, __bf16)) {
    using Four = Vector<short, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Four>(a), bit_cast<Four>(b), c, 0, 0,
                                                     0);
  } else {
    using Four = Vector<_Float16, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Four>(a), bit_cast<Four>(b), c, 0, 0, 0);
  }
}

DEVICE f32x4 mfma_16x16x32_fp8(u32x2 a, u32x2 b, f32x4 c) {
  return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(bit_cast<long>(a), bit_cast<long>(b), c, 0, 0,
                                                    0);
}

// c and the result are int32, in the type of a tile.
DEVICE f32x4 mfma_16x16x32_i8(u32x2 a, u32x2 b, f32x4 c) {
  return bit_cast<f32x4>(__builtin_amdgcn_mfma_i32_16x16x32_i8(
      bit_cast<long>(a), bit_cast<long>(b), bit_cast<Vector<int, 4>>(c), 0, 0, 0));
}

}  // namespace wavepair
