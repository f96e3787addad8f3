// K and V in LDS: a ring of stages for each, where a stage holds one block. It counts in bytes, so
// it serves every number format.
//
// A subtile is 16 keys by 64 bytes, the 1 KB that one direct load writes. A stage is its subtiles
// in row-major order. Within a subtile, a key's four chunks of 16 bytes are XOR-swizzled: chunk c
// of key r is at place c ^ (r / 4). For example, key 9 keeps its chunks as 2, 3, 0, 1. Keys four
// apart would otherwise share banks, and the reads of both K and V take several such keys at once.
#pragma once

#include "gfx950/layout.h"

namespace wavepair {

constexpr int kPrefetchBlocks = 2;  // how far the loads run ahead of the products
constexpr int kSubtileKeys = 16;
constexpr int kSubtileWidth = 64;  // bytes
constexpr int kSubtileBytes = kSubtileKeys * kSubtileWidth;

DEVICE u32 byte_in_subtile(u32 key, u32 chunk) {
  return kSubtileWidth * key + 16 * (chunk ^ key / 4);
}

struct Ring {
  u32 start;
  u32 row_bytes;
  u32 block_keys;
  u32 stages;

  DEVICE constexpr u32 stage_bytes() const { return block_keys * row_bytes; }

  // A stage is known by its offset in bytes.
  DEVICE constexpr u32 next(u32 stage) const {
    const u32 bytes = stages * stage_bytes(), after = stage + stage_bytes();
    return (bytes & (bytes - 1)) == 0 ? after % bytes : after == bytes ? 0 : after;
  }

  // Within a stage. `key` is a multiple of kSubtileKeys.
  DEVICE constexpr u32 subtile(u32 key, u32 column) const {
    return key * row_bytes + column * kSubtileBytes;
  }
};

template <class Config>
struct Rings {
  static constexpr u32 kBlockN = Config::Layout::kBlockN;
  static constexpr u32 kKeyRowBytes = Config::QK::kRowBytes, kValueRowBytes = Config::PV::kRowBytes;
  static_assert(kKeyRowBytes % kSubtileWidth == 0 && kValueRowBytes % kSubtileWidth == 0,
                "a row must be whole subtiles");

  // K needs a stage for the block that is read, and one for each in flight. V is read a phase after
  // K and needs one more. K has that too where it fits, as a power of two is quicker to index.
  static constexpr u32 kValueStages = kPrefetchBlocks + 2;
  static constexpr bool kRoomy =
      kValueStages * kBlockN * (kKeyRowBytes + kValueRowBytes) < kLdsBytes;
  static constexpr u32 kKeyStages = kRoomy ? kValueStages : kPrefetchBlocks + 1;

  static constexpr u32 kKeyBytes = kKeyStages * kBlockN * kKeyRowBytes;
  static constexpr u32 kBytes = kKeyBytes + kValueStages * kBlockN * kValueRowBytes;

  DEVICE static Ring keys() { return {start(), kKeyRowBytes, kBlockN, kKeyStages}; }
  DEVICE static Ring values() {
    return {start() + kKeyBytes, kValueRowBytes, kBlockN, kValueStages};
  }

 private:
  DEVICE static u32 start() {
    __attribute__((shared)) alignas(kSubtileBytes) static char lds[kBytes];
    return u32(u64((Shared<char>*)lds));
  }
};

// The swizzle is not a constant offset, so a lane keeps two addresses into a stage. Each read adds
// a subtile's offset to one of them.
using LaneAddresses = u32[2];

}  // namespace wavepair
