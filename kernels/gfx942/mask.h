// Sets the scores of unseen keys to -inf, in the layout of gfx942.
#pragma once

#include "common/mask.h"
#include "gfx942/layout.h"

namespace wavepair {

template <class Layout>
DEVICE void apply_mask(const Mask& mask, int first_key, typename Layout::Scores& s) {
  if (LIKELY(first_key + Layout::kBlockN <= mask.keys_seen_by(0))) return;
  const Lane lane;
  int seen[Layout::kRowsPerLane];  // counted from the lane's first key
  UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
    seen[row] = mask.keys_seen_by(kMmaSize * row + lane.row) - first_key - 4 * lane.quarter;
  }
  UNROLL for (int tile = 0; tile < Layout::kKeyTiles; ++tile) {
    UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
      UNROLL for (int i = 0; i < 4; ++i) {
        s[row][tile][i] = kMmaSize * tile + i < seen[row] ? s[row][tile][i] : -kInfinity;
      }
    }
  }
}

}  // namespace wavepair
