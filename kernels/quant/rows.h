// 32 rows of 16-bit values on their way to FP8. Queries and keys go the same way, so they agree.
//
// Lane l holds row l % 32. Of each 32 channels it holds 16 (l / 32) + 0..15.
#pragma once

#include "gfx950/layout.h"
#include "quant/e8m0.h"

namespace wavepair {

template <int kHeadDim>
using RawRow = u32x4[kHeadDim / kMmaSize][2];  // 16-bit values, as loaded

template <int kHeadDim>
using WideRow = f32x16[kHeadDim / kMmaSize];

template <int kHeadDim>
DEVICE void load_row(const Lane& lane, u64 address, RawRow<kHeadDim>& raw) {
  const auto* chunks = (const Global<u32x4>*)address + 2 * lane.half;
  UNROLL for (int i = 0; i < kHeadDim / 16; ++i) raw[i / 2][i % 2] = chunks[i / 2 * 4 + i % 2];
}

template <class Half>
DEVICE f32x16 widen(const u32x4 (&raw)[2]) {
  return __builtin_convertvector(bit_cast<Vector<Half, 16>>(concat(raw[0], raw[1])), f32x16);
}

// An orthogonal map that spreads an outlier channel over all the others: a 32x32 Hadamard matrix on
// each of the n groups of 32 channels, then the reflection I - (2 / n) J across groups, where J is
// all ones. With four groups that is a Hadamard matrix too. Entries are +-1, so nothing is rounded
// before FP8, and a product q . k gains 2^kGainLog2.
template <class Half>
class Rotation {
 public:
  static constexpr u32 kGainLog2 = 5;

  // Entry (row, k) has the sign of parity(row & k) + k0 k1 + k2 k3, where k0 is bit 0 of k. Without
  // the last two terms a constant vector would gather in one channel. Word n holds k = 16 half + 2
  // n and the next.
  DEVICE explicit Rotation(const Lane& lane) {
    constexpr u32 kHighSign = 0x80000000, kSigns = 0x80008000;
    const auto signs_if = [](u32 bit) { return -(bit & 1) & kSigns; };
    words_[0] = pack_16bit<Half>(1, 1) ^ lane.row << 31 ^ signs_if(lane.row >> 4 & lane.half);
    UNROLL for (int n = 1; n < 8; ++n) {
      words_[n] = words_[n & (n - 1)] ^ signs_if(lane.row >> (1 + __builtin_ctz(n)));
    }
    UNROLL for (int n = 0; n < 8; ++n) words_[n] ^= (n & 1 ? kHighSign : 0) ^ (n >= 6 ? kSigns : 0);
  }

  template <int kGroups>
  DEVICE void apply(const u32x4 (&raw)[kGroups][2], f32x16 (&wide)[kGroups]) const {
    f32x16 total = {};
    UNROLL for (int i = 0; i < kGroups; ++i) total = add_product(raw[i], total);
    total *= -2.0f / kGroups;
    UNROLL for (int i = 0; i < kGroups; ++i) wide[i] = add_product(raw[i], total);
  }

 private:
  DEVICE f32x16 add_product(const u32x4 (&raw)[2], f32x16 sum) const {
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32x4 matrix = i ? words_.hi : words_.lo;
      sum = hold_inputs(mfma_32x32x16<Half>(matrix, raw[i], sum), matrix, raw[i]);
    }
    return sum;
  }

  u32x8 words_;
};

template <class Half, int kHeadDim>
DEVICE void widen_row(const Lane& lane, bool rotates, const RawRow<kHeadDim>& raw,
                      WideRow<kHeadDim>& wide) {
  if (rotates) return Rotation<Half>(lane).apply(raw, wide);
  UNROLL for (int i = 0; i < kHeadDim / kMmaSize; ++i) wide[i] = widen<Half>(raw[i]);
}

// The row's largest magnitude. It skips NaN.
template <int kGroups>
DEVICE float row_amax(const f32x16 (&wide)[kGroups]) {
  float amax = 0;
  UNROLL for (const f32x16& group : wide) {
    UNROLL for (int i = 0; i < 16; ++i) amax = fmax(amax, fabs(group[i]));
  }
  return reduce_halves(amax, fmax);
}

// `scale` is E8M0.
DEVICE u32x4 to_fp8(const f32x16& x, u32 scale) {
  const float unit = bit_cast<float>(scale << 23);
  u32x4 codes;
  UNROLL for (int i = 0; i < 4; ++i) {
    const float first = x[4 * i];  // its register is free to take the codes
    codes[i] = pack_scaled_fp8<false>(first, x[4 * i + 1], unit, bit_cast<u32>(first));
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    codes[i] = pack_scaled_fp8<true>(x[4 * i + 2], x[4 * i + 3], unit, codes[i]);
  }
  return codes;
}

}  // namespace wavepair
