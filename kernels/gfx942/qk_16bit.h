// S = Q K' in bf16. A wave keeps all of its Q in registers.
#pragma once

#include "common/manifest.h"
#include "common/tile.h"
#include "gfx942/kv_loader.h"
#include "gfx942/layout.h"

namespace wavepair {

template <class Layout, int kDim>
struct Qk16Bit {
  static constexpr Format kFormat = Format::kBf16;
  static constexpr SetOf<Format> kQueryFormats = set_of(kFormat);
  static constexpr int kHeadDim = kDim;

  DEVICE static Format query_format(Format) { return kFormat; }

  // A fragment is one chunk of a key tile for every lane: the A operands of two MFMAs.
  static constexpr int kChunks = kHeadDim / 32;
  static constexpr int kFragments = Layout::kKeyTiles * kChunks;

  struct Queries {
    u32x4 chunks[Layout::kRowsPerLane][kChunks];
    static constexpr float mean_scores[Layout::kRowsPerLane] = {};
  };

  template <bool /*paged*/>
  DEVICE static void load_queries(const Params& params, const WaveTile& tile,
                                  const auto& /*scales*/, const Lane& lane, Queries& q) {
    const WaveRows rows(params.q, tile);
    const BufferResource buffer = rows.buffer();
    UNROLL for (int i = 0; i < kChunks; ++i) {
      UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
        q.chunks[row][i] = buffer.load<u32x4>(lane.chunk_offset(row, i, rows.stride));
      }
    }
  }

  // Lane l loads chunks 4 i + l % 4 of key l / 4, and each is its share of fragment i as it is.
  using Chunk = u32x4;
  DEVICE static ChunkPattern load_pattern(const Lane& lane) {
    return {.row = lane.id / 4, .byte = 16 * (lane.id % 4), .row_step = 0, .byte_step = 64};
  }
  DEVICE static int first_byte(int key_tile) { return key_tile * kChunks * kFragmentBytes; }
  DEVICE static void write(const Chunk (&chunks)[kChunks], const auto& slots) {
    UNROLL for (int i = 0; i < kChunks; ++i) slots[i] = chunks[i];
  }

  // The lane that loaded what this lane multiplies.
  DEVICE static u32 loading_lane(const Lane& lane) { return 4 * lane.row + lane.quarter; }

  // Multiplies `half` of fragment i, for every row tile.
  DEVICE static void mfma(int i, int half, u32x2 k, const Queries& q, typename Layout::Scores& s) {
    const int tile = i / kChunks, chunk = i % kChunks;
    UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
      const f32x4 so_far = chunk == 0 && half == 0 ? f32x4{} : s[row][tile];
      s[row][tile] = mfma_16x16x16<__bf16>(
          k, half ? q.chunks[row][chunk].hi : q.chunks[row][chunk].lo, so_far);
    }
  }
};

}  // namespace wavepair
