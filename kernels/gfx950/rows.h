// A slab of 16-bit rows on its way to FP8. Queries and keys go the same way, so they agree.
//
// A lane holds channels 32 slab + 16 half + 0..15 of its row, for each slab of channels.
#pragma once

#include "gfx950/scales.h"

namespace wavepair {

template <int kDim>
using RawRow = u32x4[kDim / kSlab][2];

template <int kDim>
using WideRow = f32x16[kDim / kSlab];

// Calls `visit` with a value of the 16-bit type that goes with the format.
template <class Visit>
DEVICE void with_half_type(Format format, Visit visit) {
  format == Format::kFp16 ? visit(_Float16()) : visit(__bf16());
}

template <int kDim>
DEVICE void load_row(const Lane& lane, u64 address, RawRow<kDim>& raw) {
  const auto* chunks = (const Global<u32x4>*)address + 2 * lane.half;
  UNROLL for (int i = 0; i < kDim / 16; ++i) raw[i / 2][i % 2] = chunks[i / 2 * 4 + i % 2];
}

template <class Half>
DEVICE f32x16 widen(const u32x4 (&raw)[2]) {
  using Sixteen = Half __attribute__((ext_vector_type(16)));
  return __builtin_convertvector(bits_as<Sixteen>(join(raw[0], raw[1])), f32x16);
}

// Two values to a word, rounded to nearest even.
template <class Half>
DEVICE u32 narrow(float low, float high) {
  using Two = Half __attribute__((ext_vector_type(2)));
  return bits_as<u32>(__builtin_convertvector(f32x2{low, high}, Two));
}

// An orthogonal map that spreads an outlier channel over all the others: a 32x32 Hadamard matrix on
// each slab, then the reflection I - (2 / slabs) J across slabs. With four slabs that is a Hadamard
// matrix too. Entries are +-1, so nothing is rounded before FP8 and a product q k gains 2^5.
template <class Half>
class Rotation {
 public:
  static constexpr u32 kGainLog2 = 5;

  // Entry (row, k) has the sign of parity(row & k) + k0 k1 + k2 k3. Without the last two terms a
  // constant vector would gather in one channel. Word n holds k = 16 half + 2 n and the next.
  DEVICE explicit Rotation(const Lane& lane) {
    constexpr u32 kHighSign = 0x80000000, kSigns = 0x80008000;
    const auto signs_if = [](u32 bit) { return -(bit & 1) & kSigns; };
    words_[0] = narrow<Half>(1, 1) ^ lane.row << 31 ^ signs_if(lane.row >> 4 & lane.half);
    UNROLL for (int n = 1; n < 8; ++n) {
      words_[n] = words_[n & (n - 1)] ^ signs_if(lane.row >> (1 + __builtin_ctz(n)));
    }
    UNROLL for (int n = 0; n < 8; ++n) words_[n] ^= (n & 1 ? kHighSign : 0) ^ (n >= 6 ? kSigns : 0);
  }

  template <int kSlabs>
  DEVICE void apply(const u32x4 (&raw)[kSlabs][2], f32x16 (&wide)[kSlabs]) const {
    f32x16 total = {};
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) total = add_product(raw[slab], total);
    total *= -2.0f / kSlabs;
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) wide[slab] = add_product(raw[slab], total);
  }

 private:
  DEVICE f32x16 add_product(const u32x4 (&raw)[2], f32x16 sum) const {
    return mfma_16bit<Half>(words_.hi, raw[1], mfma_16bit<Half>(words_.lo, raw[0], sum));
  }

  u32x8 words_;
};

template <class Half, int kDim>
DEVICE void widen_row(const Lane& lane, bool rotates, const RawRow<kDim>& raw,
                      WideRow<kDim>& wide) {
  if (rotates) return Rotation<Half>(lane).apply(raw, wide);
  UNROLL for (int slab = 0; slab < kDim / kSlab; ++slab) wide[slab] = widen<Half>(raw[slab]);
}

// Over the whole row. It skips NaN.
template <int kSlabs>
DEVICE float largest_magnitude(const f32x16 (&wide)[kSlabs]) {
  float largest = 0;
  UNROLL for (const f32x16& slab : wide) {
    UNROLL for (int i = 0; i < 16; ++i) largest = fmax(largest, __builtin_fabsf(slab[i]));
  }
  return across(largest, fmax);
}

DEVICE u32x4 to_fp8(const f32x16& x, u32 scale) {
  const float unit = bits_as<float>(scale << 23);
  u32x4 codes;
  UNROLL for (int i = 0; i < 4; ++i) {
    const float first = x[4 * i];  // its register is free to take the codes
    codes[i] = insert_fp8<false>(first, x[4 * i + 1], unit, bits_as<u32>(first));
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    codes[i] = insert_fp8<true>(x[4 * i + 2], x[4 * i + 3], unit, codes[i]);
  }
  return codes;
}

}  // namespace wavepair
