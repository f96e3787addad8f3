// Adaptive top-k of one row, by one wave.
#pragma once

#include "sparse/bitonic.h"
#include "sparse/radix.h"

namespace wavepair {

constexpr int kBitonicRegisters = 2;

// Where the network is the faster in the cycle model; benchmarks/top_k.py prints both.
DEVICE bool suits_bitonic(u32 n, u32 k) { return k <= kBitonicRegisters * kLanes && 16 * k <= n; }

// For 1 <= k <= n. `key_at(i)` is a `rank_key`, and `scratch` is in LDS, for this wave alone.
DEVICE Cut top_k(auto key_at, u32 n, u32 k, Histogram& scratch) {
  if (suits_bitonic(n, k)) return bitonic_top_k<kBitonicRegisters>(key_at, n, k, scratch.bins);
  return radix_top_k(key_at, n, k, scratch);
}

}  // namespace wavepair
