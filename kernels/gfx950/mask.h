// Sets the scores of unseen keys to -inf, in the layout of gfx950.
#pragma once

#include "common/mask.h"
#include "gfx950/layout.h"

namespace wavepair {

template <class Layout>
class ScoreMask {
 public:
  DEVICE explicit ScoreMask(const Mask& mask)
      : mask_(mask), first_masked_block_(u32(max(mask.keys_seen_by(0), 0)) / Layout::kBlockN) {}

  DEVICE int keys() const { return mask_.keys_seen_by(kMmaSize - 1); }

  DEVICE void apply(int block, typename Layout::Scores& s) const {
    if (LIKELY(block < first_masked_block_)) return;
    const Lane lane;
    const int first_key = block * Layout::kBlockN;
    const int seen_by_all = mask_.keys_seen_by(0) - first_key;
    const int seen_by_any = mask_.keys_seen_by(kMmaSize - 1) - first_key;
    const int seen = mask_.keys_seen_by(lane.row) - first_key - 4 * lane.half;
    UNROLL for (int tile = 0; tile < Layout::kKeyTiles; ++tile) {
      if (seen_by_any <= kMmaSize * tile) {
        hide_all(s[tile]);
      } else if (seen_by_all < kMmaSize * (tile + 1)) {
        hide_from(seen - kMmaSize * tile, s[tile]);
      }
    }
  }

 private:
  // With 64-bit moves, two registers at a time.
  DEVICE static void hide_all(f32x16& tile) {
    const u32 hidden = pin_sgpr(bit_cast<u32>(-kInfinity));
    u64 pair = bit_cast<u64>(u32x2(hidden));
    pin_vgpr(pair);
    tile = bit_cast<f32x16>(Vector<u64, 8>(pair));
    pin_vgpr(tile);
  }

  // With a bit for each key in place of comparisons, each of which would cost two wait states.
  DEVICE static void hide_from(int first_hidden, f32x16& tile) {
    u32 hidden = ~0u << min(max(first_hidden, 0), kMmaSize - 1);
    pin_vgpr(hidden);
    UNROLL for (int r = 0; r < 16; ++r) {
      const u32 all = sign_extend_bit(hidden, index_in_tile(r));
      tile[r] =
          bit_cast<float>((all & bit_cast<u32>(-kInfinity)) | (~all & bit_cast<u32>(tile[r])));
    }
    pin_vgpr(tile);
  }

  Mask mask_;
  int first_masked_block_;
};

}  // namespace wavepair
