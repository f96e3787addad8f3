// Which keys a wave tile's queries see. It is always a prefix of their sequence's keys.
#pragma once

#include "common/tile.h"

namespace wavepair {

class Mask {
 public:
  // A causal mask aligns bottom-right: the last query sees the last key.
  DEVICE Mask(const Params& params, const Tile& tile, const WaveTile& rows)
      : seqlen_k_(tile.kv.seqlen_k),
        seen_by_first_row_(params.causal ? seqlen_k_ - tile.seqlen_q + rows.first_query + 1
                                         : seqlen_k_) {}

  // A negative count means none.
  DEVICE int keys_seen_by(int row) const { return min(seen_by_first_row_ + row, seqlen_k_); }

 private:
  int seqlen_k_;
  int seen_by_first_row_;
};

}  // namespace wavepair
