// The matrix phase: the row sums and O += P V for one block of keys, then S = Q K' for the next. It
// reads fragments from LDS a little ahead of the MFMAs that the config's QK and PV issue for them.
#pragma once

#include "gfx950/issue_table.h"
#include "gfx950/lds_ring.h"

namespace wavepair {

template <class Config>
class MatrixPhase {
  using Layout = typename Config::Layout;
  using QK = typename Config::QK;
  using PV = typename Config::PV;
  using Scales = typename Config::Scales::Reader;

  static constexpr int kQkMfmas = Issue<Config>::kQkMfmas, kPvMfmas = Issue<Config>::kPvMfmas;

 public:
  // A tile of keys is two rows of subtiles, and lane l reads its key l % 32.
  DEVICE explicit MatrixPhase(const Lane& lane) : pv_(lane) {
    UNROLL for (int i = 0; i < 2; ++i) {
      key_bytes_[i] = keys().start + keys().subtile(lane.row & kSubtileKeys, 0) +
                      byte_in_subtile(lane.row % kSubtileKeys, QK::lane_chunk(lane, i));
      value_bytes_[i] = values().start + PV::lane_byte(lane, i);
      pin_vgpr(key_bytes_[i]);
      pin_vgpr(value_bytes_[i]);
    }
  }

  // For a job's first block. For the others, `gemm_pv` does this.
  DEVICE void read_first_keys() {
    last_v_ = last_p_ = undefined<typename PV::Fragment>();
    run(kLocateK);
    UNROLL for (int i = 0; i < QK::kReadAhead; ++i) read_keys(i);
  }

  // Runs those of `tasks` that are the matrix phase's.
  DEVICE void run(u32 tasks) {
    if (tasks & kNextReadStage) {
      key_stage_ = pin_sgpr(keys().next(key_stage_));
      if (!kRingsAlike) value_stage_ = pin_sgpr(values().next(value_stage_));
    }
    if (tasks & kLocateK) locate(key_stage_, key_bytes_, keys_at_);
    if (tasks & kLocateV) locate(kRingsAlike ? key_stage_ : value_stage_, value_bytes_, values_at_);
  }

  DEVICE void read_first_values() {
    UNROLL for (int i = 0; i < PV::kReadEarly; ++i) read_values(i);
  }

  // `under(i)` is called to issue other work under MFMA i.
  DEVICE void gemm_qk(const Scales& scales, const typename QK::Queries& q, const f32x16& origin,
                      typename Layout::Scores& s, auto under) {
    UNROLL for (int i = 0; i < kQkMfmas; ++i) {
      const int tile = i / QK::kSteps, step = i % QK::kSteps;
      sched_barrier();
      s[tile] = QK::mfma(k_[i], scales, q, step, step == 0 ? origin : s[tile]);
      sched_barrier();
      i > 0 ? keep_alive(k_[i - 1]) : keep_pv_inputs_alive();
      if (i + QK::kReadAhead < kQkMfmas) read_keys(i + QK::kReadAhead);
      // This loop has no spare registers, so its addresses overwrite the last MFMA's keys.
      if (Config::Loader::kPaged && QK::kRowBytes == 512) wait_state();
      under(i);
      if (i > 0 && i + QK::kReadAhead >= kQkMfmas) keep_alive(k_[i - 1]);  // no read has taken them
    }
  }

  // It also reads the next block's first keys, but none under its last MFMA, which must hide the
  // loop's branch.
  DEVICE void gemm_pv(const Scales& scales, const typename PV::Probabilities& p,
                      typename PV::RowSum& row_sum, typename Layout::Outputs& o, auto under) {
    constexpr int kSumMfmas = PV::kSumsRowsByMfma ? PV::kSteps : 0;
    static_assert(PV::kReadEarly + kSumMfmas >= PV::kReadAhead, "a row sum hides one read");
    UNROLL for (int step = 0; step < kSumMfmas; ++step) {
      if constexpr (kSumMfmas) pin_vgpr(row_sum = pv_.add_row_sum(p, step, row_sum));
      sched_barrier();
      if (PV::kReadEarly + step < PV::kReadAhead) read_values(PV::kReadEarly + step);
      sched_barrier();
    }
    UNROLL for (int i = 0; i < kPvMfmas; ++i) {
      const int tile = i % Layout::kChannelTiles, step = i / Layout::kChannelTiles;
      sched_barrier();
      o[tile] = PV::mfma(v_[i], scales, p, step, o[tile]);
      sched_barrier();
      if (i > 0) keep_pv_inputs_alive();
      last_v_ = v_[i], last_p_ = p.steps[step];
      if (i + PV::kReadAhead < kPvMfmas) read_values(i + PV::kReadAhead);
      UNROLL for (int key = 0; key < QK::kReadAhead; ++key) {
        if (i == kFirstKeyRead + key / kKeyReadsAtOnce) read_keys(key);
      }
      under(i);
    }
  }

 private:
  static constexpr bool kRingsAlike = QK::kRowBytes == PV::kRowBytes;

  // The last MFMAs of P V each hide as many bytes of K as of V.
  static constexpr int kKeyReadsAtOnce =
      sizeof(typename PV::Fragment) / sizeof(typename QK::Fragment);
  static constexpr int kFirstKeyRead =
      kPvMfmas - 1 - (QK::kReadAhead + kKeyReadsAtOnce - 1) / kKeyReadsAtOnce;
  static_assert(Issue<Config>::kPv.place_of(kLocateK) < kFirstKeyRead, "K is located, then read");

  DEVICE static Ring keys() { return Rings<Config>::keys(); }
  DEVICE static Ring values() { return Rings<Config>::values(); }

  // Pinned, or this arithmetic would drift to where no MFMA hides it.
  DEVICE static void locate(u32 stage, const LaneAddresses& in_stage_0, LaneAddresses& at) {
    UNROLL for (int i = 0; i < 2; ++i) at[i] = in_stage_0[i] + stage, pin_vgpr(at[i]);
  }

  // An MFMA's inputs keep their registers until the next MFMA has issued; see `hold_inputs`.
  DEVICE void keep_pv_inputs_alive() const { keep_alive(last_v_), keep_alive(last_p_); }

  DEVICE void read_keys(int i) {
    k_[i] = QK::read(keys(), keys_at_, i / QK::kSteps, i % QK::kSteps);
  }
  DEVICE void read_values(int i) {
    v_[i] = PV::read(values(), values_at_, i % Layout::kChannelTiles, i / Layout::kChannelTiles);
  }

  PV pv_;
  LaneAddresses key_bytes_;
  LaneAddresses value_bytes_;
  LaneAddresses keys_at_;  // the same, in the stage that is being read
  LaneAddresses values_at_;
  typename QK::Fragment k_[kQkMfmas];  // only those that are read ahead are alive at a time
  typename PV::Fragment v_[kPvMfmas];
  typename PV::Fragment last_v_, last_p_;

  // Last, or the compiler joins them with the arrays above into a vector, which is not scalar.
  u32 key_stage_ = 0;
  u32 value_stage_ = 0;
};

}  // namespace wavepair
