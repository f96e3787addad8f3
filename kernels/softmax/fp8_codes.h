// Two ways to make e4m3 codes of probabilities. Each takes kGain * log2(weight) + anchor() for 16
// keys, where a weight of 1 is to become the anchor's code.
#pragma once

#include "common/manifest.h"
#include "isa/math.h"
#include "isa/wave.h"

namespace wavepair {

// The code of a key at row_max, and its value. Codes reach one octave higher: 126, the last before
// NaN.
constexpr float kAnchorCode = 118;
constexpr float kAnchorValue = 224;

// Lean P. An e4m3 code is nearly linear in the logarithm of its value, eight codes to an octave, so
// code = round(8 log2(weight) + 118) needs no exponential. At the anchor's mantissa, 6/8, the error
// of that line equals its mean error, which leaves no bias.
//
// The convert to unorm16 takes two values at once. With the permute that gathers their low bytes,
// four codes cost three instructions, where v_cvt_pk_u8_f32 would cost four.
struct LeanP {
  static constexpr PForm kPForm = PForm::kLean;
  static constexpr float kOneCode = 1.0f / 65535;
  static constexpr float kGain = 8 * kOneCode;

  // The convert's rounding is not documented. If it truncates 0.75, the anchor gains a half.
  DEVICE static float anchor() {
    float probe = 0.75f * kOneCode;
    pin_vgpr(probe);
    const bool rounds = pack_unorm16(probe, 0);
    return readfirstlane(rounds ? kAnchorCode * kOneCode : (kAnchorCode + 0.5f) * kOneCode);
  }

  DEVICE static u32x4 encode(const f32x16& x) {
    u32x4 codes;
    UNROLL for (int i = 0; i < 4; ++i) {
      codes[i] = even_bytes(pack_unorm16(x[4 * i], x[4 * i + 1]),
                            pack_unorm16(x[4 * i + 2], x[4 * i + 3]));
    }
    return codes;
  }
};

// Exact P: the exponential, then the FP8 convert.
struct ExactP {
  static constexpr PForm kPForm = PForm::kExact;
  static constexpr float kGain = 1;

  DEVICE static float anchor() { return 7.80735492f; }  // log2(kAnchorValue)

  DEVICE static u32x4 encode(f32x16 x) {
    UNROLL for (int i = 0; i < 16; ++i) x[i] = exp2(x[i]);
    u32x4 codes;
    UNROLL for (int i = 0; i < 4; ++i) {
      codes[i] = pack_fp8<false>(x[4 * i], x[4 * i + 1], undefined<u32>());
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      codes[i] = pack_fp8<true>(x[4 * i + 2], x[4 * i + 3], codes[i]);
    }
    return codes;
  }
};

}  // namespace wavepair
