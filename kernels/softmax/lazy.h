// Online softmax into 16-bit probabilities, with FlashAttention-4's lazy rescaling.
//
//   p = 2^(score * scale - row_max * scale)
//
// row_max may lag the true maximum: it is updated only when some p in the wave would pass
// 2^kRescaleThreshold. Until then no lane talks to another, and O is left alone.
#pragma once

#include "common/manifest.h"
#include "common/row_stats.h"
#include "isa/wave.h"

namespace wavepair {

// `Layout` says how lanes hold scores. `PV` rounds and packs the probabilities, and sums the
// rounded values: that cancels the rounding of a dominant key, which a lagging row_max does not
// leave at 1.
template <class Layout, class PV>
class LazySoftmax {
 public:
  using Scores = typename Layout::Scores;
  using Outputs = typename Layout::Outputs;
  static constexpr PForm kPForm = PForm::kExact;
  static constexpr int kRows = Layout::kRowsPerLane;

  // What is the same for every job.
  struct Setup {
    DEVICE explicit Setup(const Params& params) : wants_lse(params.lse | params.lse >> 32) {}
    u32 wants_lse;
  };

  DEVICE LazySoftmax(const Setup& setup, float scale_log2, int /*keys*/)
      : scale_(scale_log2), wants_lse_(setup.wants_lse) {
    UNROLL for (int row = 0; row < kRows; ++row) row_max_[row] = kLowestFloat;
  }

  // What Q is multiplied by, and what the accumulators of Q K' start from.
  DEVICE static float query_gain() { return 1; }
  DEVICE static typename Layout::MmaTile origin() { return 0; }

  typename PV::RowSum row_sums[kRows] = {};

  // The first step for a block. It rescales O if it must.
  DEVICE void update_row_max(Scores& s, Outputs& o, const auto&... /*descales*/) {
    float block_max[kRows];
    bool must_rescale = false;
    UNROLL for (int row = 0; row < kRows; ++row) {
      block_max[row] = row_max_[row];
      UNROLL for (auto tile : Layout::of_row(s, row)) {
        UNROLL for (int i = 0; i < kTileValues; ++i) {
          block_max[row] = max_of(block_max[row], tile[i]);
        }
      }
      bias_[row] = row_max_[row] * -scale_;
      must_rescale |=
          !(fma(block_max[row], scale_, bias_[row]) <= kRescaleThreshold) || is_huge(bias_[row]);
    }
    if (UNLIKELY(any_lane(must_rescale))) {
      rescale_o(block_max, o);
      subtract_huge_row_max(s);
    }
  }

  // The second step, for key tiles kFirst <= tile < kEnd of the block.
  template <int kFirst = 0, int kEnd = Layout::kKeyTiles>
  DEVICE void to_probabilities(Scores& s, typename PV::Probabilities& p) {
    // Exponentials go in one run: each holds the vector port for so long that anything issued just
    // before one would delay the other wave's next MFMA.
    transform<kFirst, kEnd>(s, [&](float x, int row) { return fma(x, scale_, bias_[row]); });
    sched_barrier();
    transform<kFirst, kEnd>(s, [](float x, int) { return exp2(x); });
    sched_barrier();
    if (UNLIKELY(pin_sgpr(wants_lse_))) {
      transform<kFirst, kEnd>(s, [&](float x, int row) { return exact_sum_[row] += x, x; });
      UNROLL for (float& sum : exact_sum_) pin_vgpr(sum);
    }
    UNROLL for (int tile = kFirst; tile < kEnd; ++tile) PV::pack(s, tile, p, row_sums);
  }

  DEVICE void weigh_so_far(float factor, Outputs& o) {
    UNROLL for (int row = 0; row < kRows; ++row) scale_row(row, factor, o);
  }

  // Each lane has summed only its own keys; this adds up the lanes of each row.
  DEVICE void row_stats(RowStats (&stats)[kRows]) {
    float sums[kRows];
    PV::total(row_sums, sums);
    Layout::reduce_rows(exact_sum_, add);
    UNROLL for (int row = 0; row < kRows; ++row) {
      stats[row] = {row_max_[row], sums[row], wants_lse_ ? exact_sum_[row] : sums[row]};
    }
  }

  DEVICE static float output_descale() { return 1; }

 private:
  static constexpr float kRescaleThreshold = 8;  // log2: no probability exceeds 256
  static constexpr int kTileValues = sizeof(typename Layout::MmaTile) / sizeof(float);

  // Where an MFMA sums two rows at once, one row's NaN would spoil another's sum, as 0 * NaN. So a
  // NaN or infinite score must instead make row_max NaN, which poisons O, and leave probabilities
  // of 0.
  static constexpr bool kKeepsPFinite = PV::kSumsMixRows;
  DEVICE static float max_of(float a, float b) {
    return kKeepsPFinite ? maximum(a, b) : fmax(a, b);
  }

  // The bias is rounded, and its error scales every weight of the row. Below 2^12 that is at most
  // 2^-13 in the exponent; far above, it overflows.
  DEVICE static bool is_huge(float bias) { return !(fabs(bias) <= 4096); }

  template <int kFirst = 0, int kEnd = Layout::kKeyTiles, class Visit>
  DEVICE static void transform(Scores& s, Visit visit) {
    UNROLL for (int tile = kFirst; tile < kEnd; ++tile) {
      UNROLL for (int row = 0; row < kRows; ++row) {
        auto& values = Layout::of_row(s, row)[tile];
        UNROLL for (int i = 0; i < kTileValues; ++i) values[i] = visit(values[i], row);
      }
    }
  }

  DEVICE void rescale_o(float (&new_max)[kRows], Outputs& o) {
    Layout::reduce_rows(new_max, max_of);
    UNROLL for (int row = 0; row < kRows; ++row) {
      if (kKeepsPFinite) new_max[row] = inf_to_nan(new_max[row]);
      const float acc_scale = exp2((row_max_[row] - new_max[row]) * scale_);
      row_max_[row] = new_max[row];
      scale_row(row, acc_scale, o);
    }
  }

  DEVICE void scale_row(int row, float factor, Outputs& o) {
    row_sums[row] *= factor;
    exact_sum_[row] *= factor;
    UNROLL for (auto& tile : Layout::of_row(o, row)) tile *= factor;
  }

  // Sets the bias for the new row_max. A huge one is instead subtracted from the scores, exactly.
  DEVICE void subtract_huge_row_max(Scores& s) {
    float subtracted[kRows];
    bool any_huge = false;
    UNROLL for (int row = 0; row < kRows; ++row) {
      const float bias = row_max_[row] * -scale_;
      bias_[row] = is_huge(bias) ? 0 : bias;
      subtracted[row] = is_huge(bias) ? row_max_[row] : 0;
      any_huge |= is_huge(bias);
    }
    if (!any_lane(any_huge)) return;
    transform(s, [&](float x, int row) {
      return kKeepsPFinite ? fmax(x - subtracted[row], -kInfinity) : x - subtracted[row];
    });
  }

  float scale_;
  u32 wants_lse_;  // as a bool, the compiler would test it in the vector unit
  float row_max_[kRows];
  float bias_[kRows];
  float exact_sum_[kRows] = {};
};

}  // namespace wavepair
