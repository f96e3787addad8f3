// O += P V in bf16 or fp16, with the rounding of P.
#pragma once

#include "gfx942/kv_loader.h"
#include "gfx942/layout.h"
#include "gfx942/rounding.h"

namespace wavepair {

template <class Layout, class Half, Rounding kRule>
struct Pv16Bit {
  static constexpr Format kFormat = kFormatOf<Half>;
  static constexpr Rounding kRounding = kRule;
  static constexpr int kRows = Layout::kRowsPerLane;

  // A fragment is two channel tiles of V' by one key tile: the A operands of two MFMAs.
  static constexpr int kPanelFragments = Layout::kChunkChannels / 2;
  static constexpr int kFragments = Layout::kKeyTiles * Layout::kChannelTiles / 2;

  using Probabilities = u32x2[kRows][Layout::kKeyTiles];  // in the order of the scores

  // Lane l loads chunk l % 16 of keys 4 (l / 16) + 0..3. Its share of fragment i is channels 2 i
  // and 2 i + 1 of those four keys. So V is transposed on its way to LDS, for 16 permutes a lane,
  // and needs no pass or copy of its own.
  using Chunk = typename Layout::Chunk;
  DEVICE static ChunkPattern load_pattern(const Lane& lane) {
    return {.row = 4 * lane.quarter,
            .byte = u32(sizeof(Chunk)) * lane.row,
            .row_step = 1,
            .byte_step = 0};
  }
  DEVICE static int first_byte(int panel) { return panel * kPanelFragments * kFragmentBytes; }
  DEVICE static void write(const Chunk (&keys)[4], const auto& slots) {
    UNROLL for (int i = 0; i < kPanelFragments; ++i) {
      const u32 a = keys[0][i], b = keys[1][i], c = keys[2][i], d = keys[3][i];
      slots[i] = {low_halves(a, b), low_halves(c, d), high_halves(a, b), high_halves(c, d)};
    }
  }

  DEVICE static u32 loading_lane(const Lane& lane) { return Layout::value_loading_lane(lane); }

  // Multiplies `half` of fragment i, for every row tile.
  DEVICE static void mfma(int i, int half, u32x2 v, const Probabilities& p,
                          typename Layout::Outputs& o) {
    const int panel = i / kPanelFragments, key_tile = panel % Layout::kKeyTiles;
    const int channel =
        panel / Layout::kKeyTiles * Layout::kChunkChannels + 2 * (i % kPanelFragments) + half;
    UNROLL for (int row = 0; row < kRows; ++row) {
      o[row][channel] = mfma_16x16x16<Half>(v, p[row][key_tile], o[row][channel]);
    }
  }

  // ---- For the softmax ----

  // At head dim 64 the vector port is the bound, so the matrix pipe takes the row sums: a product
  // with ones gives each lane its row's whole sum. Otherwise a lane adds up its own keys.
  static constexpr bool kSumsRowsByMfma = Layout::kHeadDimV <= 64, kSumsMixRows = false;
  using RowSum = Vector<float, kSumsRowsByMfma ? 4 : 1>;

  DEVICE static void add_row_sums(const Probabilities& p, RowSum (&sums)[kRows]) {
    const u32x2 ones = kFormat == Format::kFp16 ? 0x3c003c00 : 0x3f803f80;
    UNROLL for (int tile = 0; tile < Layout::kKeyTiles; ++tile) {
      UNROLL for (int row = 0; row < kRows; ++row) {
        sums[row] = mfma_16x16x16<Half>(ones, p[row][tile], sums[row]);
      }
    }
    UNROLL for (RowSum& sum : sums) pin_vgpr(sum);
  }

  DEVICE static void pack(const typename Layout::Scores& weights, int tile, Probabilities& p,
                          RowSum (&sums)[kRows]) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      const f32x4& x = weights[row][tile];
      float sum = sums[row][0];
      p[row][tile] = {round_pair(x[0], x[1], sum), round_pair(x[2], x[3], sum)};
      pin_vgpr(p[row][tile]);  // or this work would sink into the matrix phase
      if (!kSumsRowsByMfma) pin_vgpr(sum), sums[row] = sum;
    }
  }

  DEVICE static void total(const RowSum (&sums)[kRows], float (&totals)[kRows]) {
    UNROLL for (int row = 0; row < kRows; ++row) totals[row] = sums[row][0];
    if (!kSumsRowsByMfma) Layout::reduce_rows(totals, add);
  }

 private:
  DEVICE static u32 round_pair(float a, float b, float& sum) {
    if constexpr (kFormat == Format::kFp16) {
      const u32 pair = pack_16bit<Half>(a, b);
      sum = add_halves(pair, sum);
      return pair;
    }
    if (kSumsRowsByMfma) {  // a NaN made from bf16 inputs has no low bits to carry
      const u32 half = kRounding == Rounding::kTowardZero ? 0 : 0x8000;
      return high_halves(bit_cast<u32>(a) + half, bit_cast<u32>(b) + half);
    }
    sum += a = round_probability(a);
    sum += b = round_probability(b);
    return high_halves(bit_cast<u32>(a), bit_cast<u32>(b));
  }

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
