// Moves the top k tokens of a row to its front. Each side keeps its order.
#pragma once

#include "sparse/params.h"

#include "sparse/radix.h"

namespace wavepair {

// Writes a wave's run, from `first` to `end`. The earlier runs have `taken` of the k.
// `unpack(i, item)` is a key below 2^32 - 1, and a token.
template <int kDepth>
DEVICE void partition(u32 first, u32 end, auto item_at, auto unpack, Cut cut, u32 taken, u32 k,
                      auto* order) {
  u32 tied = 0;
  for_each<kDepth>(item_at, first, end, [&](u32 i, u32 item) {
    const u32x2 both = unpack(i, item);
    const u64 above = ballot(both[0] > cut.key), equal = ballot(both[0] == cut.key);
    const u32 earlier_ties = tied + lanes_below(equal);
    const u32 ahead = taken + lanes_below(above) + min(earlier_ties, cut.ties);
    const bool takes = both[0] >= cut.key + (earlier_ties >= cut.ties);
    if (LIKELY(i < end)) order[takes ? ahead : k + i - ahead] = both[1];
    taken += count_lanes(above), tied += count_lanes(equal);
  });
}

// Places first <= place < end, in whole units but for a head's last.
struct Group {
  u32 first, end, unit, units;

  DEVICE u32 size() const { return end - first; }
  DEVICE Group from_zero() const { return {0, size(), unit, units}; }

  // One of the 2^levels groups that it becomes. The lowest bit of `index` picks the first half, so
  // the groups come largest first. Some may be empty.
  DEVICE Group below(u32 levels, u32 index) const {
    Group part = *this;
    for (u32 bit = 0; bit < levels; ++bit) {
      const u32 earlier = (part.units + 1) / 2, is_later = index >> bit & 1;
      part.first += is_later * earlier * unit;
      part.units = is_later ? part.units - earlier : earlier;
    }
    part.end = min(part.first + part.units * unit, end);
    part.first = min(part.first, end);
    return part;
  }
};

// Halves the groups that lie `level` below a root. Keys are bytes, so one step of radix selection
// finds a median. Many waves take all the groups at once, each a run of places of the one that its
// number ends in. A lone wave takes one at a time. `Word` is u32, in LDS or in memory.
template <int kWaves, class Word>
class Halving {
 public:
  DEVICE Halving(const Group& root, u32 level, u32 index, Word* scratch, Histogram* histograms)
      : node(1 << level | index),
        group(root.below(level, index)),
        level_(kWaves > 1 ? level : 0),
        items_(scratch),
        histograms_(histograms) {
    const u32 run = ceil_div(group.size() << level_, kWaves * kLanes) * kLanes;
    first = min(group.first + (wave_ >> level_) * run, group.end);
    end = min(first + run, group.end);
    histograms_[wave_].of_lane() = 0;
    sync_lanes();
  }

  // Lanes past the end must repeat the last place's key and token.
  DEVICE void add(u32 place, u32 key, u32 token) const {
    key = group.units < 2 ? 1 : key;
    items_[min(place, end - 1)] = token << 8 | key;
    add_in_lds(histograms_[wave_].bins[RadixSearch::bin(key, kStep)], place < end);
  }

  // The highest keys make the earlier half. A single unit keeps its order.
  template <int kDepth>
  DEVICE void write(Word* order) const {
    sync();
    u32x4 all = 0, earlier = 0;
    for (u32 wave = wave_ % (1 << level_); wave < kWaves; wave += 1 << level_) {
      if (wave == wave_) earlier = all;
      all += histograms_[wave].of_lane();
    }
    const u32 k = group.below(1, 0).size();
    RadixSearch cut{{0, k}};
    cut.narrow(all, kStep);

    u32 taken = 0;
    if constexpr (kWaves > 1) {
      const u32 last = RadixSearch::bin(cut.key, kStep), bin = 4 * lane_id();
      u32 above = 0, tied = 0;
      UNROLL for (u32 i = 0; i < 4; ++i) {
        above += bin + i < last ? earlier[i] : 0;
        tied += bin + i == last ? earlier[i] : 0;
      }
      tied = min(readlane(tied, last / 4), cut.ties);
      cut.skip(tied);
      taken = wave_sum(above) + tied;
    }
    partition<kDepth>(
        first - group.first, end - group.first, [&](u32 i) { return items_[group.first + i]; },
        [](u32, u32 item) { return u32x2{item & 0xff, item >> 8}; }, cut, taken, k,
        order + group.first);
    sync();
  }

  const u32 node;  // numbers the groups of all levels, from 1
  const Group group;
  u32 first, end;

 private:
  static constexpr u32 kStep = kRadixSteps - 1;
  DEVICE static void sync() { kWaves > 1 ? global_barrier() : sync_lanes(); }

  const u32 level_, wave_ = pin_sgpr(Team<kWaves>::wave());
  Word* items_;
  Histogram* histograms_;
};

}  // namespace wavepair
