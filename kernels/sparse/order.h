// The passes that order tokens by similarity. A workgroup takes a group of the tree, reads its
// features once, and halves it several times.
#pragma once

#include "sparse/subtree.h"

#include "isa/memory.h"

namespace wavepair {

DEVICE Group group_of(const HeadOfTokens& own) {
  const Tokens& tokens = own.tokens;
  const Group all = {tokens.outliers, tokens.x.rows, tokens.unit,
                     tokens.units - (tokens.outliers > 0)};
  return all.below(tokens.level, own.index);
}

// For a group that fits in LDS. A lone wave is best, if there is room for one on every SIMD.
struct HalveSmall {
  static constexpr u32 kMostTokens = 384;
  static constexpr int kWaves = 4 * sizeof(Subtree<1, kMostTokens>) <= kLdsBytes ? 1 : 4;
  static constexpr KernelInfo kInfo = sparse_info(kWaves, 0, kMostTokens);

  DEVICE static void run(const SparseParams&) {
    __attribute__((shared)) static Subtree<kWaves, kMostTokens> tree;
    const auto own = HeadOfTokens::of_workgroup();
    const Group group = group_of(own), root = group.from_zero();
    const auto order = own.part<u32>(own.tokens.order) + group.first;
    tree.load(own.part<u32x4>(own.tokens.features, 4), root.end,
              [&](u32 place) { return order[place]; });
#pragma nounroll
    for (u32 level = 0; level < own.tokens.levels; ++level) {
#pragma nounroll
      for (u32 i = Team<kWaves>::wave() % (1 << level); i < 1u << level; i += kWaves) {
        const Group part = root.below(level, i);
        if (kWaves == 1 && part.units < 2) break;
        tree.halve(root, level, i,
                   part.units < 2 ? Ruler{} : tree.find_ruler(part, own.tokens.rounds));
      }
    }
    if (Team<kWaves>::wave()) return;

    // All are read before any is written.
    for_each<kMostTokens / kLanes>([&](u32 place) { return order[tree.order[place]]; }, 0, root.end,
                                   [&](u32 place, u32 token) {
                                     if (place < root.end) order[place] = token;
                                   });
  }
};

// For any group, and up to four levels. The tree of a sample gives all their rulers, and one matrix
// product then gives a token its key by each, since it is not yet known which it will need.
class HalveLarge {
  static constexpr int kWaves = 8, kNodes = 2 * kWaves, kSamples = 768;
  using Sample = Subtree<kWaves, kSamples>;

 public:
  static constexpr KernelInfo kInfo = sparse_info(kWaves);

  DEVICE static void run(const SparseParams&) {
    __attribute__((shared)) static Sample tree;
    const auto own = HeadOfTokens::of_workgroup();
    const Group group = group_of(own);
    const HalveLarge self(own, group);
    self.write_keys(self.ruler_of_lane(tree, own.tokens.rounds));
    global_barrier();
#pragma nounroll
    for (u32 level = 0; level < self.levels_; ++level) {
      const u32 index = wave_id() % (1 << level);
      self.halve({group.from_zero(), level, index, self.ranked_, tree.histograms},
                 level + 1 == self.levels_);
    }
  }

 private:
  DEVICE HalveLarge(const HeadOfTokens& own, const Group& group)
      : n_(group.size()),
        levels_(own.tokens.levels),
        key_stride_(ceil_div(n_, kLanes) * kLanes),
        features_(own.part<u32x4>(own.tokens.features, 4)),
        order_(own.part<u32>(own.tokens.order) + group.first),
        ranked_(own.part<u32>(own.tokens.ranked) + group.first),
        tokens_(own.part<u32>(own.tokens.earlier_order) + group.first),
        keys_((Global<unsigned char>*)own.tokens.node_keys +
              (u64(own.number) * own.tokens.units * group.unit + group.first) * kNodes) {}

