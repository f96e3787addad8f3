// K and V on their way from memory, through LDS, to the matrix unit.
//
// LDS holds two blocks of K and two of V, each as 16 fragments. A fragment is 16 bytes for every
// lane: the A operands of two matrix instructions. The first group of waves stages K and the second
// V, a slab of keys to a wave, and each lane writes one slot of each of the slab's four fragments:
//
//        lane l loads                              and writes to fragment i
//   K    key l / 4, chunks 4 i + l % 4             that chunk
//   V    keys 4 (l / 16) + 0..3, chunk l % 16      channels 2 i and 2 i + 1 of its four keys
//
// So V is transposed on the way, for 16 permutes a lane, and needs no pass or copy of its own.
#pragma once

#include "common/kv_rows.h"
#include "gfx942/geometry.h"

namespace wavepair {

constexpr int kFragmentBytes = 16 * kLanes;
constexpr int kBlockFragments = kKeySlabs * kLaneChunks;
constexpr int kBlockBytes = kBlockFragments * kFragmentBytes;
constexpr int kKeyBlocksAt = 0;
constexpr int kValueBlocksAt = 2 * kBlockBytes;
constexpr int kLdsBytes = 4 * kBlockBytes;
static_assert(kBlockBytes == kBlockKeys * kHeadDim * 2);
static_assert(kLdsBytes <= 64 * 1024);
static_assert(kKeySlabs == kGroupWaves && kSlab == kRowsPerRead);

// A lane's place in the fragments of one of two alternating blocks.
class FragmentCursor {
 public:
  // `writer` is the lane that wrote the slot. LDS serves eight lanes at once, such as 0-3 and
  // 20-23, which want writers 0, 4, 8, 12, 17, 21, 25, 29. Flipping bit 1 where bit 3 is set puts
  // those in slots 0, 4, 10, 14, 17, 21, 27, 31, which differ modulo 8 and so share no bank.
  DEVICE FragmentCursor(u32 first_byte, u32 writer)
      : byte_(first_byte + 16 * (writer ^ (writer >> 2 & 2))) {
    pin(byte_);
  }

  DEVICE u32x4& operator[](int fragment) const {
    __attribute__((shared)) alignas(16) static char lds[kLdsBytes];
    return *(u32x4*)(lds + byte_ + fragment * kFragmentBytes);
  }

  DEVICE void next_block() { byte_ ^= kBlockBytes; }

 private:
  u32 byte_;
};

DEVICE FragmentCursor key_fragments(const Lane& lane) {
  return {kKeyBlocksAt, 4 * lane.query + lane.quarter};
}

// Row 4 a + b of V' is chunk 4 b + a, which gives each lane's outputs the chunks of its queries.
DEVICE FragmentCursor value_fragments(const Lane& lane) {
  return {kValueBlocksAt, kSlab * lane.quarter + lane.query % 4 * 4 + lane.query / 4};
}

// One wave's share of the staging. `Rows` is a reader from kv_rows.h.
template <class Rows>
class Stager {
 public:
  DEVICE Stager(const Params& args, const Tile& tile, const BlockRange& blocks, u32 wave,
                const Lane& lane)
      : stages_values_(wave >= kGroupWaves),
        rows_(args, stages_values_ ? Tensor(args.v) : Tensor(args.k), tile,
              stages_values_ ? PiecePattern{4 * lane.quarter, 16 * lane.query, 1, 0}
                             : PiecePattern{lane.id / 4, 16 * (lane.id % 4), 0, 64},
              {.first = blocks.first * kBlockKeys + int(wave % kGroupWaves) * kSlab,
               .stride = kBlockKeys,
               .end = min(blocks.end * kBlockKeys, tile.keys)}),
        slots_((stages_values_ ? kValueBlocksAt : kKeyBlocksAt) +
                   wave % kGroupWaves * kLaneChunks * kFragmentBytes,
               lane.id) {}

  // Starts the loads of the next block.
  DEVICE void fetch() {
    rows_.read_next(pieces_);
    keep_order();
  }

  // Waits for them, and writes them to LDS.
  DEVICE void commit() {
    keep_order();
    if (stages_values_) {
      UNROLL for (int i = 0; i < kLaneChunks; ++i) slots_[i] = transposed_channel_pair(i);
      keep_order();  // or the two branches would share their writes, through copies
    } else {
      UNROLL for (int i = 0; i < kLaneChunks; ++i) slots_[i] = pieces_[i];
    }
    slots_.next_block();
  }

 private:
  DEVICE u32x4 transposed_channel_pair(int i) const {
    const u32 a = pieces_[0][i], b = pieces_[1][i], c = pieces_[2][i], d = pieces_[3][i];
    return {low_halves(a, b), low_halves(c, d), high_halves(a, b), high_halves(c, d)};
  }

  bool stages_values_;
  Rows rows_;
  FragmentCursor slots_;
  Pieces pieces_;
};

}  // namespace wavepair
