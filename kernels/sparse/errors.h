// The pass that estimates the squared error if a tile takes a block's mean in its place:
//
//   s = q^2 . variance(K)
//   p = softmax over the blocks of q . mean(K) + min(s / 2, kMaxGap)
//   error = variance(V) * the sum of p^2 s over sampled rows
//
// Meanwhile it copies the queries into their order.
#pragma once

#include "sparse/params.h"

#include "isa/memory.h"
#include "sparse/cut.h"
#include "sparse/mma.h"
#include "sparse/query_gather.h"

namespace wavepair {

// A wave takes a tile, 64 sampled rows at a time. It goes over the blocks twice, since the
// softmax's denominator must be known first. A workgroup's tiles are of one head, and share its
// means in LDS.
template <class Half, int kHeadDim>
class Errors {
  static constexpr int kWaves = 8, kRowTiles = 4, kGroups = kHeadDim / 32;
  static constexpr int kStages = 2, kStepBlocks = 16 * kStages;

 public:
  static constexpr KernelInfo kInfo = sparse_info<Half>(kWaves, kHeadDim, 16 * kRowTiles);

  DEVICE static void run(const SparseParams& params) {
    const auto own = HeadOfTokens::of_workgroup();
    const Tokens& queries = params.queries;
    const u32 tile = own.index * kWaves + wave_id(), blocks = params.keys.units;
    const u32 kv_head = readfirstlane(own.head() / params.group);
    const u64 kv_number = own.sequence() * params.keys.heads + kv_head;
    const u32 whole = params.whole_blocks;
    const u64 means = params.k_ordered.address(own.sequence(), kv_head, 0);
    const u64 variances = params.k_variances + kv_number * blocks * 2 * kHeadDim;
    const BufferResource v_variances(params.v_variances + kv_number * blocks * 4, 4 * whole);
    const u64 row = u64(params.errors_of(own.number * queries.units + tile));
    const u32 stored = tile < queries.units ? blocks : 0;
    const BufferResource errors(row, 4 * stored);

    Errors self(2 * params.scale_log2);
    const MmaLane& lane = self.lane_;
    const u32 stride = 16 * kRowTiles * params.row_step;
#pragma nounroll
    for (u32 first = 0; first < queries.unit; first += stride) {
      self.load_rows(own, tile * queries.unit + first, params.row_step);
      self.find_denominators(means, variances, whole,
                             {params, own, tile * queries.unit + first, stride});
      u32 so_far, v_variance;
      float sums[kStages];
      const u32 own_block = lane.id % kStepBlocks;
      const auto before = [&](u32 block) {
        so_far = errors.load<u32>(4 * (block + own_block));
        v_variance = v_variances.load<u32>(4 * (block + own_block));
      };
      const auto visit = [&](u32, int n, const Stage& stage) {
        sums[n] = self.sum_over_rows(stage);
      };
      const auto after = [&](u32 block) {
        const bool is_odd = lane.quarter % 2;
        const float pair = (is_odd ? sums[1] : sums[0]) + xor_lanes<16>(is_odd ? sums[0] : sums[1]);
        float error = fma(pair + xor_lanes<32>(pair), bit_cast<float>(v_variance),
                          first ? bit_cast<float>(so_far) : 0);
        block += own_block;
        u32 word = bit_cast<u32>(error);
        if (first + stride >= queries.unit) {
          error = __builtin_fminf(fmax(error, 0), __FLT_MAX__);  // NaN counts as 0
          word = block == 0 || block >= whole ? kAlwaysExact : rank_key(error) & kErrorBits;
        }
        if (lane.id < kStepBlocks && block < stored) ((Global<u32>*)row)[block] = word;
      };
      self.for_each_stage(means, variances, whole, blocks, before, visit, after);
    }
  }

 private:
  static constexpr float kLog2E = 1.44269504f;
  static constexpr float kMaxGap = 8;

  // Of 16 blocks, as operands.
  struct Stage {
    u32x4 means[kGroups], variances[kGroups];
  };

  // Scores here are twice the base-2 logarithm of a weight, which spares squaring p.
  DEVICE explicit Errors(float scale) : scale_(scale) {}

