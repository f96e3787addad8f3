// How a wave's registers hold its matrices on gfx942.
//
// Both products are transposed, S' = K Q' and O' = V' P'. So a lane always works for the same
// queries, and the scores leave the first product in the layout that the second one reads. An MMA
// tile is the 16x16 result of one MFMA: 16 keys or channels, by 16 queries.
//
// Lane l holds query l % 16 of each tile. A query's four lanes differ in their quarter, l / 16.
#pragma once

#include "common/params.h"
#include "isa/gfx942.h"
#include "isa/math.h"
#include "isa/memory.h"
#include "isa/wave.h"

namespace wavepair {

constexpr int kMmaSize = 16;
constexpr int kFragmentBytes = 16 * kLanes;  // see lds.h

struct Lane {
  u32 id = lane_id();
  u32 row = id % kMmaSize;
  u32 quarter = id / kMmaSize;

  // A row of Q or of the output is cut into chunks, and a lane's chunk i is number 4 i + quarter.
  // This is its offset from the wave's first row.
  template <class Chunk = u32x4>
  DEVICE u32 chunk_offset(int row_tile, int i, u32 row_stride) const {
    return row * row_stride + chunk_byte<Chunk>(0) + kMmaSize * row_tile * row_stride +
           4 * sizeof(Chunk) * i;
  }

  // The same in a tensor whose head may be narrower than the kernel's.
  template <class Chunk>
  DEVICE u32 chunk_offset(int row_tile, int i, const Tensor& tensor) const {
    return offset_within_row(chunk_offset<Chunk>(row_tile, i, tensor.row_stride),
                             chunk_byte<Chunk>(i), tensor.row_bytes);
  }

  template <class Chunk>
  DEVICE u32 chunk_byte(int i) const {
    return sizeof(Chunk) * (4 * i + quarter);
  }
};

// Reduces a value over the four lanes of a row.
template <class Reduce>
DEVICE float reduce_row(float value, Reduce reduce) {
  const u32 lane = lane_id();
  value = reduce(value, bpermute(value, lane ^ kMmaSize));
  return reduce(value, bpermute(value, lane ^ 2 * kMmaSize));
}

template <int kRows, int kKeys, int kChannels>
struct Layout16x16 {
  static constexpr int kRowsPerWave = kRows, kBlockN = kKeys, kHeadDimV = kChannels;
  static constexpr int kRowsPerLane = kRowsPerWave / kMmaSize;
  static constexpr int kKeyTiles = kBlockN / kMmaSize;
  static constexpr int kChannelTiles = kHeadDimV / kMmaSize;

  using MmaTile = f32x4;

  // Element i of [row][tile] is key 16 tile + 4 quarter + i of the block.
  using Scores = MmaTile[kRowsPerLane][kKeyTiles];

  // A panel is 16 keys by 16 chunks: what one wave loads of a block. A chunk has 8 channels, or 4
  // if a panel would be wider than the head.
  static constexpr int kChunkChannels = min(kChannelTiles, 8);
  using Chunk = Vector<u32, kChunkChannels / 2>;

  // Where fragment i of K lies in a stage, when a row has kOfRow fragments and a panel kOfPanel.
  template <int kOfRow, int kOfPanel>
  DEVICE static int place_of_keys(int i) {
    return (i / kOfRow + kKeyTiles * (i % kOfRow / kOfPanel)) * kOfPanel + i % kOfRow % kOfPanel;
  }

  // Element i of [row][kChunkChannels * panel + c] is channel c of the lane's chunk 4 panel + i.
  using Outputs = MmaTile[kRowsPerLane][kChannelTiles];

  DEVICE static auto& of_row(auto& tiles, int row) { return tiles[row]; }

  using Lane = wavepair::Lane;
  DEVICE static int query(const Lane& lane, int row) { return kMmaSize * row + lane.row; }
  DEVICE static int first_key(const Lane& lane) { return 4 * lane.quarter; }

  // Bit n of `hidden` is for key 32 group + first_key + n.
  DEVICE static void hide(Scores& s, int row, int group, u32 hidden) {
    UNROLL for (int n = 0; n < 2; ++n) {
      MmaTile& tile = s[row][2 * group + n];
      UNROLL for (int i = 0; i < 4; ++i) tile[i] = hide_if_bit(tile[i], hidden, kMmaSize * n + i);
      pin_vgpr(tile);
    }
  }

  static constexpr auto hide_range = hide;  // its tiles are too small for a short cut to pay

  // The lane that loaded the values which this lane multiplies. Row 4 a + b of a tile of V' comes
  // from chunk 4 b + a, so that a lane's outputs are whole chunks.
  DEVICE static u32 value_loading_lane(const Lane& lane) {
    return kMmaSize * lane.quarter + lane.row % 4 * 4 + lane.row / 4;
  }

  DEVICE static bool some_lane_of_every_row(bool condition) {
    const u64 lanes = ballot(condition);
    const u32 halves = lanes | lanes >> 32;
    return (halves | halves << 16) >= 0xffff0000;
  }

  // `reduce_row` for every row tile, with their latencies overlapped.
  template <class Reduce>
  DEVICE static void reduce_rows(float (&values)[kRowsPerLane], Reduce reduce) {
    const u32 lane = lane_id();
    UNROLL for (int distance = kMmaSize; distance < kLanes; distance *= 2) {
      UNROLL for (float& value : values) value = reduce(value, bpermute(value, lane ^ distance));
    }
  }
};

// A wave has as many queries as fit in 256 registers: each further 16 cut the LDS reads per MFMA.
// A block has as many keys as fit in LDS twice, and in the registers that are left.
template <int kDim>
struct Tiling;
template <>
struct Tiling<64> : Layout16x16</*queries=*/64, /*keys=*/64, /*head dim of V=*/64> {};
template <>
struct Tiling<128> : Layout16x16<48, 64, 128> {};
template <>
struct Tiling<192> : Layout16x16<48, 32, 128> {};
template <>
struct Tiling<256> : Layout16x16<32, 32, 256> {};

}  // namespace wavepair
