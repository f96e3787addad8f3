// O += P V in FP8, and the row sums of P.
#pragma once

#include "gfx942/kv_loader.h"
#include "gfx942/rounding.h"
#include "quant/formats.h"

namespace wavepair {

template <class Layout>
struct PvFp8 {
  // Each change of V's descale costs a rescale of O, so it moves in steps of 2^4.
  using ValueFormat = Fp8Format<4>;
  static constexpr Format kFormat = Format::kFp8;
  static constexpr Rounding kRounding = Rounding::kNearestEven;
  static constexpr int kRows = Layout::kRowsPerLane;

  // A step is two key tiles. A fragment is two channel tiles of V' by a step: the A operands of two
  // MFMAs.
  static constexpr int kSteps = Layout::kKeyTiles / 2, kPanelFragments = Layout::kChunkChannels / 2;
  static constexpr int kFragments = kSteps * Layout::kChannelTiles / 2;

  using Probabilities = u32x2[kRows][kSteps];  // codes, in the order of the scores

  // Lane l loads chunk l % 16 of keys 4 (l / 16) + 0..3, and transposes them into a word for each
  // channel. Its slot of fragment i is shared with the wave of the step's other tile:
  //
  //   word      0     1     2         3
  //   channel   2 i   2 i   2 i + 1   2 i + 1
  //   key tile  even  odd   even      odd
  using Chunk = Vector<u32, Layout::kChunkChannels / 4>;
  DEVICE static ChunkPattern load_pattern(const Lane& lane) {
    return {.row = 4 * lane.quarter,
            .byte = u32(sizeof(Chunk)) * lane.row,
            .row_step = 1,
            .byte_step = 0};
  }
  DEVICE static int first_byte(int panel) {
    return panel / 2 * kPanelFragments * kFragmentBytes + panel % 2 * 4;
  }
  DEVICE static void write(const Chunk (&keys)[4], const auto& slots) {
    UNROLL for (int i = 0; i < kPanelFragments; ++i) {
      const auto halves = i % 2 ? high_halves : low_halves;
      const u32 first = halves(keys[0][i / 2], keys[1][i / 2]);
      const u32 second = halves(keys[2][i / 2], keys[3][i / 2]);
      slots.word(i, 0) = even_bytes(first, second);
      slots.word(i, 2) = odd_bytes(first, second);
    }
  }

  DEVICE static u32 loading_lane(const Lane& lane) { return Layout::value_loading_lane(lane); }

  // Multiplies `half` of fragment i, for every row tile.
  DEVICE static void mfma(int i, int half, u32x2 v, const Probabilities& p,
                          typename Layout::Outputs& o) {
    const int step = i / kPanelFragments % kSteps, column = i / kPanelFragments / kSteps;
    const int channel = column * Layout::kChunkChannels + 2 * (i % kPanelFragments) + half;
    UNROLL for (int row = 0; row < kRows; ++row) {
      o[row][channel] = mfma_16x16x32_fp8(v, p[row][step], o[row][channel]);
    }
  }

  // The product with a matrix of ones, which gives each lane its row's whole sum in element 0.
  using RowSum = f32x4;
  static constexpr bool kSumsRowsByMfma = true;
  u32x2 ones = 0x40404040;

  DEVICE PvFp8() { pin_vgpr(ones); }

  DEVICE void add_row_sums(const Probabilities& p, RowSum (&sums)[kRows]) const {
    UNROLL for (int step = 0; step < kSteps; ++step) {
      UNROLL for (int row = 0; row < kRows; ++row) {
        sums[row] = mfma_16x16x32_fp8(ones, p[row][step], sums[row]);
      }
    }
    UNROLL for (RowSum& sum : sums) pin_vgpr(sum);
  }
};

}  // namespace wavepair
