// The matrix phase: O += P V for one block of keys, then S = Q K' for the next.
//
// In that order P is dead before S is born, which is what lets Q stay in registers.
#pragma once

#include "gfx942/staging.h"

namespace wavepair {

class Products {
 public:
  DEVICE explicit Products(const Lane& lane)
      : keys_(key_fragments(lane)), values_(value_fragments(lane)) {}

  // A matrix phase starts with one of these, and so with a barrier. Only the first keys are staged
  // too late to be read before it.
  DEVICE void start_with_keys() {
    set_priority<1>();
    barrier();
    UNROLL for (int i = 0; i < kReadAhead; ++i) fragments_[i] = keys_[i];
  }
  DEVICE void start_with_values() {
    UNROLL for (int i = 0; i < kReadAhead; ++i) fragments_[i] = values_[i];
    set_priority<1>();
    barrier();
  }

  template <bool kKeysFollow>
  DEVICE void weigh_values(const Probabilities& p, Outputs& o) {
    UNROLL for (int i = 0; i < kBlockFragments; ++i) {
      const int ahead = i + kReadAhead;
      if (ahead < kBlockFragments) {
        fragments_[ahead] = values_[ahead];
      } else if (kKeysFollow) {
        fragments_[ahead - kBlockFragments] = keys_[ahead - kBlockFragments];
      }
      const int key_slab = i / kLaneChunks, pair = i % kLaneChunks;
      for_each_product(fragments_[i], [&](u32x2 v, int half, int slab) {
        o[slab][2 * pair + half] = mfma_bf16(v, p[slab][key_slab], o[slab][2 * pair + half]);
      });
    }
    values_.next_block();
  }

  DEVICE void score_keys(const Queries& q, Scores& s) {
    UNROLL for (int i = 0; i < kBlockFragments; ++i) {
      if (i + kReadAhead < kBlockFragments) fragments_[i + kReadAhead] = keys_[i + kReadAhead];
      const int key_slab = i / kLaneChunks, chunk = i % kLaneChunks;
      for_each_product(fragments_[i], [&](u32x2 k, int half, int slab) {
        const f32x4 so_far = chunk == 0 && half == 0 ? f32x4{} : s[slab][key_slab];
        s[slab][key_slab] = mfma_bf16(k, half ? q[slab][chunk].hi : q[slab][chunk].lo, so_far);
      });
    }
    keys_.next_block();
  }

 private:
  // A fragment feeds 6 instructions of 16 cycles, so two ahead covers 192 cycles of LDS latency.
  static constexpr int kReadAhead = 2;

  template <class Product>
  DEVICE static void for_each_product(u32x4 fragment, Product product) {
    keep_order();
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
        product(half ? fragment.hi : fragment.lo, half, slab);
      }
      keep_order();
    }
  }

  FragmentCursor keys_;
  FragmentCursor values_;
  u32x4 fragments_[kBlockFragments];  // only kReadAhead + 1 are alive at a time
};

}  // namespace wavepair
