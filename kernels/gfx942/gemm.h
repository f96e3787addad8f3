// The matrix phase: O += P V for one block of keys, then S = Q K' for the next. It reads fragments
// from LDS a little ahead of the MFMAs that the config's QK and PV issue for them.
//
// In that order P is dead before S is born, which is what lets Q stay in registers.
#pragma once

#include "gfx942/lds.h"

namespace wavepair {

template <class Config>
class MatrixPhase {
  using Layout = typename Config::Layout;
  using QK = typename Config::QK;
  using PV = typename Config::PV;
  using Cursor = FragmentCursor<Config>;

 public:
  DEVICE explicit MatrixPhase(const Lane& lane)
      : keys_(Cursor::kKeysAt, QK::loading_lane(lane)),
        values_(Cursor::kValuesAt, PV::loading_lane(lane)) {}

  // A matrix phase starts with one of these, and so with a barrier. Only a job's first keys reach
  // LDS too late to be read before it.
  DEVICE void start_with_qk() {
    set_priority<1>();
    barrier();
    UNROLL for (int i = 0; i < kReadAhead; ++i) fragments_[i] = keys_[QK::place(i)];
  }
  DEVICE void start_with_pv() {
    if (!PV::kSumsRowsByMfma) read_first_values();
    set_priority<1>();
    barrier();
  }

  template <bool kQkFollows>
  DEVICE void gemm_pv(const typename PV::Probabilities& p,
                      typename PV::RowSum (&row_sums)[Layout::kRowsPerLane],
                      typename Layout::Outputs& o) {
    if constexpr (PV::kSumsRowsByMfma) {  // they hide the first reads
      read_first_values();
      sched_barrier();
      pv_.add_row_sums(p, row_sums);
    }
    UNROLL for (int i = 0; i < PV::kFragments; ++i) {
      const int ahead = i + kReadAhead;
      if (ahead < PV::kFragments) {
        fragments_[ahead] = values_[ahead];
      } else if (kQkFollows) {
        fragments_[ahead - PV::kFragments] = keys_[QK::place(ahead - PV::kFragments)];
      }
      multiply<PV>(i, p, o);
    }
    values_.next_stage();
  }

  DEVICE void gemm_qk(const typename QK::Queries& q, typename Layout::Scores& s) {
    UNROLL for (int i = 0; i < QK::kFragments; ++i) {
      if (i + kReadAhead < QK::kFragments)
        fragments_[i + kReadAhead] = keys_[QK::place(i + kReadAhead)];
      multiply<QK>(i, q, s);
    }
    keys_.next_stage();
  }

  DEVICE void skip_block() { keys_.next_stage(), values_.next_stage(); }

 private:
  // A fragment feeds at least 4 MFMAs of 16 cycles, so two ahead covers 128 cycles of LDS latency.
  static constexpr int kReadAhead = 2;

  DEVICE void read_first_values() {
    UNROLL for (int i = 0; i < kReadAhead; ++i) fragments_[i] = values_[i];
  }

  template <class Unit>
  DEVICE void multiply(int i, const auto& b, auto& c) {
    sched_barrier();
    UNROLL for (int half = 0; half < 2; ++half) {
      Unit::mfma(i, half, half ? fragments_[i].hi : fragments_[i].lo, b, c);
      sched_barrier();
    }
  }

  PV pv_;
  Cursor keys_;
  Cursor values_;
  u32x4 fragments_[max(QK::kFragments, PV::kFragments)];  // kReadAhead + 1 are alive at a time
};

}  // namespace wavepair
