// Online softmax into e4m3 probabilities with a scale for each row and block, after ZYFA.
//
//   level = (score - row_max) * scale + kRowMaxLevel       log2 of a key's weight, plus a constant
//   e     = floor(the row's highest level in the block)    the block's E8M0 scale, 2^(e - 127)
//   code  = e4m3(2^(level - e) * kAnchorValue)             so the largest is in the top octave
//
// A block far below the row's maximum therefore loses nothing, and row_max need not follow the true
// maximum for the sake of range. It is updated only so that a dominant key lands exactly on a code.
#pragma once

#include "common/row_stats.h"
#include "quant/e8m0.h"
#include "softmax/fp8_codes.h"

namespace wavepair {

// `Layout` says how lanes hold scores, `PV` how they hold codes, and `Codes` is LeanP or ExactP.
template <class Layout, class PV, class Codes>
class BlockScaledSoftmax {
 public:
  using Scores = typename Layout::Scores;
  using Outputs = typename Layout::Outputs;
  static constexpr PForm kPForm = Codes::kPForm;
  static_assert(Layout::kRowsPerLane == 1, "the scaled MFMA takes one scale from each lane");

  // What is the same for every job.
  struct Setup {
    DEVICE explicit Setup(const Params&) : anchor(Codes::anchor()) {}
    float anchor;
  };

  DEVICE BlockScaledSoftmax(const Setup& setup, float scale_log2)
      : scale_(scale_log2), code_scale_(scale_log2 * Codes::kGain), anchor_(setup.anchor) {}

  // The sum of the row's codes so far, in units of the latest block's scale. PV adds to it.
  typename PV::RowSum row_sums[1] = {};

  // The first step for a block: chooses its scale, and rescales O if it must.
  DEVICE void update_row_max(Scores& s, Outputs& o) {
    float block_max[1] = {lowest_scaled_score_};
    UNROLL for (const f32x16& tile : s) {
      UNROLL for (int i = 0; i < 16; ++i) block_max[0] = maximum(block_max[0], tile[i]);
    }
    Layout::reduce_rows(block_max, maximum);
    const float level = fma(block_max[0], scale_, level_bias_);
    const bool must_rescale = any_lane(!(level <= kRowMaxLevel + kRescaleThreshold));
    const u32 old_scale = block_scale_;
    set_block_scale(level);  // while the branch waits for the comparison
    pin_vgpr(block_scale_);
    pin_vgpr(bias_);
    if (UNLIKELY(must_rescale)) set_block_scale(rescale_o(block_max[0], s, o));
    update_sums([&](float sum) { return __builtin_ldexpf(sum, old_scale - block_scale_); });
    pin_vgpr(row_sums[0]);
  }

  // The second step, for the two key tiles from kFirst: one B operand of PV.
  template <int kFirst, int kEnd>
  DEVICE void to_probabilities(const Scores& s, typename PV::Probabilities& p) {
    static_assert(kEnd == kFirst + 2, "an operand is 64 keys");
    align_code();
    p.scale = block_scale_;
    p.steps[kFirst / 2] = concat(encode(s[kFirst]), encode(s[kFirst + 1]));
    pin_vgpr(p.steps[kFirst / 2]);  // or this work would sink into the matrix phase
    sched_barrier();
  }

  DEVICE void row_stats(RowStats (&stats)[1]) const {
    constexpr float kRowMaxWeight = kAnchorValue / (1 << (kUnitScale - u32(kRowMaxLevel)));
    float codes[1];
    PV::total(row_sums, codes);
    const float sum = __builtin_ldexpf(codes[0], block_scale_ - kUnitScale);
    stats[0] = {row_max_, sum, sum * (1 / kRowMaxWeight)};
  }

 private:
  static constexpr float kRowMaxLevel = kUnitScale - 8;

  // How far a level may rise above row_max's. Less is more accurate, but rescales more often.
  static constexpr float kRescaleThreshold = 4;

  // How far a block's scale may fall below it. Much further, and the row sum would overflow.
  static constexpr float kDepth = 64;

  template <class Update>
  DEVICE void update_sums(Update update) {
    UNROLL for (int i = 0; i < PV::kSumTerms; ++i) row_sums[0][i] = update(row_sums[0][i]);
  }

  DEVICE void set_block_scale(float level) {
    block_scale_ = u32(level);
    bias_ = fma(__builtin_floorf(level), -Codes::kGain, code_bias_);
    sched_barrier();
  }

  DEVICE u32x4 encode(f32x16 x) const {
    UNROLL for (int i = 0; i < 16; ++i) x[i] = fma(x[i], code_scale_, bias_);
    return Codes::encode(x);
  }

  // Returns block_max's new level. A NaN or an infinite score makes the whole row NaN.
  DEVICE float rescale_o(float block_max, Scores& s, Outputs& o) {
    const float row_max = inf_to_nan(maximum(row_max_, block_max));
    const float acc_scale = exp2((row_max_ - row_max) * scale_);
    if (any_lane(row_max_ != kLowestFloat)) {  // before a job's first keys O is still zero
      UNROLL for (f32x16& tile : o) tile *= acc_scale, pin_vgpr(tile);
    }
    update_sums([&](float sum) { return sum * acc_scale; });
    row_max_ = row_max;

    // The rounding of a bias scales every weight of the row, and must stay far below half a code.
    // So a huge row_max is subtracted from the scores exactly, in this block and in all later ones.
    // A NaN row gets codes of 0, since the MFMA that sums a NaN code would spoil another row too.
    const bool huge = !(fabs(row_max * scale_) <= 4096);
    const float subtracted = huge ? row_max : 0;
    if (any_lane(huge)) {
      UNROLL for (f32x16& tile : s) {
        UNROLL for (int i = 0; i < 16; ++i) tile[i] = fmax(tile[i] - subtracted, -kInfinity);
        pin_vgpr(tile);
      }
    }
    const float bias = fma(huge ? 0 : row_max, -scale_, kRowMaxLevel);
    level_bias_ = huge ? kInfinity : bias;
    code_bias_ = fma(bias, Codes::kGain, anchor_);
    lowest_scaled_score_ = huge ? -kInfinity : fma(reciprocal(scale_), -kDepth, row_max);
    return fmax(fma(block_max - subtracted, scale_, bias), kRowMaxLevel - kDepth);
  }

  float scale_;
  float code_scale_;
  float anchor_;
  float row_max_ = kLowestFloat;
  float level_bias_ = kInfinity;            // level = score * scale_ + this. Inf forces `rescale_o`
  float code_bias_ = 0;                     // bias_ for a block scale of 0
  float bias_;                              // Codes takes score * code_scale_ + this
  float lowest_scaled_score_ = -kInfinity;  // the score at kDepth: block_max is at least this
  u32 block_scale_ = kUnitScale;
};

}  // namespace wavepair
