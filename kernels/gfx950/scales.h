// Power-of-two scales, which the matrix unit applies for free. A scale is a byte e, worth
// 2^(e - 127). A query has its own; the keys of a block share one, and so do its values.
#pragma once

#include "common/params.h"
#include "gfx950/geometry.h"

namespace wavepair {

constexpr u32 kUnitScale = 127;
constexpr u32 kNanScale = 255;

// A block's two scales share a word.
constexpr int kKeyScaleByte = 0;
constexpr int kValueScaleByte = 1;
__attribute__((constant)) const u32 kUnitScales = kUnitScale * 0x0101;

// The scale that takes `largest` into [128, 256). It leaves room for 2^-8 more.
DEVICE u32 scale_for(float largest) { return max(bits_as<u32>(largest) >> 23, 16u) - 7; }

// Packed sequences have a batch stride of one word, which leaves each room for a partial block.
DEVICE u64 scales_address(const Params& args, const Tile& tile) {
  return args.scales.address(tile.sequence, tile.kv_head, tile.first_key_row / kBlockKeys);
}

class BlockScales {
 public:
  DEVICE BlockScales(const Params& args, const Tile& tile, int first_block) {
    const bool exist = args.scales.base && tile.keys > 0;
    address_ = exist ? scales_address(args, tile) : u64(&kUnitScales);
    last_ = exist ? u32(tile.keys - 1) / kBlockKeys : 0;
    first_ = at(offset_of(first_block));
  }

  DEVICE u32 first() const { return first_; }

  // Words past the last block were never written, and might hold kNanScale.
  DEVICE u32 offset_of(u32 block) const { return 4 * min(block, last_); }
  DEVICE u32 at(u32 offset) const { return *(Constant<u32>*)(address_ + offset); }

 private:
  u64 address_;
  u32 last_;
  u32 first_;
};

}  // namespace wavepair
