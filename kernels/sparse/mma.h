// The one matrix product that the sparse passes use, the same on both chips.
#pragma once

#include "isa/chip.h"
#include "isa/lanes.h"

namespace wavepair {

using f32x8 = Vector<float, 8>;

constexpr u32 kTwoOnes = 0x3f803f80;  // in bf16

struct MmaLane {
  u32 id = thread_id() % kLanes;
  u32 row = id % 16;
  u32 quarter = id / 16;
};

// c + a b', for 16 rows of 32 values in each. A lane gives values 8 quarter to 8 quarter + 7 of its
// row of a and of b. Element i of its result is row 4 quarter + i of a times its own row of b.
// A `hold` must follow.
template <class Half = __bf16>
DEVICE f32x4 unheld_mma(u32x4 a, u32x4 b, f32x4 c = 0) {
#ifdef __gfx950__
  const auto x = bit_cast<Vector<Half, 8>>(a), y = bit_cast<Vector<Half, 8>>(b);
  if constexpr (__is_same(Half, __bf16)) {
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(x, y, c, 0, 0, 0);
  } else {
    return __builtin_amdgcn_mfma_f32_16x16x32_f16(x, y, c, 0, 0, 0);
  }
#else
  return mfma_16x16x16<Half>(a.hi, b.hi, mfma_16x16x16<Half>(a.lo, b.lo, c));
#endif
}

// `hold_inputs` of isa/gfx950.h, once for a batch of products. Each argument is a vector, or an
// array or struct of them.
template <class Results, class... Factors>
DEVICE void hold([[maybe_unused]] Results& results, [[maybe_unused]] const Factors&... factors) {
#ifdef __gfx950__
  constexpr int kLast = sizeof(Results) / 16 - 1;
  const auto each = (f32x4*)&results;
  UNROLL for (int i = 0; i < kLast; ++i) pin_vgpr(each[i]);
  each[kLast] = hold_inputs(each[kLast], 0, 0);
  const auto keep = [](const auto& all) {
    UNROLL for (u32 i = 0; i < sizeof(all) / 16; ++i) keep_alive(((const u32x4*)&all)[i]);
  };
  (keep(factors), ...);
#else
  if (sizeof(Results) > 16) sched_barrier();  // batches that mingle take more registers
#endif
}

template <class Half = __bf16>
DEVICE f32x4 mma(u32x4 a, u32x4 b, f32x4 c = 0) {
  c = unheld_mma<Half>(a, b, c);
  hold(c, a, b);
  return c;
}

// Of a result whose elements are all alike. Reading both ends keeps the compiler from overlapping
// it with the next result while it is still being written.
DEVICE float any_element(f32x4 result) { return med3(result[0], result[1], result[3]); }

// Two results as one operand, truncated to bf16.
DEVICE u32x4 as_operand(f32x4 low, f32x4 high) {
  const auto a = bit_cast<u32x4>(low), b = bit_cast<u32x4>(high);
  return {high_halves(a[0], a[1]), high_halves(a[2], a[3]), high_halves(b[0], b[1]),
          high_halves(b[2], b[3])};
}

template <class Half>
DEVICE f32x8 widen(u32x4 values) {
  return __builtin_convertvector(bit_cast<Vector<Half, 8>>(values), f32x8);
}

template <class Half>
DEVICE u32x4 narrow(f32x8 values) {
  u32x4 words;
  UNROLL for (int i = 0; i < 4; ++i) words[i] = pack_16bit<Half>(values[2 * i], values[2 * i + 1]);
  return words;
}

// Turns 32 rows of 32 values, so that products can sum over the rows. The result is bf16.
//
// `of(first, second, half)` is an operand whose row r is value `value_of(half, r)` of those rows.
// Results with it as `a`, for half 0 and 1, make an operand with the values in their first order.
template <class Half = __bf16>
class Transpose {
 public:
  DEVICE static u32 value_of(u32 half, u32 row) { return row / 4 * 8 + 4 * half + row % 4; }

  DEVICE explicit Transpose(const MmaLane& lane) {
    const u32 one = u32(bit_cast<unsigned short>(Half(1))) << lane.row % 2 * 16;
    const u32 own = lane.row / 4 == lane.quarter ? one : 0;
    const u32x2 words = {lane.row & 2 ? 0 : own, lane.row & 2 ? own : 0};
    picks_[0] = {words[0], words[1], 0, 0};
    picks_[1] = {0, 0, words[0], words[1]};
  }

  DEVICE u32x4 of(u32x4 first, u32x4 second, int half) const {
    return as_operand(mma<Half>(first, picks_[half]), mma<Half>(second, picks_[half]));
  }

  // Half 0 and half 1.
  DEVICE void both(u32x4 first, u32x4 second, u32x4 (&halves)[2]) const {
    f32x4 results[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      results[i] = unheld_mma<Half>(i % 2 ? second : first, picks_[i / 2]);
    }
    hold(results, first, second, picks_);
    halves[0] = as_operand(results[0], results[1]), halves[1] = as_operand(results[2], results[3]);
  }

 private:
  u32x4 picks_[2];
};

}  // namespace wavepair
