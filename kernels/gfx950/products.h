// The matrix phase: the row sums and O += P V for one block of keys, then S = Q K' for the next.
//
// A fragment is one instruction's A operand: a slab of keys or channels, by a panel.
#pragma once

#include "gfx950/ring.h"
#include "gfx950/scales.h"

namespace wavepair {

// Sums each query's codes on the matrix unit, with two sparse instructions of 16 cycles.
//
// They see a panel of P as 16 columns, in which queries n and n + 16 take turns, 16 codes each.
// Row 4 g + i picks the turns of lane group g's query, and of every four codes the two at 2 i. So a
// lane's elements 0 and 1 add up to its own query's sum.
class RowSummer {
 public:
  DEVICE explicit RowSummer(const Lane& lane) : places_(lane.id % 2 ? 0xeeeeeeee : 0x44444444) {
    constexpr u32 kOnes = 0x38383838;
    const u32 first = (lane.id & 6) == 0 ? kOnes : 0, second = (lane.id & 6) == 4 ? kOnes : 0;
    ones_ = {first, first, second, second};
    pin(ones_);
    pin(places_);
  }

  DEVICE void add(const Probabilities& p, f32x4& sums) const {
    UNROLL for (u32x8 panel : p.panels) sums = sparse_mfma_fp8(ones_, places_, panel, sums);
    pin(sums);
  }

 private:
  u32x4 ones_;
  u32 places_;
};

template <int kDim>
class Products {
 public:
  DEVICE explicit Products(const Lane& lane) : summer_(lane) {
    // In a read of V, a run of 16 lanes points at the eight keys that its half holds in P.
    const u32 value_key = 4 * lane.half + place_in_slab(lane.id % 16 / 2);
    UNROLL for (int i = 0; i < 2; ++i) {
      key_bytes_[i] = keys().start + keys().patch(lane.row & kPatchKeys, 0) +
                      byte_in_patch(lane.row % kPatchKeys, 2 * i + lane.half);
      value_bytes_[i] =
          values().start + byte_in_patch(value_key, 2 * i + lane.row / 16) + lane.id % 2 * 8;
      pin(key_bytes_[i]);
      pin(value_bytes_[i]);
    }
  }

  // Before `score_keys`, unless `weigh_values` has done it.
  DEVICE void read_first_keys(u32 step) {
    UNROLL for (int i = 0; i < kReadAhead; ++i) key_fragments_[i] = key_fragment(step, i);
  }

  template <bool kKeysFollow>
  DEVICE void weigh_values(u32 step, u32 scales, const Probabilities& p, f32x4& sums, Outputs& o) {
    u32x8 fragments[kValueFragments];
    fragments[0] = value_fragment(step, 0);
    keep_order();
    summer_.add(p, sums);
    UNROLL for (int i = 1; i < kReadAhead; ++i) fragments[i] = value_fragment(step, i);
    UNROLL for (int i = 0; i < kValueFragments; ++i) {
      keep_order();
      f32x16& slab = o[i % kChannelSlabs];
      slab = mfma_fp8<kValueScaleByte>(fragments[i], scales, p.panels[i / kChannelSlabs], p.scale,
                                       slab);
      keep_order();
      const int ahead = i + kReadAhead, key = ahead - kValueFragments;
      if (key < 0) fragments[ahead] = value_fragment(step, ahead);
      if (key >= 0 && kKeysFollow) key_fragments_[key] = key_fragment(step + 1, key);
    }
  }

  // `meanwhile(i)` issues under matrix instruction i.
  template <class Meanwhile>
  DEVICE void score_keys(u32 step, u32 scales, const Queries<kDim>& q, Scores& s,
                         Meanwhile meanwhile) {
    UNROLL for (int i = 0; i < kKeyFragments; ++i) {
      const int slab = i / kPanels, panel = i % kPanels, ahead = i + kReadAhead;
      keep_order();
      s[slab] = mfma_fp8<kKeyScaleByte>(key_fragments_[i], scales, q.panels[panel], q.scale,
                                        panel == 0 ? f32x16{} : s[slab]);
      keep_order();
      if (ahead < kKeyFragments) key_fragments_[ahead] = key_fragment(step, ahead);
      meanwhile(i);
    }
  }

  static constexpr int kPanels = kDim / kPanel;
  static constexpr int kKeyFragments = kKeySlabs * kPanels;

 private:
  static constexpr int kValueFragments = kChannelSlabs * kKeyPanels;
  static constexpr int kReadAhead = 3;  // instructions of 64 cycles

  DEVICE static Ring keys() { return Rings<kDim>::keys(); }
  DEVICE static Ring values() { return Rings<kDim>::values(); }

  DEVICE u32x8 key_fragment(u32 step, int i) const {
    const auto read = [&](int chunks) {
      const u32 patch = keys().patch(i / kPanels * kSlab, i % kPanels);
      return *(Shared<u32x4>*)u64(key_bytes_[chunks] + keys().slot(step) + patch);
    };
    return join(read(0), read(1));
  }

  DEVICE u32x8 value_fragment(u32 step, int i) const {
    const int slab = i % kChannelSlabs, first_key = i / kChannelSlabs * kPanel;
    u32x8 fragment;
    UNROLL for (int n = 0; n < kPanel / kPatchKeys; ++n) {
      const u32 patch = values().patch(first_key + n * kPatchKeys, slab / 2);
      const u32x2 column = read_byte_column(value_bytes_[slab % 2] + values().slot(step) + patch);
      fragment[2 * n] = column[0];
      fragment[2 * n + 1] = column[1];
    }
    return fragment;
  }

  RowSummer summer_;
  u32 key_bytes_[2];
  u32 value_bytes_[2];
  u32x8 key_fragments_[kKeyFragments];  // only kReadAhead are alive at a time
};

}  // namespace wavepair
