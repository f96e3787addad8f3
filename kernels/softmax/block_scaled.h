// Online softmax into e4m3 probabilities with a scale for each row and block, after ZYFA.
//
//   level = (score - row_max) * scale + kRowMaxLevel      log2 of a key's weight, plus a constant
//   e     = floor(the row's highest level in the block)   the block's E8M0 scale, 2^(e - 127)
//   code  = e4m3(2^(level - e) * the anchor's value)      so the largest is in the top octave
//
// A block far below the row's maximum therefore loses nothing, and row_max need not follow the true
// maximum for the sake of range. It is updated only so that a dominant key lands exactly on a code.
#pragma once

#include "common/row_stats.h"
#include "quant/e8m0.h"
#include "softmax/fp8_codes.h"
#include "softmax/score_map.h"

namespace wavepair {

// `Layout` says how lanes hold scores, `PV` how they hold codes, and `Codes` is LeanP or ExactP.
// kHeadroom lowers the anchor by so many octaves, for a scale that is chosen before its block.
template <class Layout, class PV, class Codes, int kHeadroom = 0>
class BlockScaledSoftmax {
 public:
  using Scores = typename Layout::Scores;
  using Outputs = typename Layout::Outputs;
  static constexpr PForm kPForm = Codes::kPForm;
  static_assert(Layout::kRowsPerLane == 1, "the scaled MFMA takes one scale from each lane");

  // What is the same for every job.
  struct Setup {
    DEVICE explicit Setup(const Params&) : anchor(Codes::anchor(kAnchor)) {}
    float anchor;
  };

  DEVICE BlockScaledSoftmax(const Setup& setup, float scale_log2, int /*keys*/)
      : scale_(scale_log2), code_scale_(scale_log2 * Codes::kGain), anchor_(setup.anchor) {}

  // What Q is multiplied by, and what the accumulators of Q K' start from.
  DEVICE static float query_gain() { return 1; }
  DEVICE static f32x16 origin() { return 0; }

  // The sum of the row's codes so far, in units of the latest block's scale. PV adds to it.
  typename PV::RowSum row_sums[1] = {};

  // The first step for a block: chooses its scale, and rescales O if it must.
  template <class ScoreMap>
  DEVICE void update_row_max(Scores& s, Outputs& o, ScoreMap map) {
    constexpr bool kMapped = !__is_same(ScoreMap, IdentityMap);
    const float highest = row_max_of(s, kMapped ? s[0][0] : lowest_scaled_score_);
    choose_scale(kMapped ? maximum(map(highest), lowest_scaled_score_) : highest, map, s, o);
  }

  // The second step, for the two key tiles from kFirst: one B operand of PV.
  template <int kFirst, int kEnd>
  DEVICE void to_probabilities(const Scores& s, typename PV::Probabilities& p) {
    pack<kFirst, kEnd>(s, p, [&](f32x16 x) {
      UNROLL for (int i = 0; i < 16; ++i) x[i] = fma(x[i], slope_, bias_);
      return x;
    });
  }

  DEVICE void weigh_so_far(float factor, Outputs& o) {
    UNROLL for (f32x16& tile : o) pin_vgpr(tile *= factor);
    update_sums([&](float sum) { return sum * factor; });
  }

  DEVICE void row_stats(RowStats (&stats)[1]) const {
    constexpr float kRowMaxWeight = kAnchor.value / (1 << (kUnitScale - u32(kRowMaxLevel)));
    float codes[1];
    PV::total(row_sums, codes);
    const float sum = __builtin_ldexpf(codes[0], block_scale_ - kUnitScale);
    stats[0] = {row_max_, sum, sum * (1 / kRowMaxWeight)};
  }

 protected:
  // In e4m3fn, an octave and the headroom under the last code, 126.
  static constexpr Anchor kAnchor = {.code = 118 - 8 * kHeadroom,
                                     .value = 224 >> kHeadroom,
                                     .log2_value = 7.80735492f - kHeadroom};

  static constexpr float kRowMaxLevel = kUnitScale - 8;

