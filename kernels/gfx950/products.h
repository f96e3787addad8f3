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

  // A product's first fragments are read early, so that it need not wait for LDS. In the loop,
  // `weigh_values` does this.
  DEVICE void read_first_keys(u32 step) {
    aim(keys(), step, key_bytes_, keys_at_);
    UNROLL for (int i = 0; i < kReadAhead; ++i) key_fragments_[i] = key_fragment(i);
  }

  DEVICE void aim_at_values(u32 step) { aim(values(), step, value_bytes_, values_at_); }
  DEVICE void read_first_values() { value_fragments_[0] = value_fragment(0); }

  // `meanwhile(i)` issues under matrix instruction i.
  template <class Meanwhile>
  DEVICE void score_keys(u32 scales, const Queries<kDim>& q, Scores& s, Meanwhile meanwhile) {
    UNROLL for (int i = 0; i < kKeyFragments; ++i) {
      const int slab = i / kPanels, panel = i % kPanels, ahead = i + kReadAhead;
      keep_order();
      s[slab] = mfma_fp8<kKeyScaleByte>(key_fragments_[i], scales, q.panels[panel], q.scale,
                                        panel == 0 ? f32x16{} : s[slab]);
      keep_order();
      if (ahead < kKeyFragments) key_fragments_[ahead] = key_fragment(ahead);
      meanwhile(i);
    }
  }

  // It ends by reading the first keys of `next_step`.
  template <class Meanwhile>
  DEVICE void weigh_values(const u32& next_step, u32 scales, const Probabilities& p, f32x4& sums,
                           Outputs& o, Meanwhile meanwhile) {
    value_fragments_[1] = value_fragment(1);
    keep_order();
    summer_.add(p, sums);
    UNROLL for (int i = 0; i < kValueFragments; ++i) {
      f32x16& slab = o[i % kChannelSlabs];
      const u32x8& panel = p.panels[i / kChannelSlabs];
      keep_order();
      slab = mfma_fp8<kValueScaleByte>(value_fragments_[i], scales, panel, p.scale, slab);
      keep_order();
      const int value = i + 2, key = i + kReadAhead - kValueFragments;
      if (value < kValueFragments) value_fragments_[value] = value_fragment(value);
      if (key == -1) aim(keys(), next_step, key_bytes_, keys_at_);
      if (key >= 0) key_fragments_[key] = key_fragment(key);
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

  // Pinned, or this arithmetic would drift to where nothing hides it.
  DEVICE static void aim(const Ring& ring, u32 step, const u32 (&bytes)[2], u32 (&addresses)[2]) {
    const u32 slot = ring.slot(here(step));
    UNROLL for (int i = 0; i < 2; ++i) addresses[i] = bytes[i] + slot, pin(addresses[i]);
  }

  DEVICE u32x8 key_fragment(int i) const {
    const u32 patch = keys().patch(i / kPanels * kSlab, i % kPanels);
    const auto read = [&](u32 address) { return *(Shared<u32x4>*)u64(address + patch); };
    return join(read(keys_at_[0]), read(keys_at_[1]));
  }

  DEVICE u32x8 value_fragment(int i) const {
    const int slab = i % kChannelSlabs, first_key = i / kChannelSlabs * kPanel;
    u32x8 fragment;
    UNROLL for (int n = 0; n < kPanel / kPatchKeys; ++n) {
      const u32 patch = values().patch(first_key + n * kPatchKeys, slab / 2);
      const u32x2 column = read_byte_column(values_at_[slab % 2] + patch);
      fragment[2 * n] = column[0];
      fragment[2 * n + 1] = column[1];
    }
    return fragment;
  }

  RowSummer summer_;
  u32 key_bytes_[2];
  u32 value_bytes_[2];
  u32 keys_at_[2];  // the same, in the slot that is being read
  u32 values_at_[2];
  u32x8 key_fragments_[kKeyFragments];  // only kReadAhead of all these are alive at a time
  u32x8 value_fragments_[kValueFragments];
};

}  // namespace wavepair
