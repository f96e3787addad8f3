// The pass that makes block 0 of the keys that lie farthest from their mean.
#pragma once

#include "sparse/params.h"

#include "sparse/partition.h"

namespace wavepair {

// A workgroup takes a head, whose keys Features has ranked.
struct Outliers {
  static constexpr int kWaves = 16, kMostKeys = 128;
  static constexpr KernelInfo kInfo = sparse_info(kWaves);

  DEVICE static void run(const SparseParams& params) {
    __attribute__((shared)) static Histogram histogram;
    const HeadOfTokens own{params.keys, true, workgroup_id(), 0};
    const u32 n = params.keys.x.rows, k = params.keys.unit;
    const Team<kWaves> team(n);
    const auto key_at = [norms = own.part<u32>(params.keys.ranked)](u32 i) { return norms[i]; };
    Cut cut = radix_top_k<kWaves>(key_at, n, k, histogram, bound(team, key_at));
    const u32 taken = team.skip_earlier_waves(cut, key_at);
    const auto with_token = [](u32 token, u32 key) { return u32x2{key, token}; };
    partition<team.kDepth>(team.first, team.end, key_at, with_token, cut, taken, k,
                           own.part<u32>(params.keys.order));
  }

 private:
  // What some key in each of kMostKeys parts of the row reaches. Most norms share their first byte,
  // and would queue for its bin if all were counted.
  DEVICE static u32 bound(const Team<kWaves>& team, auto key_at) {
    __attribute__((shared)) static u32 bounds[kWaves];
    constexpr int kPartLanes = kWaves * kLanes / kMostKeys;
    const auto least = [](u32 a, u32 b) { return min(a, b); };
    u32 own = 0;
    for_each<Team<kWaves>::kDepth>(key_at, team.first, team.end,
                                   [&](u32, u32 key) { own = max(own, key); });
    own = butterfly<1, kPartLanes / 2>(own, [](u32 a, u32 b) { return max(a, b); });
    own = butterfly<kPartLanes, kLanes / 2>(own, least);
    if (lane_id() == 0) bounds[team.wave()] = own;
    barrier();
    return butterfly<1, kWaves / 2>(bounds[lane_id() % kWaves], least);
  }
};

}  // namespace wavepair
