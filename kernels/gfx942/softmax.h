// Online softmax with lazy rescaling, after FlashAttention-4.
//
// A row's reference is not its running maximum: it moves only when some score in the wave outgrows
// it by kHeadroom. Until then no lane talks to another, and the outputs are left alone.
#pragma once

#include "common/rounding.h"
#include "gfx942/geometry.h"

namespace wavepair {

template <class Visit>
DEVICE void for_each_score(Scores& s, Visit visit) {
  UNROLL for (int key_slab = 0; key_slab < kKeySlabs; ++key_slab) {
    UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
      UNROLL for (int i = 0; i < 4; ++i) {
        s[slab][key_slab][i] = visit(s[slab][key_slab][i], slab, kSlab * key_slab + i);
      }
    }
  }
}

template <Rounding kRounding>
class Softmax {
 public:
  DEVICE Softmax(float scale_log2, bool wants_lse) : scale_(scale_log2), wants_lse_(wants_lse) {
    UNROLL for (RowTotals& row : rows_) row = {kLowestFloat, 0, 0};
  }

  // Turns a block's scores into probabilities, and rescales the outputs if it must.
  DEVICE void step(Scores& s, Probabilities& p, Outputs& o) {
    float peak[kQuerySlabs], bias[kQuerySlabs];
    bool outgrown = false;
    UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
      peak[slab] = rows_[slab].reference;
      UNROLL for (f32x4 four : s[slab]) {
        UNROLL for (int i = 0; i < 4; ++i) peak[slab] = fmax(peak[slab], four[i]);
      }
      bias[slab] = rows_[slab].reference * -scale_;
      outgrown |= fma(peak[slab], scale_, bias[slab]) > kHeadroom || is_huge(bias[slab]);
    }
    if (__builtin_expect(any_lane(outgrown), false)) {
      move_references(peak, o);
      choose_biases(s, bias);
    }

    // Exponentials go in one run: each holds the vector port for a whole matrix instruction of the
    // other wave, and anything issued just before one would delay the next.
    for_each_score(s, [&](float x, int slab, int) { return fma(x, scale_, bias[slab]); });
    keep_order();
    for_each_score(s, [](float x, int, int) { return exp2(x); });
    keep_order();
    if (wants_lse_) {
      for_each_score(s, [&](float x, int slab, int) { return rows_[slab].exact_sum += x, x; });
      UNROLL for (RowTotals& row : rows_) pin(row.exact_sum);
    }
    round_and_sum(s, p);
  }

  // Each lane has summed its own keys; this joins the four lanes of a query.
  DEVICE void totals(const Lane& lane, RowTotals (&rows)[kQuerySlabs]) const {
    float sums[kQuerySlabs], exact_sums[kQuerySlabs];
    UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
      sums[slab] = rows_[slab].sum;
      exact_sums[slab] = rows_[slab].exact_sum;
    }
    const auto add = [](float a, float b) { return a + b; };
    lane.reduce(sums, add);
    lane.reduce(exact_sums, add);
    UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
      rows[slab] = {rows_[slab].reference, sums[slab], exact_sums[slab]};
    }
  }

 private:
  static constexpr float kHeadroom = 8;  // log2: no probability exceeds 256

  // The bias is rounded, and its error scales every weight of the row. Below 2^12 that is at most
  // 2^-13 in the exponent; far above, it overflows.
  DEVICE static bool is_huge(float bias) { return __builtin_fabsf(bias) > 4096; }

  DEVICE void move_references(float (&peak)[kQuerySlabs], Outputs& o) {
    Lane().reduce(peak, fmax);
    UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
      RowTotals& row = rows_[slab];
      const float shrink = exp2((row.reference - peak[slab]) * scale_);
      row = {peak[slab], row.sum * shrink, row.exact_sum * shrink};
      UNROLL for (f32x4& four : o[slab]) four *= shrink;
    }
  }

  // A huge reference is subtracted from the scores exactly, and leaves no bias.
  DEVICE void choose_biases(Scores& s, float (&bias)[kQuerySlabs]) const {
    float offset[kQuerySlabs];
    bool any_huge = false;
    UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
      const float scaled = rows_[slab].reference * -scale_;
      bias[slab] = is_huge(scaled) ? 0 : scaled;
      offset[slab] = is_huge(scaled) ? rows_[slab].reference : 0;
      any_huge |= is_huge(scaled);
    }
    if (any_lane(any_huge)) {
      for_each_score(s, [&](float x, int slab, int) { return x - offset[slab]; });
    }
  }

  // Summing the rounded values cancels the rounding of a dominant key, which a lagging reference
  // does not leave at exactly 1.
  DEVICE void round_and_sum(const Scores& s, Probabilities& p) {
    UNROLL for (int key_slab = 0; key_slab < kKeySlabs; ++key_slab) {
      UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
        u32x4 bits;
        UNROLL for (int i = 0; i < 4; ++i) {
          const float rounded = round_probability<kRounding>(s[slab][key_slab][i]);
          rows_[slab].sum += rounded;
          bits[i] = bits_as<u32>(rounded);
        }
        p[slab][key_slab] = {high_halves(bits[0], bits[1]), high_halves(bits[2], bits[3])};
        pin(p[slab][key_slab]);  // or this work would sink into the matrix phase
        pin(rows_[slab].sum);
      }
    }
  }

  float scale_;
  bool wants_lse_;
  RowTotals rows_[kQuerySlabs];
};

}  // namespace wavepair
