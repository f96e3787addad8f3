// O += P V in FP8, by the scaled MFMA, and the row sums of P.
#pragma once

#include "common/manifest.h"
#include "gfx950/lds_ring.h"
#include "quant/formats.h"
#include "quant/scales.h"

namespace wavepair {

template <class Layout>
class PvFp8 {
 public:
  using ValueFormat = Fp8Format<>;
  static constexpr Format kFormat = Format::kFp8;
  static constexpr Rounding kRounding = Rounding::kNearestEven;
  static constexpr int kRowBytes = Layout::kHeadDimV;
  static constexpr int kStepKeys = 64, kSteps = Layout::kBlockN / kStepKeys;

  // Fragments that are read during the softmax, and that are in flight during the product.
  static constexpr int kReadEarly = 1, kReadAhead = 2;

  struct Probabilities {
    u32x8 steps[kSteps];  // codes, in the order of the scores
    u32 scale;            // E8M0
  };

  // A fragment is an MFMA's A operand: a tile of channels, half a subtile wide, by a step of keys.
  using Fragment = u32x8;

  // In a transposing read, each pair of 16 lanes points at 16 channels of one key. The eight keys
  // are those that the lanes' half holds in P. Address i is for the even or the odd tiles.
  DEVICE static u32 lane_byte(const Lane& lane, int i) {
    const u32 key = 4 * lane.half + index_in_tile(lane.id % 16 / 2);
    return byte_in_subtile(key, 2 * i + lane.row / 16) + lane.id % 2 * 8;
  }

  DEVICE static Fragment read(const Ring& ring, const LaneAddresses& at, int tile, int step) {
    Fragment fragment;
    UNROLL for (int n = 0; n < kStepKeys / kSubtileKeys; ++n) {
      const u32 subtile = ring.subtile(step * kStepKeys + n * kSubtileKeys, tile / 2);
      const u32x2 keys = ds_read_tr_b8(at[tile % 2] + subtile);
      fragment[2 * n] = keys[0];
      fragment[2 * n + 1] = keys[1];
    }
    return fragment;
  }

  DEVICE static f32x16 mfma(Fragment v, const auto& scales, const Probabilities& p, int step,
                            f32x16 o) {
    return mfma_scaled_32x32x64<kValueScaleByte>(v, scales.of_values, p.steps[step], p.scale, o);
  }

  // ---- Row sums, by one sparse MFMA of 16 cycles for each step ----
  //
  // Taken as the B operand of a 16x16 MFMA, P has queries n and n + 16 both in column n, in turns
  // of 16 codes. A is a selector of ones, which has two of every four places. Lane l gets rows
  // 4 (l / 16) + 0..3 of the result, so the first two of those must pick its query:
  //
  //   rows of A   codes of query n   codes of query n + 16     read by lanes
  //   0, 8        1 1 . . 1 1 . .    . . . . . . . .           0-15, 32-47
  //   1, 9        . . 1 1 . . 1 1    . . . . . . . .
  //   4, 12       . . . . . . . .    1 1 . . 1 1 . .           16-31, 48-63
  //   5, 13       . . . . . . . .    . . 1 1 . . 1 1
  static constexpr bool kSumsRowsByMfma = true;
  using RowSum = f32x4;
  static constexpr int kSumTerms = 2;

  DEVICE explicit PvFp8(const Lane& lane) : indices_(lane.id % 2 ? 0xeeeeeeee : 0x44444444) {
    constexpr u32 kOnes = 0x38383838;
    const u32 first = (lane.id & 6) == 0 ? kOnes : 0, second = (lane.id & 6) == 4 ? kOnes : 0;
    selector_ = {first, first, second, second};
    pin_vgpr(selector_);
    pin_vgpr(indices_);
  }

  DEVICE RowSum add_row_sum(const Probabilities& p, int step, RowSum sum) const {
    return smfmac_16x16x128_fp8(selector_, indices_, p.steps[step], sum);
  }

  DEVICE static void total(const RowSum (&sums)[1], float (&totals)[1]) {
    totals[0] = sums[0][0] + sums[0][1];
  }

 private:
  u32x4 selector_;
  u32 indices_;  // places 0 and 1 of every four, or 2 and 3
};

}  // namespace wavepair
