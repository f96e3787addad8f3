// OCP's microscaling formats, which only gfx950 has: MXFP6 (e2m3) and MXFP4 (e2m1). Each 32 values
// of a row are a vector, with an E8M0 scale of its own.
#pragma once

#include "common/params.h"
#include "isa/gfx950.h"
#include "isa/wave.h"
#include "quant/e8m0.h"

namespace wavepair {

// A vector is padded to the 32 bytes that it would have in FP8, so the same loaders serve it:
//
//   word    0 1 2 3   4 5     6       7
//   MXFP6   codes     codes   scale   0
//   MXFP4   codes     0       scale   0
template <Format kWhich>
struct MxFormat {
  static constexpr Format kFormat = kWhich;
  static constexpr int kScaleWord = 6;
  static constexpr MfmaFormat kMfmaFormat = kWhich == Format::kMxfp6 ? kE2m3 : kE2m1;

  // NaN and Inf have no code, so they make the scale NaN.
  DEVICE static u32x8 encode(f32x16 a, f32x16 b) {
    float amax = 0;
    UNROLL for (int i = 0; i < 16; ++i) amax = maximum(maximum(amax, fabs(a[i])), fabs(b[i]));
    const float unit = med3(amax * (1 / kLimit), 0x1p-120f, 0x1p126f);
    const float descale = bit_cast<float>((bit_cast<u32>(unit) + 0x7fffff) & 0x7f800000);
    if (UNLIKELY(any_lane(!(amax < kInfinity)))) {  // what the converts make of them is not defined
      UNROLL for (int i = 0; i < 16; ++i) {
        a[i] = med3(a[i], kLowestFloat, -kLowestFloat),
        b[i] = med3(b[i], kLowestFloat, -kLowestFloat);
      }
    }

    u32x8 words = 0;
    if constexpr (kWhich == Format::kMxfp6) {
      const auto codes = pack_fp6(a, b, descale);
      UNROLL for (int i = 0; i < 6; ++i) words[i] = codes[i];
    } else {
      words.lo = pack_fp4(a, b, descale);
    }
    words[kScaleWord] = to_e8m0(fma(amax, 0, descale));
    return words;
  }

 private:
  // The most that amax / descale may be: half a step above the last code, 7.5 or 6.
  static constexpr float kLimit = kWhich == Format::kMxfp6 ? 7.75f : 7;
};

}  // namespace wavepair
