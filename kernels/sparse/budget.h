// The passes that spend a sequence's budget: each tile's floor, and then the cut of all its errors.
#pragma once

#include "sparse/params.h"

#include "sparse/top_k.h"

namespace wavepair {

// A wave takes a tile, whose best blocks become exact whatever the other tiles need.
struct Floor {
  static constexpr int kWaves = 4;
  static constexpr KernelInfo kInfo = sparse_info(kWaves, 0, kWaves);

  DEVICE static void run(const SparseParams& params) {
    __attribute__((shared)) static Histogram scratch[kWaves];
    const u32 tile = workgroup_id() * kWaves + wave_id(), blocks = params.keys.units;
    if (tile >= params.sequences * params.tiles_of_sequence()) return;
    for (u32 i = lane_id(); i < params.mean_blocks; i += kLanes) params.list_of(tile)[i] = 0;
    const auto errors = params.errors_of(tile);
    const auto key_at = [&](u32 block) { return errors[block]; };
    Cut cut = top_k(key_at, blocks, params.floor, scratch[wave_id()]);
    for_each(key_at, 0, blocks, [&](u32 block, u32 key) {
      if (cut.takes(key)) errors[block] = kAlwaysExact;
    });
  }
};

// A workgroup's run of one sequence's tiles, and this wave's run of those.
struct Share {
  static constexpr int kWaves = 8;

  DEVICE explicit Share(const SparseParams& params)
      : sequence(readfirstlane(workgroup_id() / params.shares)),
        number(workgroup_id() - sequence * params.shares) {
    const u32 tiles = params.tiles_of_sequence();
    const u32 first = min((number * kWaves + wave_id()) * params.wave_tiles, tiles);
    first_tile = sequence * tiles + first;
    end_tile = sequence * tiles + min(first + params.wave_tiles, tiles);
  }

  DEVICE u32 words(const SparseParams& params) const {
    return (end_tile - first_tile) * params.list_words();
  }

  u32 sequence;
  u32 number;
  u32 first_tile;
  u32 end_tile;
};

// As the steps before this one have left it.
DEVICE RadixSearch search_of(const SparseParams& params, u32 sequence) {
  if (params.step == 0) return {{0, params.budget}};
  const auto words =
      (Constant<u32>*)params.searches + 2 * (sequence * kBudgetSteps + params.step - 1);
  return {{words[0], words[1]}};
}

// A step of the radix selection is these two: every share counts its keys, and then one workgroup
// for each sequence adds up the counts.
struct Count {
  static constexpr KernelInfo kInfo = sparse_info(Share::kWaves);

  DEVICE static void run(const SparseParams& params) {
    __attribute__((shared)) static Histogram histogram;
    const Share share(params);
    const RadixSearch search = search_of(params, share.sequence);
    const auto errors = params.list_of(share.first_tile);
    if (wave_id() == 0) histogram.of_lane() = 0;
    barrier();
    for_each<8>([&](u32 i) { return errors[i]; }, 0, share.words(params),
                [&](u32, u32 key) { search.count(histogram, params.step, key); });
    barrier();
    if (wave_id()) return;
    ((Global<u32x4>*)params.histograms)[workgroup_id() * kLanes + thread_id()] =
        histogram.of_lane();
  }
};

struct Narrow {
  static constexpr int kWaves = 16;
  static constexpr KernelInfo kInfo = sparse_info(kWaves);

  DEVICE static void run(const SparseParams& params) {
    __attribute__((shared)) static Histogram sums[kWaves];
    const u32 sequence = workgroup_id();
    const auto histograms =
        (const Global<u32x4>*)params.histograms + sequence * params.shares * kLanes;
    u32x4 counts = 0;
#pragma unroll 4
    for (u32 i = thread_id(); i < params.shares * kLanes; i += kWaves * kLanes)
      counts += histograms[i];
    sums[wave_id()].of_lane() = counts;
    barrier();
    if (wave_id()) return;
    UNROLL for (int wave = 1; wave < kWaves; ++wave) counts += sums[wave].of_lane();
    RadixSearch search = search_of(params, sequence);
    search.narrow(counts, params.step);
    if (thread_id()) return;
    ((Global<u32x2>*)params.searches)[sequence * kBudgetSteps + params.step] = {search.key,
                                                                                search.ties};
  }
};

}  // namespace wavepair
