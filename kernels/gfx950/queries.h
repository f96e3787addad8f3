// A wave's queries. 16-bit ones are quantized here, so they cross memory once and need no pass.
#pragma once

#include "gfx950/rows.h"

namespace wavepair {

// A job's queries are loaded in batches while the job before it ends. FP8 fills the first half.
template <int kDim>
class QueryLoader {
 public:
  static constexpr int kBatchLoads = kDim == 128 ? 4 : 3;  // more would fill the memory queue
  static constexpr int kBatches = kDim / 16 / kBatchLoads;

  // An FP8 lane has runs of 16 bytes where a 16-bit one has runs of 32.
  DEVICE QueryLoader(const Params& args, const Lane& lane) : is_fp8_(args.format == Format::kFp8) {
    const u32 run = is_fp8_ ? 16 : 32;
    offsets_[0] = lane.row * args.q.row_stride + run * lane.half;
    offsets_[1] = offsets_[0] + (48 - run);
    UNROLL for (u32& offset : offsets_) pin(offset);
  }

  DEVICE void aim(const Window& rows) { rows_ = rows; }

  DEVICE void fetch(int batch) {
    if (is_fp8_ && batch >= kBatches / 2) return;
    UNROLL for (int i = batch * kBatchLoads; i < (batch + 1) * kBatchLoads; ++i) {
      raw_[i / 2][i % 2] = rows_.load16(offsets_[i % 2] + i / 2 * 64);
    }
  }

  DEVICE void fetch_from(int first) {
    UNROLL for (int i = first * kBatchLoads; i < kDim / 16; ++i) {
      raw_[i / 2][i % 2] = any_value<u32x4>();  // or what FP8 skips would hold registers
    }
    UNROLL for (int batch = first; batch < kBatches; ++batch) fetch(batch);
  }

  // For the first job. The wait in `finish` is one instruction for all jobs, and would otherwise
  // have to cover the stores that later ones issue after their loads.
  DEVICE void await() { UNROLL for (int i = 0; i < kDim / 16; ++i) pin(raw_[i / 2][i % 2]); }

  // What taking the mean from every key took from the row's scores.
  DEVICE float product_with_mean(Format format, u64 mean_key) const {
    RawRow<kDim> mean;
    load_row<kDim>(Lane(), mean_key, mean);
    f32x16 product = {};
    with_half_type(format, [&]<class Half>(Half) {
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
        product = mfma_16bit<Half>(mean[i / 2][i % 2], raw_[i / 2][i % 2], product);
      }
    });
    return product[0];
  }

  DEVICE Queries<kDim> finish(Format format, bool rotates, bool negated) const {
    Queries<kDim> q;
    if (format == Format::kFp8) {
      UNROLL for (int i = 0; i < kPanels; ++i) q.panels[i] = join(raw_[i][0], raw_[i][1]);
      q.scale = kUnitScale;
    } else {
      with_half_type(format, [&]<class Half>(Half) {
        q = rotates ? quantize<Half, true>() : quantize<Half, false>();
      });
    }
    if (__builtin_expect(negated, false)) {
      UNROLL for (u32x8& panel : q.panels) panel ^= 0x80808080, pin(panel);
    }
    UNROLL for (u32x8& panel : q.panels) pin(panel);  // or the loop would wait for the loads
    return q;
  }

 private:
  static constexpr int kSlabs = kDim / kSlab;
  static constexpr int kPanels = kDim / kPanel;

  template <class Half, bool kRotates>
  DEVICE Queries<kDim> quantize() const {
    WideRow<kDim> wide;
    widen_row<Half, kDim>(Lane(), kRotates, raw_, wide);
    Queries<kDim> q;
    q.scale = scale_for(largest_magnitude(wide));
    UNROLL for (int i = 0; i < kPanels; ++i) {
      q.panels[i] = join(to_fp8(wide[2 * i], q.scale), to_fp8(wide[2 * i + 1], q.scale));
      pin(q.panels[i]);  // or the variants would share this code, through copies
    }
    q.scale -= kRotates ? Rotation<Half>::kGainLog2 : 0;
    return q;
  }

  bool is_fp8_;
  u32 offsets_[2];
  Window rows_{0, 0};
  RawRow<kDim> raw_;
};

}  // namespace wavepair
