// E8M0, the format of power-of-two scales, which gfx950's scaled MFMA applies for free: a byte e is
// worth 2^(e - 127).
#pragma once

#include "isa/types.h"

namespace wavepair {

constexpr u32 kUnitScale = 127;

// For a power of two. 255 is NaN as a scale, and Inf as a float.
DEVICE u32 to_e8m0(float descale) { return bit_cast<u32>(descale) >> 23 & 0xff; }
DEVICE float from_e8m0(u32 scale) { return bit_cast<float>(scale << 23); }

}  // namespace wavepair
