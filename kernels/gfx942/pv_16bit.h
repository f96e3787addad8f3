// O += P V in bf16, with the rounding of P.
#pragma once

#include "gfx942/kv_loader.h"
#include "gfx942/layout.h"
#include "gfx942/rounding.h"

namespace wavepair {

template <class Layout, Rounding kRule>
struct Pv16Bit {
  static constexpr Format kFormat = Format::kBf16;
  static constexpr Rounding kRounding = kRule;
  static constexpr int kRows = Layout::kRowsPerLane;

  // A fragment is two channel tiles of V' by one key tile: the A operands of two MFMAs.
  static constexpr int kChannelPairs = Layout::kChannelTiles / 2;
  static constexpr int kFragments = Layout::kKeyTiles * kChannelPairs;

  using Probabilities = u32x2[kRows][Layout::kKeyTiles];  // in the order of the scores

  // Lane l loads chunk l % 16 of keys 4 (l / 16) + 0..3. Its share of fragment i is channels 2 i
  // and 2 i + 1 of those four keys. So V is transposed on its way to LDS, for 16 permutes a lane,
  // and needs no pass or copy of its own.
  using Chunk = u32x4;
  DEVICE static ChunkPattern load_pattern(const Lane& lane) {
    return {.row = 4 * lane.quarter, .byte = 16 * lane.row, .row_step = 1, .byte_step = 0};
  }
  DEVICE static int first_byte(int key_tile) { return key_tile * kChannelPairs * kFragmentBytes; }
  DEVICE static void write(const Chunk (&keys)[4], const auto& slots) {
    UNROLL for (int i = 0; i < kChannelPairs; ++i) {
      const u32 a = keys[0][i], b = keys[1][i], c = keys[2][i], d = keys[3][i];
      slots[i] = {low_halves(a, b), low_halves(c, d), high_halves(a, b), high_halves(c, d)};
    }
  }

  DEVICE static u32 loading_lane(const Lane& lane) { return Layout::value_loading_lane(lane); }

  // Multiplies `half` of fragment i, for every row tile.
  DEVICE static void mfma(int i, int half, u32x2 v, const Probabilities& p,
                          typename Layout::Outputs& o) {
    const int key_tile = i / kChannelPairs, channel = 2 * (i % kChannelPairs) + half;
    UNROLL for (int row = 0; row < kRows; ++row) {
      o[row][channel] = mfma_16x16x16<__bf16>(v, p[row][key_tile], o[row][channel]);
    }
  }

  // ---- For the softmax ----

  static constexpr bool kSumsRowsByMfma = false;
  using RowSum = float;  // over the lane's own keys

  DEVICE static void pack(const typename Layout::Scores& weights, int tile, Probabilities& p,
                          RowSum (&sums)[kRows]) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      u32x4 bits;
      UNROLL for (int i = 0; i < 4; ++i) {
        const float rounded = round_probability(weights[row][tile][i]);
        sums[row] += rounded;
        bits[i] = bit_cast<u32>(rounded);
      }
      p[row][tile] = {high_halves(bits[0], bits[1]), high_halves(bits[2], bits[3])};
      pin_vgpr(p[row][tile]);  // or this work would sink into the matrix phase
      pin_vgpr(sums[row]);
    }
  }

  DEVICE static void total(const RowSum (&sums)[kRows], float (&totals)[kRows]) {
    UNROLL for (int row = 0; row < kRows; ++row) totals[row] = sums[row];
    Layout::reduce_rows(totals, add);
  }

 private:
  // Rounded to bf16 but kept as a float, so that the row sum adds exactly what the MFMA multiplies.
  //
  // Nearest: fl(65535 p) is 65536 p - p, in which p keeps only its top 8 bits; taking that from
  // 65536 p leaves them. NaN stays NaN with no guard. Ties go to even under both nearest rules,
  // since p is itself only good to one fp32 ulp.
  DEVICE static float round_probability(float p) {
    if (kRounding == Rounding::kTowardZero) return bit_cast<float>(bit_cast<u32>(p) & 0xffff0000);
    return fma(p, 65536.0f, p * -65535.0f);
  }
};

}  // namespace wavepair
