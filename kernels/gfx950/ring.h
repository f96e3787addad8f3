// Where K and V lie in LDS: a ring of blocks for each, in the same layout.
//
// A "patch" is 16 keys by one panel of channels, 1 KB, which one instruction copies from memory. A
// block is its patches in row-major order. In a patch each key has 64 bytes, as four chunks of 16,
// and chunk c of key r is at place c ^ (r / 4). For example, key 9 keeps its chunks as 2, 3, 0, 1.
// Keys four apart would otherwise share banks, and both kinds of read take several at once.
#pragma once

#include "gfx950/geometry.h"

namespace wavepair {

constexpr int kRingSlots = 4;
constexpr int kPatchKeys = 16;
constexpr int kPatchBytes = kPatchKeys * kPanel;

DEVICE u32 byte_in_patch(u32 key, u32 chunk) { return kPanel * key + 16 * (chunk ^ key / 4); }

struct Ring {
  u32 start;
  u32 channels;

  DEVICE constexpr u32 slot(u32 step) const { return step % kRingSlots * kBlockKeys * channels; }

  // In slot 0. `key` is the first of a patch.
  DEVICE constexpr u32 patch(u32 key, u32 panel) const {
    return key * channels + panel * kPatchBytes;
  }
};

template <int kDim>
struct Rings {
  static constexpr u32 kKeyBytes = kRingSlots * kBlockKeys * kDim;
  static constexpr u32 kBytes = kKeyBytes + kRingSlots * kBlockKeys * kValueChannels;
  static_assert(kBytes <= 160 * 1024);

  DEVICE static Ring keys() { return {start(), kDim}; }
  DEVICE static Ring values() { return {start() + kKeyBytes, kValueChannels}; }

 private:
  DEVICE static u32 start() {
    __attribute__((shared)) alignas(kPatchBytes) static char lds[kBytes];
    return u32(u64((Shared<char>*)lds));
  }
};

}  // namespace wavepair
