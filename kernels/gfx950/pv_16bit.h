// O += P V in bf16 or fp16, and the row sums of P.
#pragma once

#include "common/manifest.h"
#include "gfx950/lds_ring.h"

namespace wavepair {

template <class Layout, class Half>
class Pv16Bit {
 public:
  static constexpr Format kFormat = kFormatOf<Half>;
  static constexpr Rounding kRounding = Rounding::kNearestEven;
  static constexpr int kRowBytes = Layout::kHeadDimV * sizeof(Half);
  static constexpr int kStepKeys = 16, kSteps = Layout::kBlockN / kStepKeys;

  // Fragments that are read during the softmax, and that are in flight during the product.
  static constexpr int kReadEarly = 3, kReadAhead = kSteps > 2 ? 5 : 3;

  struct Probabilities {
    u32x4 steps[kSteps];  // in the order of the scores
  };

  // A fragment is an MFMA's A operand: a tile of channels by a step of keys, which is one subtile.
  using Fragment = u32x4;

  // In a transposing read, each quad of 16 lanes points at 16 channels of one key. Address i is for
  // the four keys that the lanes' half holds in registers 4 i + 0..3 of a step.
  DEVICE static u32 lane_byte(const Lane& lane, int i) {
    const u32 key = 4 * lane.half + index_in_tile(4 * i) + lane.id % 16 / 4;
    return byte_in_subtile(key, lane.row / 16 * 2 + lane.id % 4 / 2) + lane.id % 2 * 8;
  }

  DEVICE static Fragment read(const Ring& ring, const LaneAddresses& at, int tile, int step) {
    const u32 subtile = ring.subtile(step * kStepKeys, tile);
    const u32x2 low = ds_read_tr_b16(at[0] + subtile), high = ds_read_tr_b16(at[1] + subtile);
    return {low[0], low[1], high[0], high[1]};
  }

  DEVICE static f32x16 mfma(Fragment v, const auto& /*scales*/, const Probabilities& p, int step,
                            f32x16 o) {
    return mfma_32x32x16<Half>(v, p.steps[step], o);
  }

  // ---- Row sums, by one MFMA of 16 cycles for each step ----
  //
  // Taken as the B operand of a 16x16 MFMA, P has queries n and n + 16 both in column n, in the
  // even and in the odd quarters of k. A is a selector of ones. Lane l gets rows 4 (l / 16) + 0..3
  // of the result, so those must pick its query:
  //
  //   rows of A     quarter 0   1   2   3     read by lanes
  //   0-3, 8-11             1   .   1   .     0-15, 32-47
  //   4-7, 12-15            .   1   .   1     16-31, 48-63
  //
  // At head dim 256 there are no registers for that, but vector cycles to spare: a lane adds up its
  // own keys.
  static constexpr bool kSumsRowsByMfma = Layout::kHeadDimV <= 128, kSumsMixRows = kSumsRowsByMfma;
  using RowSum = Vector<float, kSumsRowsByMfma ? 4 : 1>;  // all the same

  DEVICE explicit Pv16Bit(const Lane& lane)
      : selector_(lane.id / 4 % 2 == lane.id / 16 % 2 ? pack_16bit<Half>(1, 1) : 0) {
    if (kSumsRowsByMfma) pin_vgpr(selector_);
  }

  DEVICE RowSum add_row_sum(const Probabilities& p, int step, RowSum sum) const {
    return mfma_16x16x32<Half>(selector_, p.steps[step], sum);
  }

  // ---- For the softmax ----

  DEVICE static void pack(const typename Layout::Scores& weights, int tile, Probabilities& p,
                          RowSum (&sums)[1]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      u32x4& step = p.steps[2 * tile + half];
      UNROLL for (int i = 0; i < 4; ++i) {
        step[i] =
            pack_16bit<Half>(weights[tile][8 * half + 2 * i], weights[tile][8 * half + 2 * i + 1]);
      }
      pin_vgpr(step);  // or this work would sink into the matrix phase
      if constexpr (!kSumsRowsByMfma) {
        float sum = sums[0][0];
        UNROLL for (int i = 0; i < 8; ++i) sum += bit_cast<Vector<Half, 8>>(step)[i];
        pin_vgpr(sum), sums[0] = sum;
      }
    }
  }

  DEVICE static void total(const RowSum (&sums)[1], float (&totals)[1]) {
    totals[0] = kSumsRowsByMfma ? sums[0][0] : reduce_row(sums[0][0], add);
  }

 private:
  u32x4 selector_;
};

}  // namespace wavepair
