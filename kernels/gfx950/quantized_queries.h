// What every quantized QK does with a job's queries. 16-bit ones are quantized here, so they cross
// memory once and need no pass.
#pragma once

#include "common/manifest.h"
#include "quant/rows.h"
#include "quant/scales.h"

namespace wavepair {

template <class Codes, int kDim, class QueryCodes = Codes>
class QuantizedQueries {
  using Row = QuantizedRow<QueryCodes, kDim>;
  static constexpr bool kTakesFp8 = Codes::kFormat == Format::kFp8;

 public:
  using KeyFormat = Codes;
  static constexpr Format kFormat = Codes::kFormat;
  static constexpr SetOf<Format> kQueryFormats =
      set_of(Format::kBf16, Format::kFp16) | (kTakesFp8 ? set_of(Format::kFp8) : 0);
  static constexpr int kHeadDim = kDim, kRowBytes = kDim;

  DEVICE static Format query_format(Format given) {
    return kTakesFp8 || given == Format::kFp16 ? given : Format::kBf16;
  }

  struct Queries {
    u32x8 pairs[kDim / 64];  // the codes of two groups
    u32 scale;               // FP8: E8M0. INT8: the bits of the descale. MX: unused
    float mean_score;        // q . mean(K), if the pass subtracted that mean; added back to the LSE
  };

  // Only the quantizing pass rotates keys or subtracts their mean, and what it writes is not paged.
  DEVICE QuantizedQueries(const Params& params, bool paged)
      : rotates_(!paged && params.rotates),
        needs_mean_(!paged && params.removes_mean && (params.lse || params.sinks)) {}

  // Starts the load of a job's factors, a word to each lane. It must come before the stores of the
  // job before, or its use would wait for them.
  DEVICE void prefetch(auto& job) {
    if (!rotates_) return;
    const u64 row = (*job).scales.smoothing;
    const BufferResource factors(row + kQueryFactors * 2 * kDim, row ? 2 * kDim : 0);
    UNROLL for (int i = 0; i < kFactorWords; ++i) {
      factors_[i] = factors.load<u32>(4 * (kLanes * i + lane_id()));
    }
  }

  // `job` is the InLanes of `plan`.
  DEVICE Queries prepare(const RawRow<kDim>& raw, float gain, const auto& plan, auto& job) {
    Queries q;
    float mean_score = 0;
    const Format format = query_format(plan.format);
    if (UNLIKELY(needs_mean_)) {
      RawRow<kDim> mean;
      load_row(Lane(), (*job).scales.smoothing + kMeanKey * 2 * kDim, mean);
      with_half_type(format, [&]<class Half>(Half) { mean_score = dot<Half>(mean, raw); });
    }
    if (format == Format::kFp8) {
      UNROLL for (int i = 0; i < kDim / 64; ++i) q.pairs[i] = concat(raw[i][0], raw[i][1]);
      q.scale = kUnitScale;
    } else {
      with_half_type(format, [&]<class Half>(Half) {
        q = rotates_ ? quantize<Half, true>(raw, gain) : quantize<Half, false>(raw, gain);
      });
    }
    if (kTakesFp8 && UNLIKELY(plan.scales.negates_q)) {
      UNROLL for (u32x8& pair : q.pairs) pair ^= 0x80808080, pin_vgpr(pair);
    }
    UNROLL for (u32x8& pair : q.pairs) pin_vgpr(pair);  // or the loop would wait for the loads
    UNROLL for (u32& word : factors_) word = undefined<u32>();
    q.mean_score = mean_score;
    return q;
  }

  DEVICE static u32 lane_chunk(const Lane& lane, int i) { return 2 * i + lane.half; }

 private:
  static constexpr int kFactorWords = (kDim / 2 + kLanes - 1) / kLanes;

  template <class Half, bool kRotates>
  DEVICE Queries quantize(const RawRow<kDim>& raw, float gain) const {
    RawRow<kDim> factors;
    const u32 first = first_channel(Lane()) / 2;
    UNROLL for (int i = 0; i < kRotates * kDim / 4; ++i) {
      const int word = i / 8 * 16 + i % 8;
      factors[i / 8][i / 4 % 2][i % 4] = bpermute(factors_[word / kLanes], first + word % kLanes);
    }
    const Row row = Row::template of<Half, kRotates>(raw, factors, gain);
    Queries q;
    UNROLL for (int i = 0; i < kDim / 64; ++i) {
      q.pairs[i] = concat(row.codes[2 * i], row.codes[2 * i + 1]);
    }
    q.scale = kTakesFp8 ? to_e8m0(row.descale) : bit_cast<u32>(row.descale / Int8Format::kUnit);
    return q;
  }

  bool rotates_;
  bool needs_mean_;
  u32 factors_[kFactorWords];
};

}  // namespace wavepair
