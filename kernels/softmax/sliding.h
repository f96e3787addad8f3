// Online softmax into e4m3 probabilities, for a chip whose MFMA takes no scale.
//
//   code = e4m3(2^((score - reference) * scale) * the anchor's value)
//
// e4m3 spans 15 octaves, and the many keys far below a row's maximum can together outweigh it. So a
// row's reference follows the maximum of the current block down as well as up. It moves lazily,
// when that maximum leaves the range from kMostFall octaves below it to kMostRise above. O is then
// rescaled, which fp32 has the range for.
//
// O is also kept in units of the current block's V descale, which the quantizing pass changes
// rarely.
#pragma once

#include "common/row_stats.h"
#include "quant/scales.h"
#include "softmax/fp8_codes.h"
#include "softmax/score_map.h"

namespace wavepair {

// `Layout` says how lanes hold scores, `PV` how they hold codes, and `Codes` is LeanP or ExactP.
template <class Layout, class QK, class PV, class Codes>
class SlidingSoftmax {
 public:
  using Scores = typename Layout::Scores;
  using Outputs = typename Layout::Outputs;
  static constexpr PForm kPForm = Codes::kPForm;
  static constexpr int kRows = Layout::kRowsPerLane;

  // What is the same for every job.
  struct Setup {
    DEVICE explicit Setup(const Params&) : anchor(Codes::anchor(kAnchor)) {}
    float anchor;
  };

  DEVICE SlidingSoftmax(const Setup& setup, float scale_log2, int keys)
      : scale_(scale_log2),
        depth_(readfirstlane(needed_depth(keys, kAnchor) * reciprocal(scale_log2))),
        code_scale_(readfirstlane(scale_log2 * Codes::kGain)),
        anchor_(setup.anchor),
        highest_(readfirstlane(setup.anchor + kMostRise * Codes::kGain)) {}

  typename PV::RowSum row_sums[kRows] = {};

  // The first step for a block. It moves the references and rescales O if it must.
  DEVICE void update_row_max(Scores& s, Outputs& o, const typename QK::Queries& q,
                             const BlockDescales& block) {
    typename QK::ScoreMap maps[kRows];
    float lane_max[kRows], top[kRows];
    bool high_enough = true;
    UNROLL for (int row = 0; row < kRows; ++row) {
      maps[row] = QK::score_map(q, row, block);
      lane_max[row] = s[row][0][0];
      for_each_score(s, row,
                     [&](float x) { return lane_max[row] = QK::max_of(lane_max[row], x), x; });
      fold(row, maps[row]);
      top[row] = fma(lane_max[row], slope_[row], intercept_[row]);
      high_enough &= top[row] >= rows_[row].lowest;
    }
    // The maximum skips the score of a NaN key. The last rows see every key that the others do.
    float highest = top[0];
    UNROLL for (int row = 1; row < kRows; ++row) highest = fmax(highest, top[row]);
    if (QK::kKeysMayBeNan) highest = fma(sum_of_products(s, kRows - 1), 0, highest);
    const bool new_unit = bit_cast<u32>(block.values) != bit_cast<u32>(last_v_descale_);
    if (UNLIKELY(new_unit)) change_unit(block.values, o);
    if (LIKELY(Layout::some_lane_of_every_row(high_enough) && !any_lane(!(highest <= highest_))))
      return;

    UNROLL for (int row = 0; row < kRows; ++row) {
      if (QK::kKeysMayBeNan && UNLIKELY(any_lane(highest != highest)) && has_nan(s, row))
        lane_max[row] = top[row] = kInfinity;
      pin_vgpr(top[row]);  // or these tests would move to the fast path
      const bool rises = any_lane(!(top[row] <= highest_));
      const bool falls = !Layout::some_lane_of_every_row(top[row] >= rows_[row].lowest);
      if (rises | falls) move_reference(row, lane_max[row], maps[row], s, o);
    }
  }

  DEVICE void to_probabilities(const Scores& s, typename PV::Probabilities& p) {
    align_code();
    UNROLL for (int tile = 0; tile < Layout::kKeyTiles; tile += 2) {
      UNROLL for (int row = 0; row < kRows; ++row) {
        auto x = __builtin_shufflevector(s[row][tile], s[row][tile + 1], 0, 1, 2, 3, 4, 5, 6, 7);
        UNROLL for (int i = 0; i < 8; ++i) x[i] = fma(x[i], slope_[row], intercept_[row]);
        pin_vgpr(p[row][tile / 2] = Codes::encode(x));  // or it would sink into the matrix phase
      }
    }
  }

  DEVICE void weigh_so_far(float factor, Outputs& o) {
    UNROLL for (int row = 0; row < kRows; ++row) scale_row(row, factor, o);
  }