  // How far a level may rise above row_max's. Less is more accurate, but rescales more often.
  static constexpr float kRescaleThreshold = 4;

  DEVICE static float row_max_of(const Scores& s, float highest) {
    UNROLL for (const f32x16& tile : s) {
      UNROLL for (int i = 0; i < 16; ++i) highest = maximum(highest, tile[i]);
    }
    float rows[1] = {highest};
    Layout::reduce_rows(rows, maximum);
    return rows[0];
  }

  DEVICE void choose_scale(float block_max, auto& map, Scores& s, Outputs& o) {
    const float level = fma(block_max, scale_, level_bias_);
    const bool must_rescale =
        any_lane(!(level <= kRowMaxLevel + kRescaleThreshold) | map.is_coarse(scale_));
    const u32 old_scale = block_scale_;
    set_block_scale(level);  // while the branch waits for the comparison
    pin_vgpr(block_scale_);
    pin_vgpr(bias_);
    if (UNLIKELY(must_rescale)) set_block_scale(rescale_o(block_max, map, s, o));
    slope_ = map.slope(code_scale_);
    bias_ = map.intercept(slope_, bias_);
    update_sums([&](float sum) { return __builtin_ldexpf(sum, old_scale - block_scale_); });
    pin_vgpr(row_sums[0]);
  }

  template <class Update>
  DEVICE void update_sums(Update update) {
    UNROLL for (int i = 0; i < PV::kSumTerms; ++i) row_sums[0][i] = update(row_sums[0][i]);
  }

  DEVICE void set_block_scale(float level) {
    if (kHeadroom) level += 0.5f;  // with room above the anchor, the nearest scale will do
    block_scale_ = u32(level);
    bias_ = fma(__builtin_floorf(level), -Codes::kGain, code_bias_);
    sched_barrier();
  }

  template <int kFirst, int kEnd>
  DEVICE void pack(const Scores& s, typename PV::Probabilities& p, auto to_code_units) const {
    static_assert(kEnd == kFirst + 2, "an operand is 64 keys");
    align_code();
    p.scale = block_scale_;
    p.steps[kFirst / 2] = concat(Codes::encode(to_code_units(s[kFirst])),
                                 Codes::encode(to_code_units(s[kFirst + 1])));
    pin_vgpr(p.steps[kFirst / 2]);  // or this work would sink into the matrix phase
    sched_barrier();
  }

  // Returns block_max's new level. A NaN or an infinite score makes the whole row NaN.
  DEVICE float rescale_o(float block_max, auto& map, Scores& s, Outputs& o) {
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
    if (any_lane(huge | map.is_coarse(scale_))) {
      UNROLL for (f32x16& tile : s) {
        UNROLL for (int i = 0; i < 16; ++i) tile[i] = fmax(map(tile[i]) - subtracted, -kInfinity);
        pin_vgpr(tile);
      }
      map.mark_applied();
    }
    const float bias = fma(huge ? 0 : row_max, -scale_, kRowMaxLevel);
    level_bias_ = huge ? kInfinity : bias;
    code_bias_ = fma(bias, Codes::kGain, anchor_);
    lowest_scaled_score_ = huge ? -kInfinity : fma(reciprocal(scale_), -depth_, row_max);
    return fmax(fma(block_max - subtracted, scale_, bias), kRowMaxLevel - depth_);
  }

  float scale_;
  float code_scale_;
  float anchor_;
  // The octaves that a block's scale may fall below row_max. Many more would overflow the row sum.
  float depth_ = 64;
  float row_max_ = kLowestFloat;
  float level_bias_ = kInfinity;  // level = score * scale_ + this. Inf forces `rescale_o`
  float code_bias_ = 0;           // bias_ for a block scale of 0
  float slope_;
  float bias_;                              // Codes takes accumulator * slope_ + this
  float lowest_scaled_score_ = -kInfinity;  // the score at depth_: block_max is at least this
  u32 block_scale_ = kUnitScale;
};

}  // namespace wavepair
