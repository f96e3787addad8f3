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

// Starts as {0, k}, and ends as the cut.
struct RadixSearch : Cut {
  DEVICE static u32 shift(u32 step) { return 24 - 8 * step; }
  DEVICE static u32 bin(u32 key, u32 step) { return ~key >> shift(step) & 0xff; }

  DEVICE void count(Histogram& histogram, u32 step, u32 own, u32 least = 1) const {
    const bool matches = (own ^ key) >> shift(step) < kBins;
    if (own >= least && matches) add_in_lds(histogram.bins[bin(own, step)], 1);
  }

  // `counts` are the lane's bins of the whole row's histogram. Returns whether the cut is known:
  // once all the keys of a bin are wanted, their other bytes do not matter.
  DEVICE bool narrow(u32x4 counts, u32 step) {
    const u32 sum = counts[0] + counts[1] + counts[2] + counts[3], through = prefix_sum(sum);
    u32 before = through - sum, bin = 4 * lane_id(), count = counts[0];
    UNROLL for (int i = 1; i < 4; ++i) {
      const bool is_later = before + count < ties;
      before += is_later ? count : 0;
      count = is_later ? counts[i] : count;
      bin += is_later;
    }
    const u32 holder = first_lane(ballot(through >= ties) | 1ull << (kLanes - 1));
    key |= (kBins - 1 - readlane(bin, holder)) << shift(step);
    ties -= readlane(before, holder);
    if (ties != readlane(count, holder)) return step == kRadixSteps - 1;
    key = max(key, 1u);  // 0 is padding
    return true;
  }
};

// The waves that share a row: one, or a whole workgroup. Each takes a run of it.
template <int kWaves>
struct Team {
  static constexpr int kDepth = kWaves > 4 ? 12 : 4;  // a large team has a long row, in memory

  DEVICE static u32 wave() { return kWaves > 1 ? wave_id() : 0; }
  DEVICE static void sync() { kWaves > 1 ? barrier() : sync_lanes(); }

  DEVICE explicit Team(u32 n) {
    const u32 share = (n + kWaves * kLanes - 1) / (kWaves * kLanes) * kLanes;
    first = min(wave() * share, n);
    end = min(first + share, n);
  }

  DEVICE Team(u32 first, u32 end) : first(first), end(end) {}

  // Moves the cut on to this wave's run, and returns how many keys the earlier runs take.
  DEVICE u32 skip_earlier_waves(Cut& cut, auto key_at) const {
    if constexpr (kWaves == 1) return 0;
    __attribute__((shared)) static u32x2 counts[kWaves];
    u32x2 own = 0;
    for_each<kDepth>(key_at, first, end, [&](u32, u32 key) {
      own += {count_lanes(ballot(key > cut.key)), count_lanes(ballot(key == cut.key))};
    });
    const u32 lane = lane_id();
    if (lane == 0) counts[wave()] = own;
    barrier();
    const u32x2 each = lane < wave() ? counts[lane] : 0;
    const u32 tied = min(wave_sum(each[1]), cut.ties);
    cut.skip(tied);
    return wave_sum(each[0]) + tied;
  }

  u32 first;
  u32 end;
};

// For 1 <= k <= n. At least k keys must reach `bound`.
template <int kWaves = 1>
DEVICE Cut radix_top_k(auto key_at, u32 n, u32 k, Histogram& histogram, u32 bound = 1) {
  const Team<kWaves> team(n);
  RadixSearch search{{0, k}};
#pragma nounroll
  for (u32 step = 0;; ++step) {
    if (team.wave() == 0) histogram.of_lane() = 0;
    team.sync();
    for_each<Team<kWaves>::kDepth>(key_at, team.first, team.end, [&](u32, u32 key) {
      search.count(histogram, step, key, max(bound, 1u));
    });
    team.sync();
    const u32x4 counts = histogram.of_lane();
    team.sync();
    // A whole bin is only those of its keys that were counted.
    if (search.narrow(counts, step)) return {max(search.key, bound), search.ties};
  }
}

}  // namespace wavepair
