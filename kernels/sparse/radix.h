// Top-k for any k: radix selection. Each step counts one byte of the keys that match the bytes
// found so far, highest first. Its time does not depend on k, and waves or workgroups can share a
// row by adding up their histograms.
#pragma once

#include "sparse/cut.h"

namespace wavepair {

constexpr int kRadixSteps = 4;
constexpr int kBins = 256;

// Bin b counts the byte 255 - b, and lane l looks after bins 4 l to 4 l + 3.
struct alignas(16) Histogram {
  u32 bins[kBins];
  DEVICE u32x4& of_lane() { return ((u32x4*)bins)[thread_id() % kLanes]; }
};

// Starts as {0, k}. After the last step it is the cut.
struct RadixSearch : Cut {
  DEVICE static u32 shift(u32 step) { return 24 - 8 * step; }
  DEVICE static u32 bin(u32 key, u32 step) { return ~key >> shift(step) & 0xff; }

  DEVICE void count(Histogram& histogram, u32 step, u32 own) const {
    const bool matches = (own ^ key) >> shift(step) < kBins;
    if (own && matches) add_in_lds(histogram.bins[bin(own, step)], 1);
  }

  // `counts` are the lane's bins of the whole row's histogram.
  DEVICE void narrow(u32x4 counts, u32 step) {
    const u32 sum = counts[0] + counts[1] + counts[2] + counts[3], through = prefix_sum(sum);
    u32 before = through - sum, bin = 4 * lane_id();
    UNROLL for (int i = 0; i < 3; ++i) {
      const bool is_later = bin % 4 == i && before + counts[i] < ties;
      before += is_later ? counts[i] : 0;
      bin += is_later;
    }
    const u32 holder = first_lane(ballot(through >= ties) | 1ull << (kLanes - 1));
    key |= (kBins - 1 - readlane(bin, holder)) << shift(step);
    ties -= readlane(before, holder);
  }
};

// For 1 <= k <= n, by one wave.
DEVICE Cut radix_top_k(auto key_at, u32 n, u32 k, Histogram& histogram) {
  RadixSearch search{{0, k}};
#pragma nounroll
  for (u32 step = 0; step < kRadixSteps; ++step) {
    histogram.of_lane() = 0;
    sync_lanes();
    for_each_key(key_at, 0, n, [&](u32, u32 key) { search.count(histogram, step, key); });
    sync_lanes();
    search.narrow(histogram.of_lane(), step);
  }
  return search;
}

}  // namespace wavepair
