// How a wave's registers hold its matrices on gfx950.
//
// Both products are transposed, S' = K Q' and O' = V' P'. So a lane always works for one query, and
// the scores leave the first product in the layout that the second one reads. An MMA tile is the
// 32x32 result of one MFMA: 32 keys or channels, by the wave's 32 queries. A step is the channels
// or keys that one MFMA sums over.
//
// Lane l holds query l % 32. The two lanes of a query differ in their half, l / 32, and take the
// keys of a tile in turns of four:
//
//   key        0 1 2 3 | 4 5 6 7 | 8 9 10 11 | 12 13 14 15 | 16 ...
//   half       0       | 1       | 0         | 1           | 0
//   register   0 1 2 3 | 0 1 2 3 | 4 5  6  7 |  4  5  6  7 | 8 ...
#pragma once

#include "common/params.h"
#include "isa/gfx950.h"
#include "isa/math.h"
#include "isa/wave.h"

namespace wavepair {

constexpr int kMmaSize = 32;

struct Lane {
  u32 id = lane_id();
  u32 row = id % kMmaSize;
  u32 half = id / kMmaSize;
};

// Register r of a tile holds its key or channel 4 half + index_in_tile(r).
DEVICE constexpr int index_in_tile(int r) { return r / 4 * 8 + r % 4; }

// Reduces a value over the two lanes of a row.
template <class Reduce>
DEVICE float reduce_row(float value, Reduce reduce) {
  const f32x2 both = bit_cast<f32x2>(permlane_swap<32>(bit_cast<u32>(value), bit_cast<u32>(value)));
  return reduce(both[0], both[1]);
}

template <int kKeys, int kChannels>
struct Layout32x32 {
  static constexpr int kRowsPerWave = kMmaSize, kBlockN = kKeys, kHeadDimV = kChannels;
  static constexpr int kRowsPerLane = 1;
  static constexpr int kKeyTiles = kBlockN / kMmaSize;
  static constexpr int kChannelTiles = kHeadDimV / kMmaSize;

  using MmaTile = f32x16;
  using Scores = MmaTile[kKeyTiles];
  using Outputs = MmaTile[kChannelTiles];

  DEVICE static auto& of_row(auto& tiles, int /*row*/) { return tiles; }

  using Lane = wavepair::Lane;
  DEVICE static int query(const Lane& lane, int /*row*/) { return lane.row; }
  DEVICE static int first_key(const Lane& lane) { return 4 * lane.half; }

  // Bit n of `hidden` is for key 32 group + first_key + n.
  DEVICE static void hide(Scores& s, int /*row*/, int group, u32 hidden) {
    MmaTile& tile = s[group];
    UNROLL for (int r = 0; r < 16; ++r) tile[r] = hide_if_bit(tile[r], hidden, index_in_tile(r));
    pin_vgpr(tile);
  }

  // The same where most tiles are wholly seen or wholly hidden.
  DEVICE static void hide_range(Scores& s, int row, int group, u32 hidden) {
    constexpr u32 kOwnKeys = 0x0f0f0f0f;
    if (!any_lane(hidden & kOwnKeys)) return;
    if (any_lane(~hidden & kOwnKeys)) return hide(s, row, group, hidden);
    u64 pair = bit_cast<u64>(u32x2(pin_sgpr(bit_cast<u32>(-kInfinity))));
    pin_vgpr(pair);  // for 64-bit moves
    pin_vgpr(s[group] = bit_cast<f32x16>(Vector<u64, 8>(pair)));
  }

  template <class Reduce>
  DEVICE static void reduce_rows(float (&values)[kRowsPerLane], Reduce reduce) {
    values[0] = reduce_row(values[0], reduce);
  }

  // By MFMA, because between jobs the matrix pipe idles and the vector port is full.
  DEVICE static void zero(Outputs& o) {
    u32x4 zeros = pin_sgpr(0u);
    UNROLL for (f32x16& tile : o) {
      pin_vgpr(zeros);  // or one result would be copied to the other tiles
      tile = mfma_32x32x16<__bf16>(zeros, zeros, 0);
    }
    UNROLL for (f32x16& tile : o) pin_vgpr(tile);
  }
};

}  // namespace wavepair
