// How a wave's registers hold its matrices on gfx942.
//
// Both products are transposed, S' = K Q' and O' = V' P'. So a lane always works for the same
// queries, and the scores leave the first product in the layout that the second one reads. An MMA
// tile is the 16x16 result of one MFMA: 16 keys or channels, by 16 queries.
//
// Lane l holds query l % 16 of each tile. The four lanes of a query differ in their quarter, l
// / 16.
#pragma once

#include "isa/gfx942.h"
#include "isa/math.h"
#include "isa/wave.h"

namespace wavepair {

constexpr int kMmaSize = 16;

struct Lane {
  u32 id = lane_id();
  u32 row = id % kMmaSize;
  u32 quarter = id / kMmaSize;

  // A chunk is 16 bytes of a row of Q or of the output, and a lane's chunk i is number 4 i +
  // quarter. This is its offset from the wave's first row.
  DEVICE u32 chunk_offset(int row_tile, int i, u32 row_stride) const {
    return row * row_stride + 16 * quarter + kMmaSize * row_tile * row_stride + 64 * i;
  }
};

template <int kRows, int kKeys, int kChannels>
struct Layout16x16 {
  static constexpr int kRowsPerWave = kRows, kBlockN = kKeys, kHeadDimV = kChannels;
  static constexpr int kRowsPerLane = kRowsPerWave / kMmaSize;
  static constexpr int kKeyTiles = kBlockN / kMmaSize;
  static constexpr int kChannelTiles = kHeadDimV / kMmaSize;

  using MmaTile = f32x4;

  // Element i of [row][tile] is key 16 tile + 4 quarter + i of the block.
  using Scores = MmaTile[kRowsPerLane][kKeyTiles];

  // Element i of [row][c] is channel c of the lane's chunk i.
  using Outputs = MmaTile[kRowsPerLane][kChannelTiles];

  DEVICE static auto& of_row(auto& tiles, int row) { return tiles[row]; }

  // Reduces a value of each row over the four lanes that hold the row.
  template <class Reduce>
  DEVICE static void reduce_rows(float (&values)[kRowsPerLane], Reduce reduce) {
    const u32 lane = lane_id();
    UNROLL for (int distance = kMmaSize; distance < kLanes; distance *= 2) {
      UNROLL for (float& value : values) value = reduce(value, bpermute(value, lane ^ distance));
    }
  }
};

}  // namespace wavepair
