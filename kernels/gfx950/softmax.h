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

// Both encoders take kGain * log2(weight) + anchor(), for four keys.

// An e4m3 code is nearly linear in the logarithm of its value, eight codes to an octave, so no
// exponential is needed. The chord's error at the anchor's mantissa, 6/8, equals its mean error.
struct LeanCodes {
  static constexpr float kGain = 8;

  // The convert's rounding is not documented, so it is tried.
  DEVICE static float anchor() {
    float probe = 0.75f;
    pin(probe);
    return uniform(insert_byte(probe, 0, 0) ? kAnchorCode : kAnchorCode + 0.5f);
  }

  DEVICE static u32x4 encode(const f32x16& x) {
    u32x4 codes;
    UNROLL for (int byte = 0; byte < 4; ++byte) {
      UNROLL for (int i = 0; i < 4; ++i) {
        codes[i] = insert_byte(x[4 * i + byte], byte, byte ? codes[i] : any_value<u32>());
      }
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
  DEVICE explicit Softmax(float scale_log2)
      : scale_(uniform(scale_log2)),
        gained_scale_(uniform(scale_log2 * Codes::kGain)),
        anchor_(Codes::anchor()) {}

  // The codes of the rows so far, in the units of the latest block. See RowSummer.
  f32x4 sums = {};

  // Turns a block's scores into probabilities, and rescales the outputs if it must.
  DEVICE void step(Scores& s, Probabilities& p, Outputs& o) {
    float peak = s[0][0];
    UNROLL for (int i = 1; i < 16 * kKeySlabs; ++i) peak = maximum(peak, s[i / 16][i % 16]);
    peak = across(peak, maximum);
    float level = fma(peak, scale_, level_offset_);
    if (__builtin_expect(any_lane(!(level <= kReferenceLevel + kHeadroom)), false)) {
      level = move_reference(peak, s, o);
    }

    p.scale = u32(fmax(level, kReferenceLevel - kDepth));
    const float bias = fma(float(p.scale), -Codes::kGain, code_offset_);
    UNROLL for (int i = 0; i < 2; ++i) sums[i] = __builtin_ldexpf(sums[i], sums_scale_ - p.scale);
    sums_scale_ = p.scale;
    UNROLL for (int panel = 0; panel < kKeyPanels; ++panel) {
      p.panels[panel] = join(encode(s[2 * panel], bias), encode(s[2 * panel + 1], bias));
      pin(p.panels[panel]);  // or this work would sink into the matrix phase
    }
    pin(sums);
  }

  DEVICE RowTotals totals() const {
    constexpr float kReferenceWeight = kAnchorValue / (1 << (kUnitScale - u32(kReferenceLevel)));
    const float sum = __builtin_ldexpf(sums[0] + sums[1], sums_scale_ - kUnitScale);
    return {reference_, sum, sum * (1 / kReferenceWeight)};
  }

 private:
  // A level is log2(weight) + kReferenceLevel. Rounded down, a block's highest is its scale.
  static constexpr float kReferenceLevel = kUnitScale - 8;
  static constexpr float kHeadroom =
      4;                               // less is more accurate, and takes the slow path more often
  static constexpr float kDepth = 64;  // lower scales would let `sums` overflow

  DEVICE u32x4 encode(f32x16 x, float bias) const {
    UNROLL for (int i = 0; i < 16; ++i) x[i] = fma(x[i], gained_scale_, bias);
    return Codes::encode(x);
  }

  // Returns the peak's new level. A NaN or an infinite score makes the whole row NaN.
  DEVICE float move_reference(float peak, Scores& s, Outputs& o) {
    float reference = maximum(reference_, peak);
    reference = fma(reference, 0, reference);
    const float shrink = exp2((reference_ - reference) * scale_);
    UNROLL for (f32x16& slab : o) slab *= shrink;
    UNROLL for (int i = 0; i < 2; ++i) sums[i] *= shrink;
    reference_ = reference;

    // An offset's rounding scales every weight of the row, and must stay far below half a code. So
    // a huge reference is subtracted from the scores exactly, in this block and in all later ones.
    const bool huge = __builtin_fabsf(reference * scale_) > 4096;
    const float subtracted = huge ? reference : 0;
    if (any_lane(huge)) {
      UNROLL for (f32x16& slab : s) slab -= subtracted, pin(slab);
    }
    const float offset = fma(reference - subtracted, -scale_, kReferenceLevel);
    level_offset_ = huge ? kInfinity : offset;
    code_offset_ = fma(offset, Codes::kGain, anchor_);
    return fma(peak - subtracted, scale_, offset);
  }

  float scale_;
  float gained_scale_;
  float anchor_;
  float reference_ = kLowestFloat;
  float level_offset_ = kInfinity;  // infinite to force the slow path
  float code_offset_ = 0;
  u32 sums_scale_ = kUnitScale;
};

}  // namespace wavepair
