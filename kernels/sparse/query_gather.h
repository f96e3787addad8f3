// Copies a run of queries into their order, a few rows at a time, so that a pass that is bound by
// arithmetic can hide it.
#pragma once

#include "sparse/params.h"

#include "isa/memory.h"

namespace wavepair {

template <int kHeadDim>
class QueryGather {
  static constexpr int kDepth = 2, kRowLanes = kHeadDim / 8, kRows = kLanes / kRowLanes;

 public:
  // Of `count` places from `first`, those that exist.
  DEVICE QueryGather(const SparseParams& params, const HeadOfTokens& own, u32 first, u32 count)
      : count_(scalar_clamp<int>(params.q_ordered.rows - first, 0, count)),
        head_(own.tokens.x.address(own.sequence(), own.head(), 0)),
        stride_(own.tokens.x.row_stride),
        order_(u64(own.part<u32>(own.tokens.order) + first), 4 * count_),
        ordered_(params.q_ordered.address(own.sequence(), own.head(), first),
                 2 * kHeadDim * count_) {
    load_tokens(0);
  }

  // Past the end these read token 0, and store nothing.
  DEVICE void load() {
    UNROLL for (int i = 0; i < kDepth; ++i) {
      values_[i] = ((const Global<u32x4>*)(head_ + u64(tokens_[i]) * stride_))[lane_ % kRowLanes];
    }
    load_tokens(done_ + kDepth * kRows);
  }
  DEVICE void store() {
    UNROLL for (u32& token : tokens_) pin_vgpr(token);  // or their wait would include the stores
    UNROLL for (u32x4 values : values_) {
      ordered_.store(done_ * 2 * kHeadDim + 16 * lane_, values);
      done_ += kRows;
    }
  }

  DEVICE void finish() {
    while (done_ < count_) load(), store();
  }

 private:
  DEVICE void load_tokens(u32 first) {
    UNROLL for (int i = 0; i < kDepth; ++i) {
      tokens_[i] = order_.load<u32>(4 * (first + i * kRows + lane_ / kRowLanes));
    }
  }

  const u32 count_;
  const u64 head_;
  const u32 stride_;
  const BufferResource order_, ordered_;
  const u32 lane_ = thread_id() % kLanes;
  u32 done_ = 0;
  u32 tokens_[kDepth];
  u32x4 values_[kDepth];
};

}  // namespace wavepair
