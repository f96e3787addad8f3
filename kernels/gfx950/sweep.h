// The blocks of keys that one wave takes for one job, and their masks.
#pragma once

#include "common/mask.h"
#include "gfx950/geometry.h"

namespace wavepair {

class Sweep {
 public:
  // Above the diagonal a wave stops before the others. It takes at least one block.
  DEVICE Sweep(const Tile& tile, const Strip& strip, bool causal, const BlockRange& blocks)
      : first(blocks.first),
        end(max(min(blocks_seen<kBlockKeys>(tile, strip, causal), blocks.end), first + 1)),
        mask_(tile, strip, causal),
        first_masked_(u32(max(mask_.keys_seen_by(0), 0)) / kBlockKeys) {}

  DEVICE void hide_unseen_keys(int block, Scores& s) const {
    if (__builtin_expect(block < first_masked_, true)) return;
    const Lane lane;
    const int first_key = block * kBlockKeys;
    const int seen_by_all = mask_.keys_seen_by(0) - first_key;
    const int seen_by_any = mask_.keys_seen_by(kSlab - 1) - first_key;
    const int seen = mask_.keys_seen_by(lane.row) - first_key - 4 * lane.half;
    UNROLL for (int slab = 0; slab < kKeySlabs; ++slab) {
      if (seen_by_any <= kSlab * slab) {
        fill(s[slab], -kInfinity);
      } else if (seen_by_all < kSlab * (slab + 1)) {
        hide(s[slab], seen - kSlab * slab);
      }
    }
  }

  int first;
  int end;

 private:
  // With bits in place of comparisons, each of which would cost two wait states.
  DEVICE static void hide(f32x16& slab, int seen) {
    u32 hidden = ~0u << min(max(seen, 0), kSlab - 1);
    pin(hidden);
    UNROLL for (int r = 0; r < 16; ++r) {
      const u32 all = spread_bit(hidden, place_in_slab(r));
      slab[r] = bits_as<float>((all & bits_as<u32>(-kInfinity)) | (~all & bits_as<u32>(slab[r])));
    }
    pin(slab);
  }

  Mask mask_;
  int first_masked_;
};

}  // namespace wavepair
