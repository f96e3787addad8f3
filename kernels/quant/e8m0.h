// E8M0, the format of power-of-two scales, which gfx950's scaled MFMA applies for free: a byte e is
// worth 2^(e - 127).
#pragma once

#include "isa/types.h"

namespace wavepair {

constexpr u32 kUnitScale = 127;
constexpr u32 kNanScale = 255;

// The scale that takes a largest magnitude into [128, 256), within e4m3's 448. It is at least 9, so
// a caller may take up to 8 more from it.
DEVICE u32 scale_for(float amax) { return max(bit_cast<u32>(amax) >> 23, 16u) - 7; }

}  // namespace wavepair
