// Which keys a strip's queries see. Always a prefix of their sequence's keys.
#pragma once

#include "common/tile.h"

namespace wavepair {

class Mask {
 public:
  // A causal mask aligns bottom-right: the last query sees the last key.
  DEVICE Mask(const Tile& tile, const Strip& strip, bool causal)
      : keys_(tile.keys),
        seen_by_first_row_(causal ? tile.keys - tile.queries + strip.first_query + 1 : tile.keys) {}

  // Negative counts mean none.
  DEVICE int keys_seen_by(int row) const { return min(seen_by_first_row_ + row, keys_); }

 private:
  int keys_;
  int seen_by_first_row_;
};

// By any query of the strip. No strip of a tile sees more than its first.
template <int kBlockKeys>
DEVICE int blocks_seen(const Tile& tile, const Strip& strip, bool causal) {
  const int keys = strip.queries ? Mask(tile, strip, causal).keys_seen_by(strip.queries - 1) : 0;
  return u32(max(keys, 0) + kBlockKeys - 1) / kBlockKeys;
}

}  // namespace wavepair
