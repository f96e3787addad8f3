// fp32 to bf16 under AITER's three rules. gfx942 has no instruction for it.
#pragma once

#include "common/manifest.h"

namespace wavepair {

// The bf16 is the high half of the result. Rounding up could carry a NaN into the sign bit, so the
// two nearest rules make every NaN 0x7fff, as AITER does.
template <Rounding kRounding>
DEVICE u32 round_to_high_half(float x) {
  const u32 bits = bits_as<u32>(x);
  if (kRounding == Rounding::kTowardZero) return bits;
  const u32 half = kRounding == Rounding::kNearestAway ? 0x8000 : 0x7fff + (bits >> 16 & 1);
  return x != x ? 0x7fff0000 : bits + half;
}

template <Rounding kRounding>
DEVICE u32x4 pack_bf16(const float (&x)[8]) {
  u32x4 packed;
  UNROLL for (int i = 0; i < 4; ++i) {
    packed[i] = high_halves(round_to_high_half<kRounding>(x[2 * i]),
                            round_to_high_half<kRounding>(x[2 * i + 1]));
  }
  return packed;
}

// A probability rounded to bf16 but kept as a float, so that the row sum can add exactly what the
// matrix unit multiplies.
//
// Nearest: 65535 p is 65536 p - p, in which p keeps only its top 8 bits; taking that from 65536 p
// leaves them. NaN stays NaN with no guard. Ties go to even under both nearest rules, since p is
// itself only good to one fp32 ulp.
template <Rounding kRounding>
DEVICE float round_probability(float p) {
  if (kRounding == Rounding::kTowardZero) return bits_as<float>(bits_as<u32>(p) & 0xffff0000);
  return fma(p, 65536.0f, p * -65535.0f);
}

}  // namespace wavepair
