// Two ways to make e4m3 codes of probabilities. Each takes kGain * log2(weight) + anchor() for 4 n
// keys, and returns n words.
#pragma once

#include "common/manifest.h"
#include "isa/wave.h"
#include "quant/formats.h"

namespace wavepair {

// The code that a weight of 1 takes. Its mantissa must be 6/8.
struct Anchor {
  float code;
  float value;
  float log2_value;
};

// A key loses at most the weight of code 0, 2^(-code / 8) of the anchor's, to e4m3's subnormals. So
// a scale need fall only this many octaves below a row's maximum, for the row to lose under 0.5%,
// or 2^-7.75, in all.
DEVICE float needed_depth(int keys, Anchor anchor) {
  return fmax(log2(keys) - anchor.code / 8 + 7.75f, 0);
}

// Lean P. An e4m3 code is nearly linear in the logarithm of its value, eight codes to an octave, so
// code = round(8 log2(weight) + anchor) needs no exponential. At the anchor's mantissa, 6/8, the
// error of that line equals its mean error, which leaves no bias.
//
// The convert to unorm16 takes two values at once. With the permute that gathers their low bytes,
// four codes cost three instructions, where v_cvt_pk_u8_f32 would cost four.
struct LeanP {
  static constexpr PForm kPForm = PForm::kLean;
  static constexpr float kOneCode = 1.0f / 65535;
  static constexpr float kGain = 8 * kOneCode;

  // The convert's rounding is not documented. If it truncates 0.75, the anchor gains a half.
  DEVICE static float anchor(Anchor anchor) {
    float probe = 0.75f * kOneCode;
    pin_vgpr(probe);
    const bool rounds = pack_unorm16(probe, 0);
    return readfirstlane(rounds ? anchor.code * kOneCode : (anchor.code + 0.5f) * kOneCode);
  }

  template <class Values>
  DEVICE static CodesOf<Values> encode(const Values& x) {
    constexpr int kWords = sizeof(Values) / 16;
    CodesOf<Values> codes;
    UNROLL for (int i = 0; i < kWords; ++i) {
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

  DEVICE static float anchor(Anchor anchor) { return anchor.log2_value; }

  template <class Values>
  DEVICE static CodesOf<Values> encode(Values x) {
    constexpr int kWords = sizeof(Values) / 16;
    UNROLL for (int i = 0; i < 4 * kWords; ++i) x[i] = exp2(x[i]);
    CodesOf<Values> codes;
    UNROLL for (int i = 0; i < kWords; ++i) {
      codes[i] = pack_fp8<false>(x[4 * i], x[4 * i + 1], undefined<u32>());
    }
    UNROLL for (int i = 0; i < kWords; ++i) {
      codes[i] = pack_fp8<true>(x[4 * i + 2], x[4 * i + 3], codes[i]);
    }
    return codes;
  }
};

}  // namespace wavepair
