// Where K and V lie in LDS: a ring of blocks for each, in the same layout.
//
// A "patch" is 16 keys by one panel of channels, 1 KB, which one instruction copies from memory. A
// block is its patches in row-major order. In a patch each key has 64 bytes, as four chunks of 16,
// and chunk c of key r is at place c ^ (r / 4). For example, key 9 keeps its chunks as 2, 3, 0, 1.
// Keys four apart would otherwise share banks, and both kinds of read take several at once.
#pragma once

#include "gfx950/geometry.h"

namespace wavepair {

constexpr int kStepsAhead = 2;  // of the copies; a step takes one block
constexpr int kPatchKeys = 16;
constexpr int kPatchBytes = kPatchKeys * kPanel;

DEVICE u32 byte_in_patch(u32 key, u32 chunk) { return kPanel * key + 16 * (chunk ^ key / 4); }

struct Ring {
  u32 start;
  u32 channels;
  u32 slots;

  DEVICE constexpr u32 slot_bytes() const { return kBlockKeys * channels; }
  DEVICE constexpr u32 slot(u32 step) const { return step % slots * slot_bytes(); }

  // In slot 0. `key` is the first of a patch.
  DEVICE constexpr u32 patch(u32 key, u32 panel) const {
    return key * channels + panel * kPatchBytes;
  }
};

// V is read half a step after K, and needs a slot more. K has it too where there is room.
template <int kDim>
struct Rings {
  static constexpr u32 kValueSlots = kStepsAhead + 2;
  static constexpr u32 kKeySlots = kDim == kValueChannels ? kValueSlots : kStepsAhead + 1;
  static constexpr u32 kKeyBytes = kKeySlots * kBlockKeys * kDim;
  static constexpr u32 kBytes = kKeyBytes + kValueSlots * kBlockKeys * kValueChannels;

  DEVICE static Ring keys() { return {start(), kDim, kKeySlots}; }
  DEVICE static Ring values() { return {start() + kKeyBytes, kValueChannels, kValueSlots}; }

 private:
  DEVICE static u32 start() {
    __attribute__((shared)) alignas(kPatchBytes) static char lds[kBytes];
    return u32(u64((Shared<char>*)lds));
  }
};

}  // namespace wavepair
