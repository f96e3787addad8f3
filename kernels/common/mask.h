// Which keys a wave tile's queries see. For each it is one range of their sequence's keys.
#pragma once

#include "common/tile.h"

namespace wavepair {

// first <= key < end. It may start below 0, and be empty.
struct KeyRange {
  int first;
  int end;
};

class Mask {
 public:
  // The diagonal aligns bottom-right: the last query's is the last key.
  DEVICE Mask(const Params& params, const Tile& tile, const WaveTile& rows) {
    const KeyMask& keys = params.key_mask;
    ranks_ = keys.ranks ? keys.ranks + 4 * u64(tile.kv.sequence) * (keys.positions + 1) : 0;
    positions_ = keys.ranks ? keys.positions : tile.kv.seqlen_k;
    const int diagonal = positions_ - tile.seqlen_q + rows.first_query;
    first_row_ = {max(diagonal - params.window.left, -kMostRows),
                  min(diagonal + 1 + params.window.right, positions_)};
  }

  // Every query sees so many keys.
  DEVICE explicit Mask(int keys) : ranks_(0), positions_(keys), first_row_{-kMostRows, keys} {}

  // Neither bound falls from one row to the next.
  DEVICE KeyRange seen_by(int row) const {
    const KeyRange seen = {first_row_.first + row, min(first_row_.end + row, positions_)};
    if (LIKELY(!ranks_)) return seen;
    return {rank_of(seen.first), rank_of(seen.end)};
  }

 private:
  static constexpr int kMostRows = 64;  // of a wave tile

  // A window counts all positions, though under a key mask only those that are seen are loaded.
  DEVICE int rank_of(int position) const {
    return ((Constant<int>*)ranks_)[min(max(position, 0), positions_)];
  }

  u64 ranks_;
  int positions_;
  KeyRange first_row_;
  [[maybe_unused]] u32 padding_ = 0;  // the compiler would copy unnamed padding byte by byte
};

}  // namespace wavepair
