// The result of a top-k, and the keys that it ranks.
#pragma once

#include "isa/lanes.h"
#include "isa/math.h"

namespace wavepair {

// Integers that order as the floats do in torch.topk: every NaN on top, and the zeros equal. None
// is 0, which pads a row.
DEVICE u32 rank_key(float score) {
  const u32 bits = bit_cast<u32>(score + 0.0f);
  return score != score ? ~0u : bits ^ (u32(int(bits) >> 31) | 0x80000000);
}

// The top k of a row are all its keys above `key`, and the first `ties` of those that equal it. So
// ties go to the lower index, whichever strategy found the cut.
struct Cut {
  u32 key;
  u32 ties;

  // For a wave that walks the row in order, 64 keys at a time. Whether this lane's is among them.
  DEVICE bool takes(u32 own) {
    const u64 tied = ballot(own == key);
    const bool taken = own > key || (own == key && lanes_below(tied) < ties);
    skip(count_lanes(tied));
    return taken;
  }

  // Passes over a part of the row that has so many keys equal to `key`.
  DEVICE void skip(u32 tied) { ties -= min(ties, tied); }
};

// Calls visit(index, item) for items first to end of a row, in order and with all lanes active.
// Past the end the item is 0. Several loads are in flight at once.
template <int kDepth = 4>
DEVICE void for_each(auto item_at, u32 first, u32 end, auto visit) {
  const u32 lane = lane_id();
  for (u32 start = first; start < end; start += kDepth * kLanes) {
    decltype(item_at(0)) items[kDepth];
    UNROLL for (int i = 0; i < kDepth; ++i) {
      items[i] = item_at(min(start + i * kLanes + lane, end - 1));
    }
    // One wait for all. A later one would also be for whatever `visit` has stored.
    UNROLL for (auto& item : items) pin_vgpr(item);
    UNROLL for (int i = 0; i < kDepth; ++i) {
      const u32 index = start + i * kLanes + lane;
      if (start + i * kLanes < end) visit(index, index < end ? items[i] : 0);
    }
  }
}

}  // namespace wavepair
