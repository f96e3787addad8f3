// Top-k for a small k: a wave keeps the best keys so far in registers, sorted by a bitonic network.
//
// A ballot filters out the keys that cannot beat the k-th best. The others wait in LDS until they
// fill a register, so a random row of n keys takes about 1 + k ln(n / k) / 64 sorts, not n / 64.
#pragma once

#include "sparse/cut.h"

namespace wavepair {

// Lanes l and l ^ kMask compare their keys, and the lower lane keeps the greater. The median of two
// keys and ~0 is their maximum, and with 0 their minimum, so no lane needs a select.
template <int kMask>
DEVICE u32 compare_exchange(u32 key) {
  constexpr int kTopBit = 31 - __builtin_clz(kMask);
  return med3(key, xor_lanes<kMask>(key), (thread_id() >> kTopBit & 1) - 1);
}

// Sorts each bitonic run of kRun lanes, greatest first.
template <int kRun>
DEVICE u32 bitonic_merge(u32 key) {
  if constexpr (kRun > 1) return bitonic_merge<kRun / 2>(compare_exchange<kRun / 2>(key));
  return key;
}

// Sorts each run. Comparing a run with its mirror image makes both its halves bitonic.
template <int kRun = kLanes>
DEVICE u32 bitonic_sort(u32 key) {
  if constexpr (kRun > 1) {
    return bitonic_merge<kRun / 2>(compare_exchange<kRun - 1>(bitonic_sort<kRun / 2>(key)));
  }
  return key;
}

// For 1 <= k <= min(n, 64 kRegisters). `waiting` is room for 128 keys in LDS, for this wave alone.
template <int kRegisters>
DEVICE Cut bitonic_top_k(auto key_at, u32 n, u32 k, u32* waiting) {
  const u32 lane = lane_id(), last = (k - 1) / kLanes;
  u32 best[kRegisters] = {}, kth = 0, count = 0;

  const auto insert = [&](u32 keys) {
    keys = bitonic_sort(keys);
    UNROLL for (u32 i = 0; i < kRegisters; ++i) {
      if (i > last) break;
      const u32 mirrored = xor_lanes<kLanes - 1>(keys), before = best[i];
      best[i] = bitonic_merge<kLanes>(max(before, mirrored));
      if (i < last) keys = bitonic_merge<kLanes>(min(before, mirrored));
      if (i == last) kth = readlane(best[i], (k - 1) % kLanes);
    }
  };
  for_each(key_at, 0, n, [&](u32, u32 key) {
    const u64 better = ballot(key > kth);
    if (key > kth) waiting[count + lanes_below(better)] = key;
    count += count_lanes(better);
    if (count < kLanes) return;
    count -= kLanes;
    sync_lanes();
    insert(waiting[count + lane]);
    sync_lanes();
  });
  sync_lanes();
  if (count) insert(lane < count ? waiting[lane] : 0);
  sync_lanes();

  u32 above = 0;
  UNROLL for (u32 keys : best) above += count_lanes(ballot(keys > kth));
  return {kth, k - above};
}

}  // namespace wavepair