  DEVICE void row_stats(RowStats (&stats)[kRows]) const {
    UNROLL for (int row = 0; row < kRows; ++row) {
      const float sum = row_sums[row][0];
      stats[row] = {rows_[row].reference, sum, sum * (1 / kAnchor.value)};
    }
  }

  DEVICE float output_descale() const { return v_unit_; }

 private:
  // In e4m3fnuz, four octaves under the last code, 127.
  static constexpr Anchor kAnchor = {.code = 94, .value = 14, .log2_value = 3.80735492f};
  static constexpr float kMostRise = 4, kMostFall = 4;

  struct Row {
    float reference = kLowestFloat;
    float peak = kLowestFloat;  // the highest that the reference has been
    float bias = kInfinity;     // Codes takes score * code_scale_ + this. Inf forces a move
    float lowest = 0;           // if the block's highest is below this, the reference must fall
  };

  DEVICE static void for_each_score(Scores& s, int row, auto visit) {
    UNROLL for (auto& tile : s[row]) {
      UNROLL for (int i = 0; i < 4; ++i) tile[i] = visit(tile[i]);
    }
  }

  // It takes in two scores with each instruction, and is finite only if they all are.
  DEVICE static float sum_of_products(const Scores& s, int row) {
    float sum = 0;
    UNROLL for (auto tile : s[row]) sum = fma(tile[0], tile[1], fma(tile[2], tile[3], sum));
    return sum;
  }

  DEVICE static bool has_nan(const Scores& s, int row) {
    bool found = false;
    UNROLL for (auto tile : s[row]) {
      found |= __builtin_isunordered(tile[0], tile[1]) | __builtin_isunordered(tile[2], tile[3]);
    }
    return found;
  }

  DEVICE void fold(int row, const auto& map) {
    slope_[row] = map.slope(code_scale_);
    intercept_[row] = map.intercept(slope_[row], rows_[row].bias);
  }

  // To keep O finite, a descale under 2^-60 of the largest so far, as that of a block of zeros,
  // counts as that much.
  DEVICE void change_unit(float v_descale, Outputs& o) {
    const float old_unit = v_unit_;
    last_v_descale_ = v_descale;
    largest_v_descale_ = fmax(largest_v_descale_, v_descale);
    v_unit_ = inf_to_nan(fmax(v_descale, largest_v_descale_ * 0x1p-60f));
    UNROLL for (auto& tiles : o) {
      UNROLL for (auto& tile : tiles) pin_vgpr(tile *= old_unit * reciprocal(v_unit_));
    }
  }

  DEVICE void scale_row(int row, float factor, Outputs& o) {
    row_sums[row][0] *= factor;
    UNROLL for (auto& tile : o[row]) pin_vgpr(tile *= factor);
  }

  // For one tile of rows. A NaN or an infinite score makes the whole row NaN.
  DEVICE void move_reference(int row, float lane_max, auto& map, Scores& s, Outputs& o) {
    Row& state = rows_[row];
    const float score = map(lane_max);
    const float block_max = reduce_row(score == score ? score : kInfinity, fmax);
    state.peak = fmax(state.peak, block_max);
    const float deepest = state.peak - depth_;
    const bool falls = (state.reference - block_max) * scale_ > kMostFall - 1;
    const float reference = inf_to_nan(fmax(block_max, falls ? deepest : state.reference));
    const float acc_scale = exp2((state.reference - reference) * scale_);
    state.reference = reference;
    state.lowest = reference > deepest ? anchor_ - kMostFall * Codes::kGain : -kInfinity;
    scale_row(row, acc_scale, o);

    // The rounding of a bias scales every weight of the row, and must stay far below half a code.
    // So a huge reference is subtracted from the scores exactly, in every block that has one.
    const bool huge = !(fabs(reference * scale_) <= 4096) || map.is_coarse(scale_);
    state.bias = fma(huge ? 0 : reference, -code_scale_, anchor_);
    if (UNLIKELY(any_lane(huge))) {
      const float subtracted = huge ? reference : 0;
      for_each_score(s, row, [&](float x) { return map(x) - subtracted; });
      map.mark_applied();
    }
    fold(row, map);
    state.bias = huge ? kInfinity : state.bias;
  }

  float scale_;
  float depth_;  // how far a reference may fall below its peak, as a score
  float code_scale_;
  float anchor_;
  float highest_;  // what Codes may be given
  Row rows_[kRows];
  float slope_[kRows];  // for this block, Codes takes accumulator * slope_ + intercept_
  float intercept_[kRows];
  float v_unit_ = 0;
  float last_v_descale_ = 0;
  float largest_v_descale_ = 0;
};

}  // namespace wavepair
