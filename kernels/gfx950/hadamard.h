// A 32x32 Hadamard matrix as an MFMA operand, for quant/rows.h on gfx950.
#pragma once

#include "gfx950/layout.h"

namespace wavepair {

using MmaResult = f32x16;

// c + a b, over one group of 32 channels.
template <class Half>
DEVICE MmaResult add_product(const u32x4 (&a)[2], const u32x4 (&b)[2], MmaResult c) {
  UNROLL for (int i = 0; i < 2; ++i) {
    c = hold_inputs(mfma_32x32x16<Half>(a[i], b[i], c), a[i], b[i]);
  }
  return c;
}

template <class Half>
class Hadamard {
 public:
  // Entry (row, k) has the sign of parity(row & k) + k0 k1 + k2 k3, where k0 is bit 0 of k. Without
  // the last two terms a constant vector would gather in one channel. Word n holds the sign bits of
  // k = 16 half + 2 n and the next.
  DEVICE explicit Hadamard(const Lane& lane) {
    constexpr u32 kHighSign = 0x80000000, kSigns = 0x80008000;
    const auto signs_if = [](u32 bit) { return -(bit & 1) & kSigns; };
    signs_[0] = lane.row << 31 ^ signs_if(lane.row >> 4 & lane.half);
    UNROLL for (int n = 1; n < 8; ++n) {
      signs_[n] = signs_[n & (n - 1)] ^ signs_if(lane.row >> (1 + __builtin_ctz(n)));
    }
    UNROLL for (int n = 0; n < 8; ++n) signs_[n] ^= (n & 1 ? kHighSign : 0) ^ (n >= 6 ? kSigns : 0);
  }

  // sum + H diag(factors) x
  DEVICE f32x16 add_product(const u32x4 (&factors)[2], const u32x4 (&x)[2], f32x16 sum) const {
    return wavepair::add_product<Half>({factors[0] ^ signs_.lo, factors[1] ^ signs_.hi}, x, sum);
  }

 private:
  u32x8 signs_;
};

}  // namespace wavepair
