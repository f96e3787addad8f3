// fp32 to bf16 under AITER's three rules. gfx942 has no instruction for it.
#pragma once

#include "common/manifest.h"
#include "isa/math.h"

namespace wavepair {

// The bf16 is the high half of the result. Rounding up could carry a NaN into the sign bit, so the
// two nearest rules make every NaN 0x7fff, as AITER does.
template <Rounding kRounding>
DEVICE u32 round_to_high_half(float x) {
  const u32 bits = bit_cast<u32>(x);
  if (kRounding == Rounding::kTowardZero) return bits;
  const u32 half = kRounding == Rounding::kNearestAway ? 0x8000 : 0x7fff + (bits >> 16 & 1);
  return x != x ? 0x7fff0000 : bits + half;
}

template <Rounding kRounding>
DEVICE u32 pack_bf16(float low, float high) {
  return high_halves(round_to_high_half<kRounding>(low), round_to_high_half<kRounding>(high));
}

}  // namespace wavepair
