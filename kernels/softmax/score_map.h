// From what an 8-bit MFMA leaves in its accumulator to the score q . k. It is applied to a block's
// maximum, and folded into the multiply-add that every score takes anyway.
#pragma once

#include "isa/math.h"

namespace wavepair {

// The accumulator holds the score: 16-bit MFMAs, and the scaled MFMA.
struct IdentityMap {
  DEVICE float operator()(float accumulator) const { return accumulator; }
  DEVICE float slope(float gain) const { return gain; }
  DEVICE float intercept(float /*slope*/, float bias) const { return bias; }
  DEVICE bool is_coarse(float /*scale_log2*/) const { return false; }
  DEVICE void mark_applied() {}
};

// score = (accumulator - origin) * descale, where only integer MFMAs have an origin.
template <bool kHasOrigin>
struct LinearMap {
  // The descale stays positive, so that a mask's -inf stays -inf.
  DEVICE static LinearMap of(float q_descale, float k_descale, float origin) {
    return {fma(q_descale, k_descale, 0x1p-80f), origin};
  }

  DEVICE float operator()(float accumulator) const { return (accumulator - origin) * descale; }

  // gain * score + bias = accumulator * slope + intercept
  DEVICE float slope(float gain) const { return gain * descale; }
  DEVICE float intercept(float slope, float bias) const {
    return kHasOrigin ? fma(slope, -origin, bias) : bias;
  }

  // The intercept is rounded to 2^-24 of the origin's share. If this is true, that could shift
  // every code by an eighth or more, and the map must instead be applied to each score.
  DEVICE bool is_coarse(float scale_log2) const {
    return kHasOrigin && !(origin * scale_log2 * descale <= 0x1p18f);
  }

  // After it has been applied to each score.
  DEVICE void mark_applied() { *this = {1, 0}; }

  float descale;
  float origin;
};

}  // namespace wavepair
