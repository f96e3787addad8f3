// The pass that copies the output and the LSE back into the caller's order.
#pragma once

#include "sparse/params.h"

namespace wavepair {

// A wave takes 64 places, and each lane 16 bytes of some of them.
struct Scatter {
  static constexpr int kWaves = 4, kDepth = 8, kPlaces = kWaves * kLanes;
  static constexpr KernelInfo kInfo = sparse_info(kWaves, 0, kPlaces);

  DEVICE static void run(const SparseParams& params) {
    const auto own = HeadOfTokens::of_workgroup();
    const Tensor& ordered = params.q_ordered;
    const u32 lane = lane_id(), first = own.index * kPlaces + wave_id() * kLanes;
    if (first >= ordered.rows) return;
    const u32 count = min<u32>(ordered.rows - first, kLanes), place = first + min(lane, count - 1);
    const u32 token = own.part<u32>(params.queries.order)[place];
    if (params.lse && lane < count) {
      own.part<float>(params.lse)[token] = own.part<float>(params.lse_ordered)[place];
    }

    // A row is 8 or 16 chunks.
    const u32 row_chunks = ordered.row_stride / 16, chunks = count * row_chunks;
    const u64 out = params.out.address(own.sequence(), own.head(), 0) + lane % row_chunks * 16;
    const auto source = (const Global<u32x4>*)ordered.address(own.sequence(), own.head(), first);
    for (u32 start = lane; start - lane < chunks; start += kDepth * kLanes) {
      u32x4 values[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) values[i] =
          source[min(start + i * kLanes, chunks - 1)];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        const u32 chunk = start + i * kLanes;
        const u64 row = bpermute(token, chunk >> __builtin_ctz(row_chunks));
        if (chunk < chunks) *(Global<u32x4>*)(out + row * params.out.row_stride) = values[i];
      }
    }
  }
};

}  // namespace wavepair
