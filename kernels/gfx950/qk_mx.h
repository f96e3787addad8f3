// S = Q K' with K in MXFP6 or MXFP4, by the scaled MFMA, at twice the rate of FP8.
//
// Q stays in registers, and the MFMA is as fast for any mix of the two. So Q is always in MXFP6,
// which halves the square of MXFP4's error.
#pragma once

#include "gfx950/qk_8bit.h"
#include "quant/mx_formats.h"

namespace wavepair {

template <Format kKeys, int kDim, class Keys = MxFormat<kKeys>,
          class QueryCodes = MxFormat<Format::kMxfp6>>
struct QkMx : QuantizedQueries<Keys, kDim, QueryCodes> {
  using QuantizedQueries<Keys, kDim, QueryCodes>::QuantizedQueries;
  using Fragment = u32x8;  // an MX vector for each lane, with its scale
  static constexpr int kSteps = kDim / 64;
  static constexpr int kReadAhead = 3;
  static constexpr int kEarlyQueryLoads = 4;  // the folded softmax needs their registers

  static constexpr auto read = QkFp8<kDim>::read;

  DEVICE static f32x16 mfma(Fragment k, const auto& /*scales*/, const auto& q, int step, f32x16 s) {
    const u32x8& words = q.pairs[step];
    return mfma_scaled_32x32x64<0, Keys::kMfmaFormat, QueryCodes::kMfmaFormat>(
        k, k[Keys::kScaleWord], words, words[QueryCodes::kScaleWord], s);
  }

  DEVICE static IdentityMap score_map(const auto& /*q*/, const auto& /*scales*/) { return {}; }
};

}  // namespace wavepair
