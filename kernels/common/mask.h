// Which keys a query sees. Always a prefix of its sequence's keys.
#pragma once

#include "common/tile.h"

namespace wavepair {

class Mask {
 public:
  // A causal mask aligns bottom-right: the last query sees the last key.
  DEVICE Mask(const Tile& tile, bool causal)
      : keys_(tile.keys),
        seen_by_first_row_(causal ? tile.keys - tile.sequence_queries + tile.first_query + 1
                                  : tile.keys) {}

  // For a row of the tile. Negative counts mean none.
  DEVICE int keys_seen_by(int row) const { return min(seen_by_first_row_ + row, keys_); }

  template <int kBlockKeys>
  DEVICE int blocks_seen_by(int row) const {
    return u32(max(keys_seen_by(row), 0) + kBlockKeys - 1) / kBlockKeys;
  }

 private:
  int keys_;
  int seen_by_first_row_;
};

}  // namespace wavepair
