// The sizes of the gfx942 kernel, and how a wave's registers hold its matrices.
//
// Both products are transposed, S' = K Q' and O' = V' P', so a lane always works for one query, and
// the scores come out of the first product in the layout that the second one reads. A "slab" is 16
// queries, 16 keys or 16 channels: one side of a matrix instruction.
//
// Lane l belongs to query l % 16 of each query slab. The four lanes of a query differ in their
// quarter, l / 16.
#pragma once

#include "common/results.h"

namespace wavepair {

constexpr int kSlab = 16;
constexpr int kHeadDim = 128;
constexpr int kWaves = kStrips;
constexpr int kGroupWaves = 4;  // waves w and w + 4 share a SIMD
constexpr int kThreads = kWaves * kLanes;

// Three slabs are the most that fit in 256 registers. Each more one cuts the LDS reads per product.
constexpr int kQuerySlabs = 3;
constexpr int kKeySlabs = 4;
constexpr int kChannelSlabs = kHeadDim / kSlab;

constexpr int kStripRows = kQuerySlabs * kSlab;
constexpr int kBlockKeys = kKeySlabs * kSlab;

// A chunk is 8 channels, or 16 bytes. A lane has 4 of a row's 16: chunks 4 i + quarter.
constexpr int kLaneChunks = 4;

using Queries = u32x4[kQuerySlabs][kLaneChunks];

// Element i of [.][slab] is key 16 slab + 4 quarter + i of the block, in fp32 and in bf16.
using Scores = f32x4[kQuerySlabs][kKeySlabs];
using Probabilities = u32x2[kQuerySlabs][kKeySlabs];

// Element i of [.][c] is channel c of the lane's chunk i.
using Outputs = f32x4[kQuerySlabs][kChannelSlabs];

struct Lane {
  u32 id = lane_id();
  u32 query = id % kSlab;
  u32 quarter = id / kSlab;

  // The byte offset of the lane's chunk i, in a window that starts at the wave's first row.
  DEVICE u32 chunk_offset(int slab, int i, u32 row_stride) const {
    return query * row_stride + 16 * quarter + kSlab * slab * row_stride + 64 * i;
  }

  // Combines a value over the four lanes of each query, for every query slab.
  template <class Combine>
  DEVICE void reduce(float (&values)[kQuerySlabs], Combine combine) const {
    UNROLL for (int distance = kSlab; distance < kLanes; distance *= 2) {
      UNROLL for (float& value : values) value = combine(value, from_lane(id ^ distance, value));
    }
  }
};

}  // namespace wavepair
