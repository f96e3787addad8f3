// The passes that write what attention reads: each tile's list, and the order of the tiles.
#pragma once

#include "common/block_list.h"
#include "sparse/budget.h"

namespace wavepair {

// A workgroup takes the share that it counted. A tile's list replaces its errors.
struct Lists {
  static constexpr KernelInfo kInfo = sparse_info(Share::kWaves);

  DEVICE static void run(const SparseParams& params) {
    const Share share(params);
    Cut cut = search_of(params, share.sequence);

    // The last histograms say how many ties lie in earlier shares.
    const auto histograms =
        (const Global<Histogram>*)params.histograms + share.sequence * params.shares;
    const u32 bin = RadixSearch::bin(cut.key, kBudgetSteps - 1);
    u32 tied = 0;
    for_each([&](u32 i) { return histograms[i].bins[bin]; }, 0, share.number,
             [&](u32, u32 count) { tied += count; });
    cut.skip(wave_sum(tied));
    const auto errors = params.list_of(share.first_tile);
    Team<Share::kWaves>(0, share.words(params)).skip_earlier_waves(cut, [&](u32 i) {
      return errors[i];
    });

    for (u32 tile = share.first_tile; tile < share.end_tile; ++tile) write(params, tile, cut);
  }

 private:
  DEVICE static void write(const SparseParams& params, u32 tile, Cut& cut) {
    const u32 lane = lane_id(), means = params.mean_blocks;
    const auto list = params.list_of(tile), errors = params.errors_of(tile);
    const auto hidden = (Global<u64>*)params.lists.hidden + u64(tile) * params.hidden_words() / 2;
    const u32 mean_rows = 32 * params.hidden_words();
    for (u32 i = lane; i < means; i += kLanes) list[i] = i;
    u32 count = means;
    for_each([&](u32 block) { return errors[block]; }, 0, params.keys.units,
             [&](u32 block, u32 key) {
               const bool takes = cut.takes(key) | (key == kAlwaysExact);
               const u64 taken = ballot(takes),
                         hides = taken | ballot(block >= params.whole_blocks);
               if (takes) list[count + lanes_below(taken)] = means + block;
               if (lane == 0 && block < mean_rows) hidden[block / kLanes] = hides;
               count += count_lanes(taken);
             });
    const u32 padding = ceil_div(params.keys.units, kLanes) + lane;
    if (padding * kLanes < mean_rows) hidden[padding] = ~0ull;
    if (lane == 0) ((Global<u32>*)params.counts)[tile] = count;
    if (!params.lists.scales) return;

    const u32 head = readfirstlane(tile / params.queries.units / params.group);
    const auto scales = (const Global<u32>*)params.kv_scales.address(0, head, 0);
    const auto listed = (Global<u32>*)params.lists.scales + u64(tile) * params.list_words();
    sync_lanes();
    for_each([&](u32 i) { return scales[list[i]]; }, 0, count,
             [&](u32 i, u32 word) {
               if (i < count) listed[i] = word;
             });
  }
};

// Longest first, by a stable counting sort in one workgroup. Lengths within half an octave count as
// equal, so the tiles that run together are of few heads, whose keys can stay in the last cache.
struct Jobs {
  static constexpr int kWaves = 16;
  static constexpr KernelInfo kInfo = sparse_info(kWaves);

  DEVICE static void run(const SparseParams& params) {
    __attribute__((shared)) static Histogram histograms[kWaves];
    const Team<kWaves> team(params.sequences * params.tiles_of_sequence());
    const auto count_of = [&](u32 tile) { return ((const Global<u32>*)params.counts)[tile]; };
    const auto bin_of = [](u32 count) { return ~(bit_cast<u32>(2.0f * count) >> 22) % kBins; };
    Histogram& own = histograms[team.wave()];
    own.of_lane() = 0;
    sync_lanes();
    for_each(count_of, team.first, team.end, [&](u32 tile, u32 count) {
      if (tile < team.end) add_in_lds(own.bins[bin_of(count)], 1);
    });
    barrier();

    // Each count becomes the place of this wave's next tile of that length.
    u32x4 all = 0, places = 0;
    UNROLL for (u32 wave = 0; wave < kWaves; ++wave) {
      if (wave == team.wave()) places = all;
      all += histograms[wave].of_lane();
    }
    const u32 sum = all[0] + all[1] + all[2] + all[3];
    u32 before = prefix_sum(sum) - sum;
    UNROLL for (int i = 0; i < 4; ++i) places[i] += before, before += all[i];
    barrier();
    own.of_lane() = places;

    for_each<1>(count_of, team.first, team.end, [&](u32 tile, u32 count) {
      const u32 bin = bin_of(count);
      u64 alike = ballot(tile < team.end);
      UNROLL for (u32 bit = 1; bit < kBins; bit *= 2) {
        const u64 set = ballot(bin & bit);
        alike &= bin & bit ? set : ~set;
      }
      sync_lanes();
      const u32 place = own.bins[bin] + lanes_below(alike);
      sync_lanes();
      if (tile >= team.end) return;
      const u32 head = tile / params.queries.units;
      ((Global<u32x8>*)params.lists.jobs)[place] =
          bit_cast<u32x8>(ListedJob{.sequence = head / params.queries.heads,
                                    .head = head % params.queries.heads,
                                    .tile = tile % params.queries.units,
                                    .mean_blocks = params.mean_blocks,
                                    .first_entry = tile * params.list_words(),
                                    .entries = count,
                                    .first_hidden_word = tile * params.hidden_words(),
                                    .padding = 0});
      add_in_lds(own.bins[bin], 1);
    });
  }
};

}  // namespace wavepair
