// K and V in LDS, which is double-buffered: two stages of K, then two of V.
//
// A stage is a block's fragments in order. A fragment has a slot of 16 bytes for each lane, written
// by the lane that loaded it and read by the lane that multiplies it.
#pragma once

#include "common/tile.h"
#include "gfx942/layout.h"

namespace wavepair {

// A lane's slot in each fragment of the current stage.
template <class Config>
class FragmentCursor {
 public:
  static constexpr int kStageBytes = kGroupWaves * 4 * kLanes * sizeof(typename Config::QK::Chunk);
  static constexpr int kKeysAt = 0, kValuesAt = 2 * kStageBytes, kBytes = 4 * kStageBytes;
  static_assert(max(Config::QK::kFragments, Config::PV::kFragments) * kFragmentBytes <= kStageBytes,
                "a stage is the four panels that a group of waves loads");
  static_assert((kStageBytes & (kStageBytes - 1)) == 0, "stages alternate by flipping one bit");
  static_assert(kBytes <= kLdsBytes, "two stages each of K and V must fit in LDS");

  // The XOR swizzle: LDS serves eight lanes at once, such as 0-3 and 20-23, which want what lanes
  // 0, 4, 8, 12, 17, 21, 25, 29 loaded. Flipping bit 1 where bit 3 is set puts those in slots 0, 4,
  // 10, 14, 17, 21, 27, 31, which differ modulo 8 and so share no bank.
  DEVICE FragmentCursor(u32 first_byte, u32 loading_lane)
      : byte_(first_byte + 16 * (loading_lane ^ (loading_lane >> 2 & 2))) {
    pin_vgpr(byte_);
  }

  DEVICE u32x4& operator[](int fragment) const { return (u32x4&)word(fragment, 0); }

  DEVICE u32& word(int fragment, int i) const {
    __attribute__((shared)) alignas(16) static char lds[kBytes];
    return *(u32*)(lds + byte_ + fragment * kFragmentBytes + 4 * i);
  }

  DEVICE void next_stage() { byte_ ^= kStageBytes; }

 private:
  u32 byte_;
};

}  // namespace wavepair
