// A block-scaled softmax for Q K' at twice the rate, which leaves no time for a multiply-add on
// each score. As in AITER v4, Q takes the multiplication before it is quantized, and the
// accumulators start from the bias:
//
//   accumulator = origin + score * scale * kGain        which is what LeanP takes
//
// So a block's scale is chosen before its scores are known. It is kept for as long as every row's
// highest code stays in range. A block that leaves the range is corrected, at the usual cost.
#pragma once

#include "softmax/block_scaled.h"

namespace wavepair {

template <class Layout, class PV>
class FoldedSoftmax : public BlockScaledSoftmax<Layout, PV, LeanP, /*kHeadroom=*/3> {
  using Base = BlockScaledSoftmax<Layout, PV, LeanP, 3>;
  using Scores = typename Layout::Scores;
  static constexpr float kOctave = LeanP::kGain;

 public:
  DEVICE FoldedSoftmax(const typename Base::Setup& setup, float scale_log2, int keys)
      : Base(setup, 1 / kOctave, keys),
        gain_(readfirstlane(scale_log2 * kOctave)),
        highest_(readfirstlane(setup.anchor + kMostRise * kOctave)) {
    this->depth_ = readfirstlane(__builtin_ceilf(needed_depth(keys, Base::kAnchor)));
  }

  DEVICE float query_gain() const { return gain_; }
  DEVICE const f32x16& origin() const { return origin_; }

  DEVICE void update_row_max(Scores& s, typename Layout::Outputs& o, IdentityMap) {
    const float top = Base::row_max_of(s, s[0][0]);
    if (LIKELY(!any_lane(!(top <= highest_) | (top < lowest_)))) return;

    // A row that is still in range keeps its scale, or rows would take turns to leave it.
    LinearMap<true> map = {.descale = 1, .origin = origin_[0]};
    const float kept = min(map(this->anchor_), this->row_max_);
    const float floor = top >= lowest_ + kOctave ? kept : this->lowest_scaled_score_;
    this->choose_scale(maximum(map(top), fmax(floor, this->lowest_scaled_score_)), map, s, o);
    UNROLL for (f32x16& tile : s) pin_vgpr(tile += this->bias_);

    // Scores that are too large for a bias are corrected in every block.
    const bool huge = this->level_bias_ == kInfinity;
    const bool deepest = this->block_scale_ <= Base::kRowMaxLevel - this->depth_;
    pin_vgpr(origin_ = huge ? 0 : this->bias_ + map.origin);
    lowest_ = huge ? kInfinity : deepest ? -kInfinity : this->anchor_ - kMostFall * kOctave;
  }

  template <int kFirst, int kEnd>
  DEVICE void to_probabilities(const Scores& s, typename PV::Probabilities& p) {
    Base::template pack<kFirst, kEnd>(s, p, [](f32x16 x) { return x; });
  }

  DEVICE void row_stats(RowStats (&stats)[1]) const {
    Base::row_stats(stats);
    stats[0].row_max = maximum(stats[0].row_max * reciprocal(gain_), kLowestFloat);
  }

 private:
  static constexpr float kMostRise = 4, kMostFall = 4;  // octaves from the anchor

  float gain_;
  float highest_;  // the range of a row's highest accumulator
  float lowest_ = kInfinity;
  f32x16 origin_ = 0;
};

}  // namespace wavepair
