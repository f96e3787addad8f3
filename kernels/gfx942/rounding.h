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

// fp16 has an instruction, and is always rounded to nearest even.
template <class Half, Rounding kRounding>
DEVICE u32 pack_output(float low, float high) {
  if (__is_same(Half, _Float16)) return pack_16bit<_Float16>(low, high);
  return high_halves(round_to_high_half<kRounding>(low), round_to_high_half<kRounding>(high));
}

}  // namespace wavepair
