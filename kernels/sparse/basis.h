// The pass that finds a head's basis W. Between features f = (x - mean) W, distance is how much two
// tokens' scores differ: W W' is the other side's second moment, where x varies most by it.
#pragma once

#include "sparse/params.h"

#include "sparse/mma.h"

namespace wavepair {

// A workgroup takes one head of the queries or of the keys, a wave for each 16 channels.
template <class Half, int kHeadDim>
class Basis {
  static constexpr int kWaves = kHeadDim / 16, kGroups = kHeadDim / 32;

 public:
  static constexpr KernelInfo kInfo = sparse_info<Half>(kWaves, kHeadDim);

  DEVICE static void run(const SparseParams& params) {
    const auto own = HeadOfTokens::of_workgroup();
    const u32 sequence = own.sequence(), head = own.head();
    const auto basis =
        (Global<Half>*)own.tokens.basis + u64(own.number) * (kFeatures + 1) * kHeadDim;
    Basis self;

    // A softmax ignores the mean key, but the mean query tells keys apart.
    Matrix covariance, metric;
    const Tensor& other = (&own.tokens)[own.is_keys ? -1 : 1].x;
    const u32 first = own.is_keys ? head * params.group : readfirstlane(head / params.group);
    const float mean = self.moments(own.tokens.x, sequence, head, 1, true, covariance);
    self.moments(other, sequence, first, own.is_keys ? params.group : 1, !own.is_keys, metric);
    if (self.lane_.quarter == 0) basis[kFeatures * kHeadDim + self.channel_] = Half(mean);

    // Each column takes one power step from a row of signs, and is then removed from the metric.
#pragma nounroll
    for (u32 column = 0; column < kFeatures; ++column) {
      const u32 hash = (column + 1) * (self.channel_ + 1) * (self.channel_ + 1) * 40503;
      const Row signs = self.share(hash & 0x8000 ? -1 : 1);
      const Row z = self.share(dot(covariance, self.share(dot(metric, signs))));
      const float own_w = dot(metric, z);
      const Row w = self.share(own_w);
      const float weight = fmax(dot(z, w), 0) + kRidge * dot(z, z) + 1e-30f;
      const float scale = __builtin_amdgcn_rsqf(weight);
      UNROLL for (int i = 0; i < kGroups; ++i) metric[i] -= w[i] * scale * (own_w * scale);
      if (self.lane_.quarter == 0) basis[column * kHeadDim + self.channel_] = Half(own_w * scale);
    }
  }

 private:
  static constexpr int kSamples = 1024;
  static constexpr float kRidge = 1e-5f;  // of the trace: what weighs less is rounding noise

  // A vector, spread over four lanes: channels 32 i + 8 quarter on. Those lanes hold a symmetric
  // matrix's row `channel_` like that.
  struct Row {
    DEVICE f32x8& operator[](int i) { return groups[i]; }
    DEVICE f32x8 operator[](int i) const { return groups[i]; }
    f32x8 groups[kGroups];
  };
  using Matrix = Row;

  DEVICE static float dot(const Row& a, const Row& b) {
    float sum = 0;
    UNROLL for (int i = 0; i < 8 * kGroups; ++i) sum = fma(a[i / 8][i % 8], b[i / 8][i % 8], sum);
    return butterfly<16, 32>(sum, add);
  }

  // From each channel's value, the whole vector. Two buffers take turns, so one barrier is enough.
  DEVICE Row share(float value) {
    __attribute__((shared)) static f32x8 shared[2][kHeadDim / 8];
    turn_ ^= 1;
    if (lane_.quarter == 0) ((float*)shared[turn_])[channel_] = value;
    barrier();
    Row row;
    UNROLL for (int i = 0; i < kGroups; ++i) row[i] = shared[turn_][4 * i + lane_.quarter];
    return row;
  }

  // The second moment of a sample of some heads, over its trace. Returns the channel's mean.
  DEVICE float moments(const Tensor& x, u32 sequence, u32 first_head, u32 heads, bool centers,
                       Matrix& moment) {
    // A wave turns 32 channels of 32 tokens, and then multiplies its 16 channels by all the others.
    constexpr int kRuns = kWaves / kGroups, kSteps = kSamples / (32 * kRuns), kDepth = 4;
    __attribute__((shared)) static u32x4 turned[2][kRuns][kWaves][kLanes];
    const Transpose<Half> transpose(lane_);
    const u32 wave = wave_id(), group = wave % kGroups, run = wave / kGroups;
    f32x4 sums[kWaves] = {}, total = 0;
#pragma nounroll
    for (u32 first = 0; first < heads * kSteps; first += kDepth) {
      u32x4 rows[kDepth][2];
      UNROLL for (u32 i = 0; i < 2 * kDepth; ++i) {
        const u32 sample = ((first % kSteps + i / 2) * kRuns + run) * 32 + i % 2 * 16 + lane_.row;
        const u64 row =
            x.address(sequence, first_head + first / kSteps, sample_of<kSamples>(sample, x.rows));
        rows[i / 2][i % 2] = ((const Global<u32x4>*)row)[4 * group + lane_.quarter];
      }
      UNROLL for (int step = 0; step < kDepth; ++step) {
        UNROLL for (int half = 0; half < 2; ++half) {
          turned[step % 2][run][2 * group + half][lane_.id] =
              transpose.of(rows[step][0], rows[step][1], half);
        }
        barrier();
        UNROLL for (const auto& tiles : turned[step % 2]) {
          const u32x4 mine = tiles[wave][lane_.id];
          total = mma(kTwoOnes, mine, total);
          UNROLL for (int i = 0; i < kWaves; ++i) sums[i] = mma(tiles[i][lane_.id], mine, sums[i]);
        }
      }
    }

    const float mean = any_element(total) / kSamples;
    const Row means = share(centers ? mean : 0);
    float diagonal = 0;
    UNROLL for (u32 i = 0; i < 8 * kGroups; ++i) {
      const float value = fma(-means[i / 8][i % 8], mean, sums[i / 4][i % 4] / kSamples);
      moment[i / 8][i % 8] = value;
      if (i / 8 * 32 + 8 * lane_.quarter + i % 8 == channel_) diagonal = value;
    }
    Row ones;
    UNROLL for (f32x8& each : ones.groups) each = 1;
    const float trace = dot(share(butterfly<16, 32>(diagonal, add)), ones);
    UNROLL for (f32x8& each : moment.groups) each *= reciprocal(fmax(trace, 1e-30f));
    return mean;
  }

  const MmaLane lane_;
  const u32 channel_ = wave_id() / 2 * 32 + Transpose<>::value_of(wave_id() % 2, lane_.row);
  u32 turn_ = 0;
};

}  // namespace wavepair
