// Online softmax into e4m3, after ZYFA.
//
// A key's weight is 2^((score - reference) * scale), times a constant. Each row's largest weight in
// a block sets a power-of-two scale for that block, which puts its code in the top octave of e4m3.
// So a block far below the row's maximum loses nothing, and the reference need not follow the
// maximum for the sake of range. It moves only so that a dominant key has no rounding error.
#pragma once

#include "gfx950/scales.h"

namespace wavepair {

// The reference's own code, and its value. Codes reach one octave higher: 126, the last before NaN.
constexpr float kAnchorCode = 118;
constexpr float kAnchorValue = 224;

// Both encoders take kGain * log2(weight) + anchor(), for a slab of keys.

// An e4m3 code is nearly linear in the logarithm of its value, eight codes to an octave, so no
// exponential is needed. The chord's error at the anchor's mantissa, 6/8, equals its mean error.
//
// The convert to 16-bit fractions takes two values at once. With the permute that gathers their low
// bytes, four codes cost three instructions, where v_cvt_pk_u8_f32 would cost four.
struct LeanCodes {
  static constexpr float kCode = 1.0f / 65535;
  static constexpr float kGain = 8 * kCode;

  // The convert's rounding is not documented, so it is tried.
  DEVICE static float anchor() {
    float probe = 0.75f * kCode;
    pin(probe);
    return uniform(pack_fractions(probe, 0) ? kAnchorCode * kCode : (kAnchorCode + 0.5f) * kCode);
  }

  DEVICE static u32x4 encode(const f32x16& x) {
    u32x4 codes;
    UNROLL for (int i = 0; i < 4; ++i) {
      codes[i] = even_bytes(pack_fractions(x[4 * i], x[4 * i + 1]),
                            pack_fractions(x[4 * i + 2], x[4 * i + 3]));
    }
    return codes;
  }
};

struct ExactCodes {
  static constexpr float kGain = 1;

  DEVICE static float anchor() { return 7.80735492f; }  // log2(kAnchorValue)

  DEVICE static u32x4 encode(f32x16 x) {
    UNROLL for (int i = 0; i < 16; ++i) x[i] = exp2(x[i]);
    u32x4 codes;
    UNROLL for (int i = 0; i < 4; ++i) {
      codes[i] = insert_fp8<false>(x[4 * i], x[4 * i + 1], any_value<u32>());
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      codes[i] = insert_fp8<true>(x[4 * i + 2], x[4 * i + 3], codes[i]);
    }
    return codes;
  }
};

template <class Codes>
class Softmax {
 public:
  DEVICE Softmax(float scale_log2, float anchor)
      : scale_(scale_log2), gained_scale_(scale_log2 * Codes::kGain), anchor_(anchor) {}

  // The row's weights so far, in units of the latest block's scale. RowSummer adds to it.
  f32x4 sums = {};

  // Chooses a block's scale, and rescales the outputs if it must.
  DEVICE void survey(Scores& s, Probabilities& p, Outputs& o) {
    float peak = floor_;
    UNROLL for (int i = 0; i < 16 * kKeySlabs; ++i) peak = maximum(peak, s[i / 16][i % 16]);
    peak = across(peak, maximum);
    const float level = fma(peak, scale_, level_offset_);
    const bool outgrown = any_lane(!(level <= kReferenceLevel + kHeadroom));
    const u32 old_scale = sums_scale_;
    take_level(level);  // while the branch waits for the comparison
    pin(sums_scale_);
    pin(bias_);
    if (__builtin_expect(outgrown, false)) take_level(move_reference(peak, s, o));
    p.scale = sums_scale_;
    UNROLL for (int i = 0; i < 2; ++i) sums[i] = __builtin_ldexpf(sums[i], old_scale - p.scale);
    pin(sums);
  }

  // Then turns a panel of its scores into codes.
  DEVICE void encode(const Scores& s, int panel, Probabilities& p) {
    keep_order();
    align_code();
    keep_order();
    p.panels[panel] = join(encode(s[2 * panel]), encode(s[2 * panel + 1]));
    pin(p.panels[panel]);  // or this work would sink into the matrix phase
    keep_order();
  }

  DEVICE RowTotals totals() const {
    constexpr float kReferenceWeight = kAnchorValue / (1 << (kUnitScale - u32(kReferenceLevel)));
    const float sum = __builtin_ldexpf(sums[0] + sums[1], sums_scale_ - kUnitScale);
    return {reference_, sum, sum * (1 / kReferenceWeight)};
  }

 private:
  // A level is log2(weight) + kReferenceLevel. Rounded down, a block's highest is its scale.
  static constexpr float kReferenceLevel = kUnitScale - 8;

  // How far a peak may rise above the reference. Less is more accurate, but rescales more often.
  static constexpr float kHeadroom = 4;

  // How far a scale may fall below it. Much further, and `sums` would overflow.
  static constexpr float kDepth = 64;

  DEVICE void take_level(float level) {
    sums_scale_ = u32(level);
    bias_ = fma(__builtin_floorf(level), -Codes::kGain, code_offset_);
    keep_order();
  }

  DEVICE u32x4 encode(f32x16 x) const {
    UNROLL for (int i = 0; i < 16; ++i) x[i] = fma(x[i], gained_scale_, bias_);
    return Codes::encode(x);
  }

  // Returns the peak's new level. A NaN or an infinite score makes the whole row NaN.
  DEVICE float move_reference(float peak, Scores& s, Outputs& o) {
    float reference = maximum(reference_, peak);
    reference = fma(reference, 0, reference);
    const float shrink = exp2((reference_ - reference) * scale_);
    if (any_lane(reference_ != kLowestFloat)) {
      UNROLL for (f32x16& slab : o) slab *= shrink, pin(slab);
    }
    UNROLL for (int i = 0; i < 2; ++i) sums[i] *= shrink;
    reference_ = reference;

    // An offset's rounding scales every weight of the row, and must stay far below half a code. So
    // a huge reference is subtracted from the scores exactly, in this block and in all later ones.
    // A NaN row gets codes of 0, since a NaN code would reach another row's sum.
    const bool huge = !(__builtin_fabsf(reference * scale_) <= 4096);
    const float subtracted = huge ? reference : 0;
    if (any_lane(huge)) {
      UNROLL for (f32x16& slab : s) {
        UNROLL for (int i = 0; i < 16; ++i) slab[i] = fmax(slab[i] - subtracted, -kInfinity);
        pin(slab);
      }
    }
    const float offset = fma(huge ? 0 : reference, -scale_, kReferenceLevel);
    level_offset_ = huge ? kInfinity : offset;
    code_offset_ = fma(offset, Codes::kGain, anchor_);
    floor_ = huge ? -kInfinity : fma(reciprocal(scale_), -kDepth, reference);
    return fmax(fma(peak - subtracted, scale_, offset), kReferenceLevel - kDepth);
  }

  float scale_;
  float gained_scale_;
  float anchor_;
  float reference_ = kLowestFloat;
  float level_offset_ = kInfinity;  // infinite to force the slow path
  float code_offset_ = 0;
  float floor_ = -kInfinity;  // the score at kDepth
  float bias_;
  u32 sums_scale_ = kUnitScale;
};

}  // namespace wavepair
