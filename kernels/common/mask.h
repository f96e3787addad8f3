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
  DEVICE Mask(const Params& params, const Tile& tile, const WaveTile& rows)
      : ranks_(params.key_mask.ranks),
        sequence_(tile.kv.sequence),
        positions_(ranks_ ? params.key_mask.positions : tile.kv.seqlen_k) {
    const int diagonal = positions_ - tile.seqlen_q + rows.first_query;
    first_row_ = {max(diagonal - params.window.left, -kMostRows),
                  min(diagonal + 1 + params.window.right, positions_)};
  }

  // Every query sees so many keys.
  DEVICE explicit Mask(int keys) : positions_(keys), first_row_{-kMostRows, keys} {}

  // A row's window, which counts every position. Under a key mask only the keys that are seen are
  // loaded, and `seen_by` counts those.
  DEVICE KeyRange positions_of(int row) const {
    return {first_row_.first + row, min(first_row_.end + row, positions_)};
  }

  // Neither bound falls from one row to the next. If the row differs from lane to lane, its loads
  // are awaited in their branch: or calls with no key mask would wait too, and for their
  // prefetches.
  template <bool kPerLane = false>
  DEVICE KeyRange seen_by(int row) const {
    KeyRange seen = positions_of(row);
    if (LIKELY(!ranks_)) return seen;
    seen = {rank_of(seen.first), rank_of(seen.end)};
    if (kPerLane) pin_vgpr(seen.first), pin_vgpr(seen.end);
    return seen;
  }

 private:
  static constexpr int kMostRows = 64;  // of a wave tile

  DEVICE int rank_of(int position) const {
    const auto own = (Constant<int>*)ranks_ + u64(sequence_) * u32(positions_ + 1);
    return own[u32(min(max(position, 0), positions_))];
  }

  u64 ranks_ = 0;
  u32 sequence_ = 0;
  int positions_;
  KeyRange first_row_;
};

}  // namespace wavepair
