// Joins the parts of split tiles, in fp32 and in a fixed order.
#pragma once

#include "common/manifest.h"
#include "common/results.h"

namespace wavepair {

constexpr int kMergeThreads = 256;
constexpr int kMergeThreadsPerRow = kValueChannels / 8;
constexpr int kMergeRows = kMergeThreads / kMergeThreadsPerRow;

template <int kRows>
constexpr KernelInfo merge_info(Format output, Rounding rounding) {
  return {.role = Role::kCombine,
          .threads = kMergeThreads,
          .dtypes = set_of(output),
          .rounding = rounding,
          .head_dim_v = kValueChannels,
          .wave_rows = kRows,
          .waves = kStrips,
          .partial_row_bytes = sizeof(Partial<kRows>) / kRows,
          .workgroup_rows = kMergeRows};
}

// Each strip of a split tile has kRows / kMergeRows workgroups. `pack` rounds eight channels.
template <int kRows, class Pack>
DEVICE void merge(const Params& args, Pack pack) {
  static_assert(kRows % kMergeRows == 0);
  const Schedule& schedule = args.schedule;
  const u32 number = workgroup_id() / (kRows / kMergeRows);
  const u32 split_tile = number / kStrips, index = number % kStrips;
  const int row =
      workgroup_id() % (kRows / kMergeRows) * kMergeRows + thread_id() / kMergeThreadsPerRow;
  const int chunk = thread_id() % kMergeThreadsPerRow;
  const Tile tile = locate_tile<kRows>(args, schedule.first_split_tile + split_tile);
  const Strip strip = strip_of<kRows>(args, tile, index);
  if (row >= strip.queries) return;

  RowTotals all{kLowestFloat, 0, 0};
  f32x4 values[2] = {};
#pragma unroll 4
  for (u32 part = 0; part < schedule.kv_splits.value; ++part) {
    const auto partial = Partial<kRows>::at(args, slot_of(schedule, split_tile, part), index);
    const auto one = bits_as<RowTotals>(f32x4(partial->totals[row]));
    const float reference = fmax(all.reference, one.reference);
    const float old_weight = exp2((all.reference - reference) * args.scale_log2);
    const float weight = exp2((one.reference - reference) * args.scale_log2);
    all = {reference, all.sum * old_weight + one.sum * weight,
           all.exact_sum * old_weight + one.exact_sum * weight};
    UNROLL for (int i = 0; i < 2; ++i) {
      values[i] = values[i] * old_weight + partial->weighted_values[row][2 * chunk + i] * weight;
    }
  }

  float channels[8];
  UNROLL for (int i = 0; i < 8; ++i) channels[i] = values[i / 4][i % 4] * all.normalizer();
  const StripRows out(args.out, strip);
  out.window().store16(row * out.stride + 16 * chunk, pack(channels));
  if (args.lse && chunk == 0) store_lse(args, strip, row, all);
}

}  // namespace wavepair
