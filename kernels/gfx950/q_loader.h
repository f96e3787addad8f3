// Loads a wave's queries for the next job, in batches, while the current job ends.
#pragma once

#include "isa/memory.h"
#include "quant/rows.h"

namespace wavepair {

// The early loads, of four registers each, are as many as the main loop has registers for.
template <class QK>
class QueryLoader {
  static constexpr int kHeadDim = QK::kHeadDim, kEarlyLoads = QK::kEarlyQueryLoads;
  static constexpr int kLoads = kHeadDim / 16;

 public:
  // Batches that are loaded while the main loop runs. The rest wait for its end.
  static constexpr int kMostEarly = kEarlyLoads ? 2 : 0;
  static constexpr int kBatchLoads = kEarlyLoads ? kEarlyLoads / 2 : 4;
  static constexpr int kBatches = kLoads / kBatchLoads;
  static_assert(kBatchLoads <= 4, "more would fill the memory queue");
  static_assert(kLoads % (2 * kBatchLoads) == 0, "FP8 queries take half of the batches");

  // 16-bit queries are a RawRow, with runs of 32 bytes to a lane. FP8 ones fill its first half,
  // with runs of 16.
  RawRow<kHeadDim> raw;

  DEVICE QueryLoader(bool is_fp8, const Tensor& q, const Lane& lane)
      : is_fp8_(is_fp8), row_bytes_(q.row_bytes), row_stride_(q.row_stride) {
    if (kEarlyLoads) pin_vgpr(offset_ = offset_of(lane));
  }

  DEVICE u32 early_batches() const { return is_fp8_ ? min(kBatches / 2, kMostEarly) : kMostEarly; }

  DEVICE void locate(const BufferResource& rows) { rows_ = rows; }

  DEVICE void load(int batch) {
    if (is_fp8_ && batch >= kBatches / 2) return;
    if (!kEarlyLoads) offset_ = offset_of(Lane());  // that loop cannot spare even this register
    pin_vgpr(offset_);                              // or every load's offset would hold a register
    const u32 half_byte = kMayBeNarrow ? run() * Lane().half : 0;
    UNROLL for (int i = batch * kBatchLoads; i < (batch + 1) * kBatchLoads; ++i) {
      const u32 byte = i / 2 * 64 + i % 2 * (48 - run());
      // Channels past a narrow head's end are zeros.
      const u32 first =
          kMayBeNarrow ? offset_within_row(offset_, half_byte + byte, row_bytes_) : offset_;
      raw[i / 2][i % 2] = rows_.load<u32x4>(first + byte);
    }
  }

  DEVICE void load_from(int first_batch) {
    UNROLL for (int i = first_batch * kBatchLoads; i < kLoads; ++i) {
      raw[i / 2][i % 2] = undefined<u32x4>();  // or what FP8 skips would hold registers
    }
    UNROLL for (int batch = first_batch; batch < kBatches; ++batch) load(batch);
  }

  // For the first job only. The compiler's wait before the use of `raw` is one instruction for all
  // jobs. If it had to serve the first too, later jobs would wait for the stores of the job before.
  DEVICE void wait() { UNROLL for (int i = 0; i < kLoads; ++i) pin_vgpr(raw[i / 2][i % 2]); }

 private:
  static constexpr bool kMayBeNarrow = is_16bit(QK::kFormat);

  DEVICE u32 run() const { return !kMayBeNarrow && is_fp8_ ? 16 : 32; }
  DEVICE u32 offset_of(const Lane& lane) const {
    u32 row = lane.row * row_stride_;
    pin_vgpr(row);  // or a 64-bit multiply-add may read a register that a page look-up is loading
    return row + run() * lane.half;
  }

  bool is_fp8_;
  u32 row_bytes_;
  u32 row_stride_;
  u32 offset_;
  BufferResource rows_{0, 0};
};

}  // namespace wavepair
