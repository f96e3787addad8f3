// Writes a wave's rows: finished, or as one part of a split tile.
#pragma once

#include "common/rounding.h"
#include "gfx942/geometry.h"

namespace wavepair {

template <Rounding kRounding>
DEVICE void store_finished(const Params& args, const Strip& strip, const Lane& lane,
                           const Outputs& o, const RowTotals (&totals)[kQuerySlabs]) {
  const Window out = StripRows(args.out, strip).window();
  UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
    const float normalizer = totals[slab].normalizer();
    UNROLL for (int i = 0; i < kLaneChunks; ++i) {
      float chunk[8];
      UNROLL for (int c = 0; c < 8; ++c) chunk[c] = o[slab][c][i] * normalizer;
      out.store16(lane.chunk_offset(slab, i, args.out.row_stride), pack_bf16<kRounding>(chunk));
      keep_order();  // each store leaves while the next chunk is rounded
    }
  }
  if (!args.lse || lane.quarter != 0) return;
  UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
    store_lse(args, strip, kSlab * slab + lane.query, totals[slab]);
  }
}

DEVICE void store_partial(const Params& args, u32 slot, u32 wave, const Lane& lane,
                          const Outputs& o, const RowTotals (&totals)[kQuerySlabs]) {
  const auto partial = Partial<kStripRows>::at(args, slot, wave);
  UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
    const int row = kSlab * slab + lane.query;
    UNROLL for (int i = 0; i < kLaneChunks; ++i) {
      UNROLL for (int c = 0; c < 8; c += 4) {
        partial->weighted_values[row][2 * (4 * i + lane.quarter) + c / 4] =
            f32x4{o[slab][c][i], o[slab][c + 1][i], o[slab][c + 2][i], o[slab][c + 3][i]};
      }
    }
    if (lane.quarter == 0) partial->totals[row] = bits_as<f32x4>(totals[slab]);
  }
}

}  // namespace wavepair
