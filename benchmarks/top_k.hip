// Each strategy of kernels/sparse/top_k.h as a kernel, for top_k.py and the tests. A wave takes a
// row, and writes the indices of its top k in ascending order.

#include "sparse/top_k.h"

using namespace wavepair;

constexpr int kRows = 4;

DEVICE void choose(const float* scores, u32* chosen, u32 n, u32 k, auto find_cut) {
  __attribute__((shared)) static Histogram scratch[kRows];
  const u32 row = workgroup_id() * kRows + wave_id();
  const auto key_at = [&](u32 i) { return rank_key(((const Global<float>*)scores)[row * n + i]); };
  Cut cut = find_cut(key_at, scratch[wave_id()]);
  u32 count = 0;
  for_each(key_at, 0, n, [&](u32 index, u32 key) {
    const bool taken = cut.takes(key);
    if (taken) ((Global<u32>*)chosen)[row * k + count + lanes_below(ballot(taken))] = index;
    count += count_lanes(ballot(taken));
  });
}

#define STRATEGY(name, ...)                                                                 \
  KERNEL(kRows* kLanes) name(const float* scores, u32* chosen, u32 n, u32 k) {              \
    choose(scores, chosen, n, k, [&](auto key_at, Histogram& lds) { return __VA_ARGS__; }); \
  }

STRATEGY(bitonic, bitonic_top_k<8>(key_at, n, k, lds.bins))
STRATEGY(radix, radix_top_k(key_at, n, k, lds))
STRATEGY(adaptive, top_k(key_at, n, k, lds))