  // That of node `row`.
  DEVICE Ruler ruler_of_lane(Sample& tree, u32 rounds) const {
    __attribute__((shared)) static u32x4 directions[kNodes][4];
    __attribute__((shared)) static f32x2 lines[kNodes];
    const auto ruler = [&](u32 node) {
      return Ruler{directions[node][lane_id() / 16], lines[node][0], lines[node][1]};
    };
    const Group root = {0, kSamples, kSamples / kNodes, kNodes};
    tree.load(features_, kSamples, [&](u32 i) { return order_[sample_of<kSamples>(i, n_)]; });
#pragma nounroll
    for (u32 level = 0; level < levels_; ++level) {
      const u32 index = wave_id() % (1 << level), node = 1 << level | index;
      if (index == wave_id()) {
        const Ruler found = tree.find_ruler(root.below(level, index), rounds);
        if (lane_id() % 16 == 0) directions[node][lane_id() / 16] = found.direction;
        if (lane_id() == 0) lines[node] = {found.slope, found.offset};
      }
      barrier();
      if (level + 1 < levels_) tree.halve(root, level, index, ruler(node));
    }
    return ruler(has_node(lane_id() % 16) ? lane_id() % 16 : 1);
  }

  DEVICE bool has_node(u32 node) const { return node && node < 1u << levels_; }

  // From here on `order_` holds places, at which `tokens_` and `keys_` are read.
  DEVICE void write_keys(const Ruler& ruler) const {
    constexpr int kDepth = 2;
    const MmaLane lane;
    const Team<kWaves> team(n_);
    const auto keys = keys_ + lane.row * key_stride_ + 16 * lane.quarter;
    const BufferResource order(u64(order_), 4 * team.end);
    u32 next[kDepth];
    const auto load_tokens = [&](u32 start) {
      UNROLL for (int i = 0; i < kDepth; ++i) next[i] =
          order.load<u32>(4 * (start + i * kLanes + lane.id));
    };
    load_tokens(team.first);
    UNROLL for (u32& token : next) pin_vgpr(token);
    for (u32 start = team.first; start < team.end; start += kDepth * kLanes) {
      u32 tokens[kDepth];
      u32x4 rows[kDepth][4];
      UNROLL for (int i = 0; i < kDepth; ++i) tokens[i] = next[i];
      load_tokens(start + kDepth * kLanes);
      // So that a lane's results are those of 16 consecutive places.
      UNROLL for (int i = 0; i < 4 * kDepth; ++i) {
        const u32 token = bpermute(tokens[i / 4], lane.row / 4 * 16 + i % 4 * 4 + lane.row % 4);
        rows[i / 4][i % 4] = features_[4 * token + lane.quarter];
      }
      sched_barrier();
      u32x4 words[kDepth] = {};
      UNROLL for (int i = 0; i < kDepth; ++i) {
        f32x4 projections[4];
        UNROLL for (int j = 0; j < 4; ++j) projections[j] = unheld_mma(rows[i][j], ruler.direction);
        hold(projections, rows[i], ruler.direction);
        UNROLL for (int j = 0; j < 16; ++j) {
          words[i][j / 4] = ruler.key(projections[j / 4][j % 4], j % 4, words[i][j / 4]);
        }
      }
      UNROLL for (u32& token : next) pin_vgpr(token);  // or its wait would include the stores
      UNROLL for (int i = 0; i < kDepth; ++i) {
        const u32 first = start + i * kLanes, place = first + lane.id;
        if (first < team.end && has_node(lane.row)) *(Global<u32x4>*)(keys + first) = words[i];
        if (place < team.end) tokens_[place] = tokens[i], order_[place] = place;
      }
    }
  }

  DEVICE void halve(const Halving<kWaves, Global<u32>>& halving, bool is_last) const {
    constexpr int kDepth = 16;
    const auto keys = keys_ + halving.node * key_stride_;
    const u32 lane = lane_id();
    for (u32 start = halving.first; start < halving.end; start += kDepth * kLanes) {
      u32 items[kDepth], own[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        items[i] = order_[min(start + i * kLanes + lane, halving.end - 1)];
      }
      UNROLL for (u32& item : items) pin_vgpr(item);
      UNROLL for (int i = 0; i < kDepth; ++i) own[i] = keys[items[i]];
      if (is_last) UNROLL for (u32& item : items) item = tokens_[item];
      UNROLL for (int i = 0; i < kDepth; ++i) pin_vgpr(own[i]), pin_vgpr(items[i]);
      UNROLL for (int i = 0; i < kDepth; ++i) {
        const u32 first = start + i * kLanes;
        if (LIKELY(first < halving.end)) halving.add(first + lane, own[i], items[i]);
      }
    }
    halving.write<kDepth>(order_);
  }

  const u32 n_, levels_, key_stride_;
  const Global<u32x4>* features_;
  Global<u32>*order_, *ranked_, *tokens_;
  Global<unsigned char>* keys_;  // [node, place]
};

}  // namespace wavepair
