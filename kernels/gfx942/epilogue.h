// Stores a wave's rows: finished, or as the partial result of one KV split.
#pragma once

#include "common/combine.h"
#include "gfx942/layout.h"
#include "gfx942/rounding.h"

namespace wavepair {

template <class Config>
struct Epilogue {
  using Layout = typename Config::Layout;
  using Outputs = typename Layout::Outputs;
  using Stats = RowStats[Layout::kRowsPerLane];
  static_assert(Layout::kChannelTiles == 8, "element i of the tiles must make up one chunk");

  DEVICE static void store_output(const Params& params, const WaveTile& rows, const Lane& lane,
                                  const Outputs& o, float descale, const Stats& stats) {
    float normalizers[Layout::kRowsPerLane];
    UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
      const RowEnd end(stats[row], params, rows.head);
      normalizers[row] = end.normalizer * descale;
      if (params.lse && lane.quarter == 0)
        store_lse(params, rows, Layout::query(lane, row), end.lse);
    }
    with_half_type(Config::QK::query_format(params.format),
                   [&]<class Half>(Half) { store_rows<Half>(params, rows, lane, o, normalizers); });
  }

  template <class Half>
  DEVICE static void store_rows(const Params& params, const WaveTile& rows, const Lane& lane,
                                const Outputs& o,
                                const float (&normalizers)[Layout::kRowsPerLane]) {
    const BufferResource out = WaveRows(params.out, rows).buffer();
    UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
      float normalizer = normalizers[row];
      pin_vgpr(normalizer);  // or the two types would share the products, and no store start early
      UNROLL for (int i = 0; i < 4; ++i) {
        u32x4 chunk;
        UNROLL for (int c = 0; c < 8; c += 2) {
          chunk[c / 2] = pack_output<Half, Config::PV::kRounding>(o[row][c][i] * normalizer,
                                                                  o[row][c + 1][i] * normalizer);
        }
        out.store(lane.chunk_offset(row, i, params.out.row_stride), chunk);
        sched_barrier();  // each store leaves while the next chunk is rounded
      }
    }
  }

  DEVICE static void store_partial(Global<Partial<Layout>>* partial, const Lane& lane,
                                   const Outputs& o, float descale, const Stats& stats) {
    UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
      const int query = kMmaSize * row + lane.row;
      UNROLL for (int i = 0; i < 4; ++i) {
        UNROLL for (int c = 0; c < 8; c += 4) {
          partial->outputs[query][2 * (4 * i + lane.quarter) + c / 4] =
              f32x4{o[row][c][i], o[row][c + 1][i], o[row][c + 2][i], o[row][c + 3][i]} * descale;
        }
      }
      if (lane.quarter == 0) partial->stats[query] = bit_cast<f32x4>(stats[row]);
    }
  }
};

}  // namespace wavepair
