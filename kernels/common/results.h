// What a row of attention leaves behind: output and LSE, or a partial result to be merged.
#pragma once

#include "common/tile.h"

namespace wavepair {

constexpr int kValueChannels = 128;

// A row's softmax so far. Each weight is 2^((score - reference) * scale_log2).
struct alignas(16) RowTotals {
  float reference;  // a raw score; finite even when no key has been seen
  float sum;        // of the weights as the matrix unit saw them: the output's denominator
  float exact_sum;  // of the weights before rounding: the LSE's

  // A row with no keys gives 0.
  DEVICE float normalizer() const { return sum == 0 ? 0 : reciprocal(sum); }

  DEVICE float lse(float scale_log2) const {
    constexpr float kLn2 = 0.69314718056f;
    return fma(reference, scale_log2 * kLn2, log2(exact_sum) * kLn2);
  }
};

DEVICE void store_lse(const Params& args, const Strip& strip, int row, const RowTotals& totals) {
  if (row >= strip.queries) return;
  const u64 head = strip.batch * args.kv_heads.value * args.heads_per_kv_head.value + strip.head;
  ((Global<float>*)args.lse)[head * args.q.rows + strip.first_row + row] =
      totals.lse(args.scale_log2);
}

// One strip of one part of a split tile, in the workspace.
template <int kRows>
struct Partial {
  f32x4 weighted_values[kRows][kValueChannels / 4];  // not yet divided by the sum
  f32x4 totals[kRows];                               // RowTotals

  DEVICE static Global<Partial>* at(const Params& args, u32 slot, u32 strip) {
    return (Global<Partial>*)args.partials + (slot * kStrips + strip);
  }
};

}  // namespace wavepair
