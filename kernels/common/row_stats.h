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

  // A row with no keys gives 0.
  DEVICE float normalizer() const { return row_sum == 0 ? 0 : reciprocal(row_sum); }

  DEVICE float lse(float scale_log2) const {
    constexpr float kLn2 = 0.69314718056f;
    return fma(row_max, scale_log2 * kLn2, log2(exact_sum) * kLn2);
  }
};

DEVICE void store_lse(const Params& params, const WaveTile& tile, int row, const RowStats& stats) {
  if (row >= tile.queries) return;
  const u64 head = tile.batch * params.kv_heads.value * params.heads_per_kv_head.value + tile.head;
  ((Global<float>*)params.lse)[head * params.q.rows + tile.first_row + row] =
      stats.lse(params.scale_log2);
}

}  // namespace wavepair
