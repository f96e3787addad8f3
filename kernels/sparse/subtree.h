// Orders a few hundred tokens by similarity, in LDS. A wave halves a group across the direction
// that 2-means finds in a sample of it.
#pragma once

#include "sparse/params.h"

#include "sparse/mma.h"
#include "sparse/partition.h"

namespace wavepair {

// Gives each token of a group a key of one byte, and the highest keys make its earlier half. Only
// the halves' sizes must be exact, so tokens that tie at the median just keep their order.
struct Ruler {
  u32x4 direction;  // an operand
  float slope, offset;

  // Into one byte of `word`. It saturates.
  DEVICE u32 key(float projection, u32 byte = 0, u32 word = 0) const {
    return __builtin_amdgcn_cvt_pk_u8_f32(fma(projection, slope, offset), byte, word);
  }
};

template <int kWaves, u32 kMostTokens>
struct Subtree {
  // Takes the features of `token_at(place)`, for n places.
  DEVICE void load(const Global<u32x4>* of_head, u32 n, auto token_at) {
    constexpr int kThreads = kWaves * kLanes, kDepth = 4 * kMostTokens / kThreads;
    u32 tokens[kDepth];
    u32x4 chunks[kDepth];
    const auto place = [](int i) { return (i * kThreads + thread_id()) / 4; };
    UNROLL for (int i = 0; i < kDepth; ++i) tokens[i] = token_at(min(place(i), n - 1));
    UNROLL for (u32& token : tokens) pin_vgpr(token);
    UNROLL for (int i = 0; i < kDepth; ++i) chunks[i] = of_head[4 * tokens[i] + thread_id() % 4];
    UNROLL for (int i = 0; i < kDepth; ++i) {
      features[place(i)][thread_id() % 4] = chunks[i], order[place(i)] = place(i);
    }
    Team<kWaves>::sync();
  }

  // It starts from the earlier and the later half, so order in time is a first guess.
  DEVICE Ruler find_ruler(const Group& group, u32 rounds) const {
    const MmaLane lane{lane_id()};
    u32x4 sample[kTiles], turned[kTiles / 2][2], signs[kTiles / 2];
    UNROLL for (u32 i = 0; i < kTiles; ++i) {
      const u32 place = group.first + sample_of<kSamples>(16 * i + lane.row, group.size());
      sample[i] = features[order[place]][lane.quarter];
    }
    const Transpose<> transpose(lane);
    UNROLL for (int i = 0; i < kTiles / 2; ++i) {
      transpose.both(sample[2 * i], sample[2 * i + 1], turned[i]);
      signs[i] = kTwoOnes;
    }

    // Over the sample: the features times each token's sign, and then the signs.
    const auto add_up = [&]<int kCount>(f32x4(&sums)[kCount]) {
      const u32x4 ones = kTwoOnes;
      UNROLL for (int i = 0; i < kTiles / 2; ++i) {
        UNROLL for (int j = 0; j < kCount; ++j) {
          sums[j] = unheld_mma(j < 2 ? turned[i][j] : ones, signs[i], i ? sums[j] : 0);
        }
      }
      hold(sums, turned, signs, ones);
    };
    f32x4 minus_mean[2];
    add_up(minus_mean);
    UNROLL for (f32x4& each : minus_mean) each /= -kSamples;
    const u32x4 center = as_operand(minus_mean[0], minus_mean[1]);
    const auto direction = [&] {
      f32x4 sums[3];
      add_up(sums);
      return as_operand(__builtin_elementwise_fma(minus_mean[0], sums[2], sums[0]),
                        __builtin_elementwise_fma(minus_mean[1], sums[2], sums[1]));
    };

    // Pinned, or `hold` would keep only a copy of these constants.
    UNROLL for (int i = 0; i < kTiles / 4; ++i) pin_vgpr(signs[i] |= kTwoSignBits);
    u32x4 w = direction();
#pragma nounroll
    for (u32 round = 0; round < rounds; ++round) {
      const f32x4 origin = mma(center, w);
      UNROLL for (int first = 0; first < kTiles; first += 4) {
        f32x4 sides[4];
        UNROLL for (int i = 0; i < 4; ++i) sides[i] = unheld_mma(sample[first + i], w, origin);
        hold(sides, sample, w);
        UNROLL for (int i = 0; i < 4; i += 2) {
          signs[(first + i) / 2] = (as_operand(sides[i], sides[i + 1]) & kTwoSignBits) | kTwoOnes;
        }
        sched_barrier();
      }
      w = direction();
    }

    // w . w is about the sum of the sample's distances from its mean, and no median lies beyond
    // their average. The bytes span twice that on either side.
    f32x4 products[2] = {unheld_mma(w, w), unheld_mma(center, w)};
    hold(products, w, center);
    const float slope = -kBins / 4 * kSamples * reciprocal(any_element(products[0]));
    return {w, slope, fma(slope, any_element(products[1]), kBins / 2)};
  }

  DEVICE void halve(const Group& root, u32 level, u32 index, const Ruler& ruler) {
    const Halving<kWaves, u32> halving(root, level, index, ranked, histograms);
    const MmaLane lane{lane_id()};
    const u32 last = halving.end - 1;
    for (u32 start = halving.first; start < halving.end; start += kLanes) {
      u32x4 rows[4];
      f32x4 projections[4];
      UNROLL for (u32 i = 0; i < 4; ++i) {
        rows[i] = features[order[min(start + 16 * i + lane.row, last)]][lane.quarter];
      }
      const u32 token = order[min(start + lane.id, last)];
      UNROLL for (int i = 0; i < 4; ++i) projections[i] = unheld_mma(ruler.direction, rows[i]);
      hold(projections, ruler.direction, rows);
      float projection = 0;
      UNROLL for (u32 i = 0; i < 4; ++i) {
        const float each = any_element(projections[i]);
        projection = i == lane.quarter ? each : projection;
      }
      halving.add(start + lane.id, ruler.key(projection), token);
    }
    halving.template write<2>(order);
  }

  u32x4 features[kMostTokens][4];
  u32 order[kMostTokens];  // of the rows of `features`
  u32 ranked[kMostTokens];
  Histogram histograms[kWaves];

 private:
  static constexpr int kSamples = 128, kTiles = kSamples / 16;
  static constexpr u32 kTwoSignBits = 0x80008000;
};

}  // namespace wavepair
