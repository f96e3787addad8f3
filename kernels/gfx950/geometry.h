// The sizes of the gfx950 kernel, and how a wave's registers hold its matrices.
//
// Both products are transposed, S' = K Q' and O' = V' P', so a lane always works for one query, and
// the scores come out of the first product in the layout that the second one reads. A "slab" is 32
// queries, keys or channels: one side of a matrix instruction. A "panel" is the 64 keys or channels
// that one instruction sums over.
//
// Lane l belongs to row l % 32 of a slab. The two lanes of a row differ in their half, l / 32.
#pragma once

#include "common/results.h"

namespace wavepair {

constexpr int kSlab = 32;
constexpr int kPanel = 64;
constexpr int kWaves = kStrips;
constexpr int kGroupWaves = 4;  // waves w and w + 4 share a SIMD
constexpr int kThreads = kWaves * kLanes;

constexpr int kStripRows = kSlab;
constexpr int kBlockKeys = 128;
constexpr int kKeySlabs = kBlockKeys / kSlab;
constexpr int kKeyPanels = kBlockKeys / kPanel;
constexpr int kChannelSlabs = kValueChannels / kSlab;

// Element r of [slab] is key or channel 32 slab + 4 half + place_in_slab(r).
using Scores = f32x16[kKeySlabs];
using Outputs = f32x16[kChannelSlabs];
DEVICE constexpr int place_in_slab(int r) { return r / 4 * 8 + r % 4; }

// Codes in the order of the scores, to be multiplied by 2^(scale - 127).
struct Probabilities {
  u32x8 panels[kKeyPanels];
  u32 scale;
};

// Codes for channels 32 slab + 16 half + 0..15 of each slab, scaled likewise.
template <int kDim>
struct Queries {
  u32x8 panels[kDim / kPanel];
  u32 scale;
};

DEVICE u32x8 join(u32x4 low, u32x4 high) {
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
}

// Two registers at a time.
DEVICE void fill(f32x16& slab, float value) {
  using u64x8 = u64 __attribute__((ext_vector_type(8)));
  u64 pair = bits_as<u64>(f32x2(value));
  pin(pair);
  slab = bits_as<f32x16>(u64x8(pair));
  pin(slab);
}

// On the matrix unit, because between jobs it idles and the vector port is full.
DEVICE void zero(Outputs& o) {
  u32x4 zeros = here(0u);
  UNROLL for (f32x16& slab : o) {
    pin(zeros);  // or one result would be copied to the other slabs
    slab = mfma_16bit<__bf16>(zeros, zeros, 0);
  }
  UNROLL for (f32x16& slab : o) pin(slab);
}

struct Lane {
  u32 id = lane_id();
  u32 row = id % kSlab;
  u32 half = id / kSlab;
};

// Combines a value over kRun-lane runs that lie side by side: with 32, the two lanes of a row.
template <int kRun = kSlab, class Combine>
DEVICE float across(float value, Combine combine) {
  const f32x2 both = bits_as<f32x2>(swap_runs<kRun>(bits_as<u32>(value), bits_as<u32>(value)));
  return combine(both[0], both[1]);
}

}  // namespace wavepair
