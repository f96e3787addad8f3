// The passes that copy the queries into their order, and the outputs back into the caller's.
#pragma once

#include "sparse/params.h"

namespace wavepair {

// A wave takes 64 places, and each lane 16 bytes of some of them.
template <bool kScatters>
struct MoveRows {
  static constexpr int kWaves = 4, kDepth = 8;
  static constexpr KernelInfo kInfo = sparse_info(kWaves, 0, kWaves* kLanes);

  DEVICE static void run(const SparseParams& params) {
    const auto own = HeadOfTokens::of_workgroup();
    const Tensor &ordered = params.q_ordered, &given = kScatters ? params.out : params.queries.x;
    const u32 lane = lane_id(), first = (own.index * kWaves + wave_id()) * kLanes;
    if (first >= ordered.rows) return;
    const u32 count = min<u32>(ordered.rows - first, kLanes), place = first + min(lane, count - 1);
    const u32 token = own.part<u32>(params.queries.order)[place];
    if (kScatters && params.lse && lane < count) {
      own.part<float>(params.lse)[token] = own.part<float>(params.lse_ordered)[place];
    }

    // A row is 8 or 16 chunks.
    const u32 chunks = ordered.row_stride / 16, shift = __builtin_ctz(chunks);
    const u64 head = given.address(own.sequence(), own.head(), 0) + lane % chunks * 16;
    const auto in_order = (Global<u32x4>*)ordered.address(own.sequence(), own.head(), first);
    for (u32 start = 0; start < count * chunks; start += kDepth * kLanes) {
      u32x4 values[kDepth];
      Global<u32x4>* targets[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        const u32 chunk = min(start + i * kLanes + lane, count * chunks - 1);
        const auto at_token =
            (Global<u32x4>*)(head + u64(bpermute(token, chunk >> shift)) * given.row_stride);
        values[i] = *(kScatters ? in_order + chunk : at_token);
        targets[i] = kScatters ? at_token : in_order + chunk;
      }
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (start + i * kLanes + lane < count * chunks) *targets[i] = values[i];
      }
    }
  }
};

}  // namespace wavepair
