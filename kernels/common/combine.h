// Split-KV: the partial results of a split tile, and the kernel that combines them, in fp32 and in
// a fixed order.
#pragma once

#include "common/row_stats.h"

namespace wavepair {

// One wave tile's result for one KV split, in the workspace.
template <class Layout>
struct Partial {
  f32x4 outputs[Layout::kRowsPerWave][Layout::kHeadDimV / 4];  // not yet divided by the row sum
  f32x4 stats[Layout::kRowsPerWave];                           // RowStats

  DEVICE static Global<Partial>* at(const Params& params, u32 number, u32 wave) {
    return (Global<Partial>*)params.partials + (number * kWaves + wave);
  }
};

// A thread takes a chunk of 8 channels, and a workgroup kRows rows of one wave tile.
template <class Layout>
struct Combine {
  static constexpr int kThreads = 256;
  static constexpr int kThreadsPerRow = Layout::kHeadDimV / 8;
  static constexpr int kRows = kThreads / kThreadsPerRow;
  static constexpr int kWorkgroupsPerWaveTile = Layout::kRowsPerWave / kRows;
  static_assert(Layout::kRowsPerWave % kRows == 0, "a workgroup must stay within one wave tile");

  // `pack(low, high)` rounds two channels to the output's type.
  template <class Pack>
  DEVICE static void run(const Params& params, Pack pack) {
    const Schedule& schedule = params.schedule;
    const u32 number = workgroup_id() / kWorkgroupsPerWaveTile;
    const u32 split_tile = number / kWaves, wave = number % kWaves;
    const int row = workgroup_id() % kWorkgroupsPerWaveTile * kRows + thread_id() / kThreadsPerRow;
    const int chunk = thread_id() % kThreadsPerRow;
    const Tile tile =
        locate_tile<Layout::kRowsPerWave>(params, schedule.first_split_tile + split_tile);
    const WaveTile rows = wave_tile_of<Layout::kRowsPerWave>(params, tile, wave);
    if (row >= rows.queries || 16u * chunk >= params.out.row_bytes) return;

    RowStats all{kLowestFloat, 0, 0};
    f32x4 o[2] = {};
#pragma unroll 4
    for (u32 split = 0; split < schedule.kv_splits.value; ++split) {
      const auto partial =
          Partial<Layout>::at(params, partial_number(schedule, split_tile, split), wave);
      const auto one = bit_cast<RowStats>(f32x4(partial->stats[row]));
      const float row_max = fmax(all.row_max, one.row_max);
      const float acc_scale = exp2((all.row_max - row_max) * params.scale_log2);
      const float weight = exp2((one.row_max - row_max) * params.scale_log2);
      all = {row_max, all.row_sum * acc_scale + one.row_sum * weight,
             all.exact_sum * acc_scale + one.exact_sum * weight};
      UNROLL for (int i = 0; i < 2; ++i) {
        o[i] = o[i] * acc_scale + partial->outputs[row][2 * chunk + i] * weight;
      }
    }

    const RowEnd end(all, params, rows.head);
    float channels[8];
    UNROLL for (int i = 0; i < 8; ++i) channels[i] = o[i / 4][i % 4] * end.normalizer;
    const WaveRows out(params.out, rows);
    u32x4 packed;
    UNROLL for (int i = 0; i < 4; ++i) packed[i] = pack(channels[2 * i], channels[2 * i + 1]);
    out.buffer().store(row * out.stride + 16 * chunk, packed);
    if (params.lse && chunk == 0) store_lse(params, rows, row, end.lse);
  }
};

}  // namespace wavepair
