// A 32x32 Hadamard matrix as two MFMA operands of 16 rows, for quant/rows.h on gfx942.
#pragma once

#include "gfx942/layout.h"

namespace wavepair {

using MmaResult = f32x4;

// c + a b, over one group of 32 channels.
template <class Half>
DEVICE MmaResult add_product(const u32x4 (&a)[1], const u32x4 (&b)[1], MmaResult c) {
  return mfma_16x16x16<Half>(a[0].hi, b[0].hi, mfma_16x16x16<Half>(a[0].lo, b[0].lo, c));
}

template <class Half>
class Hadamard {
  using f32x8 = Vector<float, 8>;

 public:
  // The matrix of gfx950/hadamard.h. Word n holds the sign bits of k = 8 quarter + 2 n and the
  // next.
  DEVICE explicit Hadamard(const Lane& lane) {
    UNROLL for (u32 tile = 0; tile < 2; ++tile) {
      const auto sign = [&](u32 k) {
        const u32 terms = (kMmaSize * tile + lane.row) & k;
        return u32(__builtin_popcount(terms ^ (k & k >> 1 & 0b0101))) << 31;
      };
      UNROLL for (u32 n = 0; n < 4; ++n) {
        const u32 k = 8 * lane.quarter + 2 * n;
        signs_[tile][n] = high_halves(sign(k), sign(k + 1));
      }
    }
  }

  // sum + H diag(factors) x
  DEVICE f32x8 add_product(const u32x4 (&factors)[1], const u32x4 (&x)[1], f32x8 sum) const {
    sum.lo = wavepair::add_product<Half>({factors[0] ^ signs_[0]}, x, sum.lo);
    sum.hi = wavepair::add_product<Half>({factors[0] ^ signs_[1]}, x, sum.hi);
    return sum;
  }

 private:
  u32x4 signs_[2];
};

}  // namespace wavepair
