// The passes that order tokens by similarity: one level of the tree at a time, a workgroup for each
// group. A group is halved across the direction that 2-means finds in a sample of it.
#pragma once

#include "sparse/params.h"

#include "isa/memory.h"
#include "sparse/mma.h"
#include "sparse/radix.h"

namespace wavepair {

// Writes the n ranked tokens to `order`, the top k first. Each side keeps its order.
template <int kWaves>
DEVICE void partition(const auto* ranked, u32 n, u32 k, Global<u32>* order) {
  __attribute__((shared)) static Histogram histogram;
  const auto key_at = [&](u32 i) { return u32(ranked[i].x); };
  const Team<kWaves> team(n);
  Cut cut = radix_top_k<kWaves>(key_at, n, k, histogram);
  u32 taken = team.skip_earlier_waves(cut, key_at);
  const auto item_at = [&](u32 i) -> u32x2 { return ranked[i]; };
  for_each<Team<kWaves>::kDepth>(item_at, team.first, team.end, [&](u32 i, u32x2 item) {
    const bool takes = cut.takes(item[0]);
    const u32 ahead = taken + lanes_below(ballot(takes));
    if (i < team.end) order[takes ? ahead : k + i - ahead] = item[1];
    taken += count_lanes(ballot(takes));
  });
}

// The keys that lie farthest from their mean become block 0. Features has ranked them.
struct Outliers {
  static constexpr int kWaves = 16;
  static constexpr KernelInfo kInfo = sparse_info(kWaves);

  DEVICE static void run(const SparseParams& params) {
    const HeadOfTokens own{params.keys, true, workgroup_id(), 0};
    partition<kWaves>(own.part<u32x2>(params.keys.ranked), params.keys.x.rows, params.keys.unit,
                      own.part<u32>(params.keys.order));
  }
};

// Many waves suit a large group, and one spares a small group every barrier. A kernel with a
// kMostTokens ranks them in LDS.
template <int kWaves, int kSamples, int kMostTokens = 0>
class Halve {
  static constexpr int kRounds = 5, kGroups = kFeatures / 32, kTiles = kSamples / kWaves / 16;
  static_assert(kFeatures == kLanes, "each lane sums one feature");

 public:
  static constexpr KernelInfo kInfo = sparse_info(kWaves, 0, kMostTokens);

  DEVICE static void run(const SparseParams& params) {
    const auto own = HeadOfTokens::of_workgroup();
    const Tokens& tokens = own.tokens;
    u32 first = tokens.outliers, units = tokens.units - (first > 0);
    for (u32 bit = params.level; bit-- > 0;) {
      const u32 earlier = (units + 1) / 2, is_later = own.index >> bit & 1;
      first += is_later * earlier * tokens.unit;
      units = is_later ? units - earlier : earlier;
    }
    if (units < 2) return;

    const u32 n = min(units * tokens.unit, tokens.x.rows - first);
    const auto order = own.part<u32>(tokens.order) + first;
    const Halve self(own.part<u32x4>(tokens.features, kFeatures / 8));
    const auto halve = [&](auto* ranked) {
      self.rank(order, n, self.direction(order, n), ranked);
      global_barrier();
      partition<kWaves>(ranked, n, (units + 1) / 2 * tokens.unit, order);
    };
    if constexpr (kMostTokens > 0) {
      __attribute__((shared)) static u32x2 in_lds[kMostTokens];
      halve(in_lds);
    } else {
      halve(own.part<u32x2>(tokens.ranked) + first);
    }
  }

 private:
  struct Row {
    u32x4 groups[kGroups];
  };

  DEVICE explicit Halve(const Global<u32x4>* features) : features_(features) {}

  DEVICE Row load(u32 token) const {
    Row row;
    UNROLL for (u32 i = 0; i < kGroups; ++i) {
      const u32 offset = token * 2 * kFeatures + 16 * lane_.quarter;
      row.groups[i] = ((const Global<u32x4>*)(u64(features_) + offset))[4 * i];
    }
    return row;
  }

  // A `hold` must follow.
  DEVICE static f32x4 dot(const Row& a, const Row& b, f32x4 sum = 0) {
    UNROLL for (int i = 0; i < kGroups; ++i) sum = unheld_mma(a.groups[i], b.groups[i], sum);
    return sum;
  }

  // Over the sample: the sum of the lane's feature times each token's sign, and that of the signs.
  DEVICE f32x2 signed_sums(const u32x4 (&turned)[kTiles / 2][2 * kGroups],
                           const u32x4 (&signs)[kTiles / 2], u32 round) const {
    const u32x4 ones = kTwoOnes;
    f32x4 own[2 * kGroups + 1] = {};
    UNROLL for (int i = 0; i < kTiles / 2; ++i) {
      UNROLL for (int j = 0; j <= 2 * kGroups; ++j) {
        own[j] = unheld_mma(j < 2 * kGroups ? turned[i][j] : ones, signs[i], own[j]);
      }
    }
    hold(own, turned, signs, ones);

    __attribute__((shared)) static f32x4 shared[2][kWaves][kFeatures / 4 + 8];
    auto& sums = shared[round % 2];
    if (lane_.row == 0) {
      UNROLL for (int j = 0; j <= 2 * kGroups; ++j) {
        sums[Team<kWaves>::wave()][j / 2 * 8 + 2 * lane_.quarter + j % 2] = own[j];
      }
    }
    Team<kWaves>::sync();
    f32x2 all = 0;
    UNROLL for (const auto& each : sums) {
      all += {((const float*)each)[lane_.id], ((const float*)each)[kFeatures]};
    }
    return all;
  }

