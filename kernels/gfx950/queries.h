// A wave's queries. 16-bit ones are quantized here, so they cross memory once and need no pass.
#pragma once

#include "gfx950/rows.h"

namespace wavepair {

template <int kDim>
class QueryLoader {
 public:
  // Starts the loads. Rows past the tile's end are zeros.
  DEVICE void fetch(const Fp8Arguments& args, const Tile& tile, int first_row) {
    const Lane lane;
    const Window rows = rows_of(args.q, tile, first_row, kSlab);
    const u32 row = lane.row * args.q.row_stride;
    if (args.format != Format::kFp8) {
      return load_row_with<kDim>(lane, [&](u32 byte) { return rows.load16(row + byte); }, raw_);
    }
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      raw_[slab][0] = rows.load16(row + 16 * lane.half + kSlab * slab);
      raw_[slab][1] = any_value<u32x4>();
    }
  }

  // What taking the mean from every key took from the row's scores.
  DEVICE float product_with_mean(const Fp8Arguments& args, const Tile& tile) const {
    if (__builtin_expect(!args.means.base, true)) return 0;
    RawRow<kDim> mean;
    load_row<kDim>(Lane(), args.means.address(tile.sequence, tile.kv_head, 0), mean);
    f32x16 product = {};
    with_half_type(args.format, [&]<class Half>(Half) {
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
        product = mfma_16bit<Half>(mean[i / 2][i % 2], raw_[i / 2][i % 2], product);
      }
    });
    return product[0];
  }

  DEVICE Queries<kDim> finish(const Fp8Arguments& args, bool negated) const {
    Queries<kDim> q;
    if (args.format == Format::kFp8) {
      UNROLL for (int i = 0; i < kPanels; ++i) q.panels[i] =
          join(raw_[2 * i][0], raw_[2 * i + 1][0]);
      q.scale = kUnitScale;
    } else {
      with_half_type(args.format, [&]<class Half>(Half) { q = quantize<Half>(args.rotates); });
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

  template <class Half>
  DEVICE Queries<kDim> quantize(bool rotates) const {
    WideRow<kDim> wide;
    widen_row<Half, kDim>(Lane(), rotates, raw_, wide);
    Queries<kDim> q;
    q.scale = scale_for(largest_magnitude(wide));
    UNROLL for (int i = 0; i < kPanels; ++i) {
      q.panels[i] = join(to_fp8(wide[2 * i], q.scale), to_fp8(wide[2 * i + 1], q.scale));
    }
    q.scale -= rotates ? Rotation<Half>::kGainLog2 : 0;
    return q;
  }

  RawRow<kDim> raw_;  // FP8 fills only [.][0]
};

}  // namespace wavepair