  DEVICE void load_rows(const HeadOfTokens& own, u32 first, u32 row_step) {
    const Tensor& q = own.tokens.x;
    const u64 head = q.address(own.sequence(), own.head(), 0);
    UNROLL for (int n = 0; n < kRowTiles; ++n) {
      const u32 place = first + (16 * n + lane_.row) * row_step;
      exists_[n] = place < q.rows;
      const u64 token = own.part<u32>(own.tokens.order)[min(place, q.rows - 1)];
      const auto row = (const Global<u32x4>*)(head + token * q.row_stride);
      UNROLL for (int i = 0; i < kGroups; ++i) rows_[n][i] = row[4 * i + lane_.quarter];
    }
  }

  DEVICE void square_rows(float factor) {
    UNROLL for (auto& row : rows_) UNROLL for (u32x4& each : row) pin_vgpr(each);
    UNROLL for (int n = 0; n < kRowTiles; ++n) {
      UNROLL for (int i = 0; i < kGroups; ++i) {
        const f32x8 x = widen<Half>(rows_[n][i]) * scale_,
                    square = x * x * (factor * 0.25f / kLog2E);
        squares_[n][i] = as_operand(square.lo, square.hi);
        pin_vgpr(squares_[n][i]);
        sched_barrier();
      }
    }
  }

  DEVICE static auto& in_lds(u32 buffer) {
    __attribute__((shared)) static u32x4 operands[2][2 * kStages * kGroups][kLanes];
    return operands[buffer];
  }

  // Goes over blocks 0 to `end`, of which those from `whole` on are zeros. Each step calls
  // before(its first block), then visit(that, n, stage n) for each stage, then after(that).
  // `visit` pins its results, and the stage outlives them, in place of a `hold`.
  DEVICE void for_each_stage(u64 means, u64 variances, u32 whole, u32 end, auto before, auto visit,
                             auto after) {
    // Operand i of a step is of stage i / 2 / kGroups: of its means if i is even, else its
    // variances.
    constexpr int kLoads = 2 * kStages * kGroups / kWaves;
    const u32 wave = wave_id();
    const BufferResource source(wave % 2 ? variances : means, whole * 2 * kHeadDim);
    const u32 offset = lane_.row * 2 * kHeadDim + lane_.quarter * 16;
    u32x4 next[kLoads];
    const auto prefetch = [&](u32 block) {
      UNROLL for (u32 i = 0; i < kLoads; ++i) {
        const u32 part = (i * kWaves + wave) / 2, first = block + part / kGroups * 16;
        next[i] = source.load<u32x4>(offset + (first * 2 * kHeadDim + part % kGroups * 64));
      }
    };
    prefetch(0);
    UNROLL for (u32x4& each : next) pin_vgpr(each);
    barrier();
#pragma nounroll
    for (u32 block = 0; block < end; block += kStepBlocks) {
      auto& stages = in_lds(block / kStepBlocks % 2);
      UNROLL for (int i = 0; i < kLoads; ++i) stages[i * kWaves + wave][lane_.id] = next[i];
      prefetch(block + kStepBlocks);
      before(block);
      barrier();
      UNROLL for (int n = 0; n < kStages; ++n) {
        Stage stage;
        UNROLL for (int i = 0; i < kGroups; ++i) {
          stage.means[i] = stages[2 * (n * kGroups + i)][lane_.id];
          stage.variances[i] = stages[2 * (n * kGroups + i) + 1][lane_.id];
        }
        visit(block, n, stage);
        UNROLL for (u32x4 operand : stage.means) keep_alive(operand);
        UNROLL for (u32x4 operand : stage.variances) keep_alive(operand);
      }
      // Any later, this wait would include the stores of `after`.
      UNROLL for (u32x4& each : next) pin_vgpr(each);
      after(block);
    }
  }

  DEVICE float score(float mean, float spread) const {
    return fma(mean, scale_, med3(spread, 0.0f, 2 * kLog2E * kMaxGap));
  }