  // From each lane's feature, truncated to bf16.
  DEVICE Row as_row(float feature) const {
    __attribute__((shared)) static u32x4 shared[kWaves][kFeatures / 8];
    auto& own = shared[Team<kWaves>::wave()];
    sync_lanes();
    ((unsigned short*)own)[lane_.id] = bit_cast<u32>(feature) >> 16;
    sync_lanes();
    Row row;
    UNROLL for (int i = 0; i < kGroups; ++i) row.groups[i] = own[4 * i + lane_.quarter];
    return row;
  }

  // It starts from the earlier and the later half, so order in time is a first guess.
  DEVICE Row direction(const Global<u32>* order, u32 n) const {
    const u32 first = Team<kWaves>::wave() * 16 * kTiles;
    u32 tokens[kTiles];
    UNROLL for (u32 i = 0; i < kTiles; ++i) {
      tokens[i] = order[sample_of<kSamples>(first + 16 * i + lane_.row, n)];
    }
    Row sample[kTiles];
    UNROLL for (int i = 0; i < kTiles; ++i) sample[i] = load(tokens[i]);
    const Transpose<> transpose(lane_);
    u32x4 turned[kTiles / 2][2 * kGroups], signs[kTiles / 2];
    UNROLL for (int i = 0; i < kTiles / 2; ++i) {
      UNROLL for (int j = 0; j < 2 * kGroups; ++j) {
        turned[i][j] =
            transpose.of(sample[2 * i].groups[j / 2], sample[2 * i + 1].groups[j / 2], j % 2);
      }
      signs[i] = kTwoOnes;
    }

    const float minus_mean = signed_sums(turned, signs, 1)[0] / -kSamples;
    const Row center = as_row(minus_mean);
    UNROLL for (u32 i = 0; i < kTiles / 2; ++i) {
      if (first + 32 * i < kSamples / 2) signs[i] |= kTwoSignBits;
    }
#pragma nounroll
    for (u32 round = 0;; ++round) {
      const f32x2 sums = signed_sums(turned, signs, round);
      const Row w = as_row(fma(minus_mean, sums[1], sums[0]));
      if (round == kRounds) return w;
      const f32x4 origin = dot(center, w);
      f32x4 sides[kTiles];
      UNROLL for (int i = 0; i < kTiles; ++i) sides[i] = dot(sample[i], w, origin);
      hold(sides, sample, center, w);
      UNROLL for (int i = 0; i < kTiles / 2; ++i) {
        signs[i] = (as_operand(sides[2 * i], sides[2 * i + 1]) & kTwoSignBits) | kTwoOnes;
      }
    }
  }

  // The lowest projections rank first.
  DEVICE void rank(const Global<u32>* order, u32 n, const Row& w, auto* ranked) const {
    constexpr int kDepth = 2;
    const Team<kWaves> team(n);
    const BufferResource tokens(u64(order), 4 * team.end);
    u32x4 next[kDepth];
    const auto load_tokens = [&](u32 start) {
      UNROLL for (int i = 0; i < kDepth; ++i) {
        next[i] = tokens.load<u32x4>(4 * (start + i * kLanes + 4 * lane_.row));
      }
    };
    load_tokens(team.first);
    UNROLL for (u32x4& each : next) pin_vgpr(each);
    for (u32 start = team.first; start < team.end; start += kDepth * kLanes) {
      Row rows[kDepth][4];
      u32 own_token[kDepth];
      u32x4 now[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) now[i] = next[i];
      load_tokens(start + kDepth * kLanes);
      sched_barrier();
      UNROLL for (int i = 0; i < kDepth; ++i) {
        UNROLL for (u32 j = 0; j < 4; ++j) {
          rows[i][j] = load(now[i][j]);
          if (j == 0 || j == lane_.quarter) own_token[i] = now[i][j];
        }
      }
      sched_barrier();
      UNROLL for (int i = 0; i < kDepth; ++i) {
        f32x4 projections[4];
        UNROLL for (u32 j = 0; j < 4; ++j) projections[j] = dot(w, rows[i][j]);
        hold(projections, w, rows[i]);
        float own = 0;
        UNROLL for (u32 j = 0; j < 4; ++j) {
          const float projection = any_element(projections[j]);
          own = j == lane_.quarter ? projection : own;
        }
        pin_vgpr(next[i]);  // or the wait for it would also be one for the store
        const u32 place = start + i * kLanes + 4 * lane_.row + lane_.quarter;
        if (place < team.end) ranked[place] = {rank_key(-own), own_token[i]};
      }
    }
  }

  static constexpr u32 kTwoSignBits = 0x80008000;
  const MmaLane lane_;
  const Global<u32x4>* features_;
};

}  // namespace wavepair
