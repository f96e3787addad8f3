// S = Q K' in FP8, by the scaled MFMA. 16-bit queries are quantized here, so they cross memory once
// and need no pass.
#pragma once

#include "common/manifest.h"
#include "gfx950/lds_ring.h"
#include "quant/rows.h"
#include "quant/scales.h"

namespace wavepair {

template <int kDim>
class QkFp8 {
 public:
  static constexpr Format kFormat = Format::kFp8;
  static constexpr SetOf<Format> kQueryFormats = set_of(Format::kBf16, Format::kFp16, Format::kFp8);
  static constexpr int kHeadDim = kDim, kRowBytes = kDim;
  static constexpr int kSteps = kHeadDim / 64;
  static constexpr int kMfmaCycles = 64;
  static constexpr int kReadAhead = kHeadDim > 128 ? 2 : 3;  // fragments: as many as fit

  DEVICE static Format query_format(Format given) { return given; }

  struct Queries {
    u32x8 steps[kSteps];  // of each 32 channels, the codes of 16 half + 0..15
    u32 scale;            // E8M0
    float mean_score;     // q . mean(K), if the pass subtracted that mean; added back to the LSE
  };

  // Only the quantizing pass rotates keys or subtracts their mean, and what it writes is not paged.
  DEVICE QkFp8(const Params& params, bool paged)
      : rotates_(!paged && params.rotates), has_means_(!paged && params.means.base) {}

  // `job` is the InLanes of `plan`.
  DEVICE Queries prepare(const RawRow<kHeadDim>& raw, const auto& plan, auto& job) const {
    float mean_score = 0;
    if (UNLIKELY(has_means_)) mean_score = dot(raw, plan.format, (*job).scales.mean_key);
    Queries q;
    if (plan.format == Format::kFp8) {
      UNROLL for (int i = 0; i < kSteps; ++i) q.steps[i] = concat(raw[i][0], raw[i][1]);
      q.scale = kUnitScale;
    } else {
      with_half_type(plan.format, [&]<class Half>(Half) {
        q = rotates_ ? quantize<Half, true>(raw) : quantize<Half, false>(raw);
      });
    }
    if (UNLIKELY(plan.scales.negates_q)) {
      UNROLL for (u32x8& step : q.steps) step ^= 0x80808080, pin_vgpr(step);
    }
    UNROLL for (u32x8& step : q.steps) pin_vgpr(step);  // or the loop would wait for the loads
    q.mean_score = mean_score;
    return q;
  }

  // A fragment is an MFMA's A operand: a tile of keys by a step of channels, one subtile wide.
  using Fragment = u32x8;

  DEVICE static u32 lane_chunk(const Lane& lane, int i) { return 2 * i + lane.half; }

  DEVICE static Fragment read(const Ring& ring, const LaneAddresses& at, int tile, int step) {
    const u32 subtile = ring.subtile(tile * kMmaSize, step);
    return concat(ds_read_b128(at[0] + subtile), ds_read_b128(at[1] + subtile));
  }

  DEVICE static f32x16 mfma(Fragment k, const Fp8Scales::Reader& scales, const Queries& q, int step,
                            f32x16 s) {
    return mfma_32x32x64_fp8<kKeyScaleByte>(k, scales.of_keys, q.steps[step], q.scale, s);
  }

 private:
  DEVICE static float dot(const RawRow<kHeadDim>& raw, Format format, u64 key_address) {
    RawRow<kHeadDim> key;
    load_row<kHeadDim>(Lane(), key_address, key);
    f32x16 product = {};
    with_half_type(format, [&]<class Half>(Half) {
      UNROLL for (int i = 0; i < kHeadDim / 16; ++i) {
        const u32x4 k = key[i / 2][i % 2], q = raw[i / 2][i % 2];
        product = hold_inputs(mfma_32x32x16<Half>(k, q, product), k, q);
      }
    });
    return product[0];
  }

  template <class Half, bool kRotates>
  DEVICE static Queries quantize(const RawRow<kHeadDim>& raw) {
    WideRow<kHeadDim> wide;
    widen_row<Half, kHeadDim>(Lane(), kRotates, raw, wide);
    Queries q;
    q.scale = scale_for(row_amax(wide));
    UNROLL for (int i = 0; i < kSteps; ++i) {
      q.steps[i] = concat(to_fp8(wide[2 * i], q.scale), to_fp8(wide[2 * i + 1], q.scale));
      pin_vgpr(q.steps[i]);  // or the four instances would share this code, through copies
    }
    q.scale -= kRotates ? Rotation<Half>::kGainLog2 : 0;
    return q;
  }

  bool rotates_;
  bool has_means_;
};

}  // namespace wavepair