  // Here a lane has one row of each row tile, and four blocks. Its sums have an origin of their
  // own, which moves only where they could overflow.
  DEVICE void find_denominators(u64 means, u64 variances, u32 whole, QueryGather<kHeadDim> gather) {
    const float scale = scale_ / 2, per_scale = reciprocal(scale);
    float shifts[kRowTiles] = {}, sums[kRowTiles] = {};
    f32x4 origins[kRowTiles] = {};
    square_rows(0.5f);
    const auto visit = [&](u32 block, u32 index, const Stage& stage) {
      const u32 first = block + 16 * index;
      if (UNLIKELY(first + 16 > whole)) {
        UNROLL for (u32 i = 0; i < 4 * kRowTiles; ++i) {
          if (first + 4 * lane_.quarter + i % 4 >= whole) origins[i / 4][i % 4] = -kInfinity;
        }
        UNROLL for (f32x4& each : origins) pin_vgpr(each);
      }
      const auto scores = [&](int n) {
        f32x4 x = origins[n], spread = 0;
        UNROLL for (int i = 0; i < kGroups; ++i) {
          x = unheld_mma<Half>(stage.means[i], rows_[n][i], x);
          spread = unheld_mma(stage.variances[i], squares_[n][i], spread);
        }
        UNROLL for (int i = 0; i < 4; ++i) {
          x[i] = fma(x[i], scale, med3(spread[i], 0.0f, kLog2E * kMaxGap));
        }
        return x;
      };
      const auto add_up = [](f32x4 x) { return exp2(x[0]) + exp2(x[1]) + exp2(x[2]) + exp2(x[3]); };
      float parts[kRowTiles], largest = 0;
      UNROLL for (int n = 0; n < kRowTiles; ++n) {
        parts[n] = add_up(scores(n)), largest = fmax(largest, parts[n]);
      }
      if (UNLIKELY((first == 0) | any_lane(largest > 0x1p64f))) {
        UNROLL for (int n = 0; n < kRowTiles; ++n) {
          pin_vgpr(rows_[n][0]), pin_vgpr(squares_[n][0]);  // or the scores would hold registers
          const f32x4 x = scores(n);
          float top = fmax(fmax(x[0], x[1]), fmax(x[2], x[3]));
          top = top > (first ? 0 : -kInfinity) ? top : 0;
          sums[n] *= exp2(-fmax(top, 0));
          shifts[n] += top, origins[n] -= top * per_scale, parts[n] = add_up(x - top);
          sched_barrier();
        }
      }
      UNROLL for (int n = 0; n < kRowTiles; ++n) pin_vgpr(sums[n] += parts[n]);
    };
    for_each_stage(
        means, variances, whole, whole, [&](u32) { gather.load(); }, visit,
        [&](u32) { gather.store(); });
    gather.finish();
    square_rows(1);
    UNROLL for (int n = 0; n < kRowTiles; ++n) {
      const float own = log2(sums[n]) + shifts[n], top = butterfly<16, 32>(own, fmax);
      const float origin = -(log2(butterfly<16, 32>(exp2(own - top), add)) + top) * per_scale;

      // Padding and NaN rows count for nothing.
      const bool counts = exists_[n] && __builtin_isfinite(origin);
      UNROLL for (int i = 0; i < kGroups; ++i) {
        if (!counts) rows_[n][i] = squares_[n][i] = 0;
      }
      UNROLL for (int i = 0; i < 4; ++i) {
        origins_[n][i] = bpermute(counts ? origin : 0, 4 * lane_.quarter + i);
      }
    }
  }

  // And here one block, and four rows of each row tile.
  DEVICE float sum_over_rows(const Stage& stage) const {
    float sum = 0;
    UNROLL for (int n = 0; n < kRowTiles; ++n) {
      f32x4 x = origins_[n], spread = 0;
      UNROLL for (int i = 0; i < kGroups; ++i) {
        x = unheld_mma<Half>(rows_[n][i], stage.means[i], x);
        spread = unheld_mma(squares_[n][i], stage.variances[i], spread);
      }
      UNROLL for (int i = 0; i < 4; ++i) sum = fma(exp2(score(x[i], spread[i])), spread[i], sum);
    }
    pin_vgpr(sum);
    return sum;
  }

  const MmaLane lane_;
  const float scale_;
  u32x4 rows_[kRowTiles][kGroups], squares_[kRowTiles][kGroups];
  f32x4 origins_[kRowTiles];  // what takes a row's q . mean(K) to the logarithm of its softmax
  bool exists_[kRowTiles];
};

}  // namespace wavepair
