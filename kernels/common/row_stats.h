// A row's softmax statistics, and what every epilogue makes of them: the normalizer and the LSE.
#pragma once

#include "common/tile.h"
#include "isa/math.h"

namespace wavepair {

// A key's weight is 2^((score - row_max) * scale_log2).
struct alignas(16) RowStats {
  float row_max;    // an unscaled score, which may lag the true maximum
  float row_sum;    // of the weights as rounded for P V: the output's denominator
  float exact_sum;  // the LSE's. In 16 bits it is taken before that rounding
};

// What a finished row's O is multiplied by, and its LSE.
struct RowEnd {
  float normalizer;
  float lse;

  // A row with no keys gives 0 and -inf.
  DEVICE RowEnd(const RowStats& stats, float scale_log2)
      : normalizer(stats.row_sum == 0 ? 0 : reciprocal(stats.row_sum)),
        lse(fma(stats.row_max, scale_log2 * kLn2, log2(stats.exact_sum) * kLn2)) {}

  // With the head's sink, if there is one: a further logit in the denominator.
  DEVICE RowEnd(const RowStats& stats, const Params& params, u32 head)
      : RowEnd(stats, params.scale_log2) {
    if (!params.sinks) return;
    const float sink = ((Constant<float>*)params.sinks)[head];
    const float top = fmax(fmax(lse, sink), kLowestFloat);
    const float keys = exp2((lse - top) * (1 / kLn2)), all = keys + exp2((sink - top) * (1 / kLn2));
    normalizer *= all == 0 ? 0 : keys * reciprocal(all);
    lse = fma(log2(all), kLn2, top);
  }

 private:
  static constexpr float kLn2 = 0.69314718056f;
};

DEVICE void store_lse(const Params& params, const WaveTile& tile, int row, float lse) {
  if (row >= tile.queries) return;
  const u64 head = tile.batch * params.kv_heads.value * params.heads_per_kv_head.value + tile.head;
  ((Global<float>*)params.lse)[head * params.q.rows + tile.first_row + row] = lse;
}

}  // namespace wavepair
