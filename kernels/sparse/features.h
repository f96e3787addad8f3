// The pass that projects every token onto its head's basis, and starts the order as the caller's.
#pragma once

#include "sparse/params.h"

#include "sparse/cut.h"
#include "sparse/mma.h"

namespace wavepair {

template <class Half, int kHeadDim>
class Features {
  static constexpr int kWaves = 4, kWaveTokens = 256, kDepth = 2;
  static constexpr int kGroups = kHeadDim / 32, kTiles = kFeatures / 16;

 public:
  static constexpr KernelInfo kInfo = sparse_info<Half>(kWaves, kHeadDim, kWaves* kWaveTokens);

  DEVICE static void run(const SparseParams&) {
    const auto own = HeadOfTokens::of_workgroup();
    const Tokens& tokens = own.tokens;
    const MmaLane lane;
    const auto load_row = [&](u64 address, u32x4(&row)[kGroups]) {
      UNROLL for (int i = 0; i < kGroups; ++i) {
        row[i] = ((const Global<u32x4>*)address)[4 * i + lane.quarter];
      }
    };
    const u64 basis = tokens.basis + u64(own.number) * (kFeatures + 1) * 2 * kHeadDim;
    u32x4 columns[kTiles][kGroups], mean[kGroups];
    UNROLL for (u32 i = 0; i < kTiles; ++i) {
      const u32 feature = i / 2 * 32 + Transpose<>::value_of(i % 2, lane.row);
      load_row(basis + feature * 2 * kHeadDim, columns[i]);
    }
    const auto project = [&](const u32x4(&row)[kGroups], int tile, f32x4 sum) {
      UNROLL for (int i = 0; i < kGroups; ++i) sum = mma<Half>(columns[tile][i], row[i], sum);
      return sum;
    };
    load_row(basis + kFeatures * 2 * kHeadDim, mean);
    f32x4 origin[kTiles];
    UNROLL for (int i = 0; i < kTiles; ++i) origin[i] = -project(mean, i, 0);

    const u64 head = tokens.x.address(own.sequence(), own.head(), 0);
    const u32 first = (own.index * kWaves + wave_id()) * kWaveTokens;
    const u32 end = min(first + kWaveTokens, tokens.x.rows);
    for (u32 start = first; start < end; start += 16 * kDepth) {
      u32x4 rows[kDepth][kGroups];
      UNROLL for (int n = 0; n < kDepth; ++n) {
        load_row(head + u64(min(start + 16 * n + lane.row, end - 1)) * tokens.x.row_stride,
                 rows[n]);
      }
      UNROLL for (int n = 0; n < kDepth; ++n) {
        const u32 token = start + 16 * n + lane.row;
        f32x4 f[kTiles];
        float norm = 0;
        UNROLL for (int i = 0; i < kTiles; ++i) f[i] = project(rows[n], i, origin[i]);
        UNROLL for (int i = 0; i < 4 * kTiles; ++i) norm =
            fma(f[i / 4][i % 4], f[i / 4][i % 4], norm);
        norm = butterfly<16, 32>(norm, add);
        if (token >= end) continue;
        own.part<u32x4>(tokens.features, 4)[4 * token + lane.quarter] = as_operand(f[0], f[1]);
        if (lane.quarter) continue;
        own.part<u32>(tokens.order)[token] = token;
        if (own.is_keys) own.part<u32>(tokens.ranked)[token] = min(rank_key(norm), ~1u);
      }
    }
  }
};

}  // namespace wavepair
