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
  using Chunk = typename Layout::Chunk;
  static constexpr int kChannels = Layout::kChunkChannels,
                       kChunks = Layout::kHeadDimV / kChannels / 4;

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
      UNROLL for (int i = 0; i < kChunks; ++i) {
        const auto x = [&](int c) { return channel(o, row, i, c) * normalizer; };
        Chunk chunk;
        UNROLL for (int c = 0; c < kChannels; c += 2) {
          chunk[c / 2] = pack_output<Half, Config::PV::kRounding>(x(c), x(c + 1));
        }
        out.store(lane.chunk_offset<Chunk>(row, i, params.out), chunk);
        sched_barrier();  // each store leaves while the next chunk is rounded
      }
    }
  }

  DEVICE static void store_partial(Global<Partial<Layout>>* partial, const Lane& lane,
                                   const Outputs& o, float descale, const Stats& stats) {
    UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
      const int query = kMmaSize * row + lane.row;
      UNROLL for (int i = 0; i < kChunks; ++i) {
        const auto x = [&](int c) { return channel(o, row, i, c); };
        UNROLL for (int c = 0; c < kChannels; c += 4) {
          partial->outputs[query][(kChannels * (4 * i + lane.quarter) + c) / 4] =
              f32x4{x(c), x(c + 1), x(c + 2), x(c + 3)} * descale;
        }
      }
      if (lane.quarter == 0) partial->stats[query] = bit_cast<f32x4>(stats[row]);
    }
  }

  // Channel c of the lane's chunk i.
  DEVICE static float channel(const Outputs& o, int row, int i, int c) {
    return o[row][i / 4 * kChannels + c][i % 4];
  }
};

}  // namespace wavepair
