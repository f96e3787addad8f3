// All that one wave needs to know of a job, worked out before the workgroup's first job starts.
#pragma once

#include "common/combine.h"
#include "common/score_mask.h"
#include "gfx950/lds_ring.h"

namespace wavepair {

// The leading waves load K and the trailing ones V, each a quarter of every block: of its keys, or
// of its channels too if there are fewer keys than a subtile for each.
template <class Layout>
struct LoadShare {
  static constexpr int kKeys = max(Layout::kBlockN / kGroupWaves, kSubtileKeys);
  static constexpr int kKeyShares = Layout::kBlockN / kKeys, kRowShares = kGroupWaves / kKeyShares;

  DEVICE explicit LoadShare(u32 wave)
      : of_v(wave >= kGroupWaves),
        first_key(wave % kKeyShares * kKeys),
        first_byte(wave % kGroupWaves / kKeyShares * 4 * kSubtileWidth) {}

  DEVICE Tensor tensor(const Params& params) const {
    return of_v ? Tensor(params.v) : Tensor(params.k);
  }

  bool of_v;
  int first_key;
  u32 first_byte;  // of a row
};

template <class Config>
struct JobPlan {
  using Layout = typename Config::Layout;
  using Blocks = typename Config::Blocks;
  static constexpr u32 kLdsBytesLeft = kLdsBytes - Rings<Config>::kBytes;  // for the queue of plans

  DEVICE static JobPlan of(const Params& params, u32 number, u32 wave) {
    const auto [job, tile, is_empty, rows, seen, blocks, own_blocks] =
        Blocks::template assign<Layout::kRowsPerWave>(params, number, wave);
    const LoadShare<Layout> share(wave);
    const typename Config::Scales scales(params, tile, rows, own_blocks);
    const ScoreMask<Config> mask(params, seen, scales.score_descale);
    const int iterations = is_empty ? 0 : max(blocks.size(), kPrefetchBlocks + 1);
    const int idle_before = own_blocks.first - blocks.first;
    return {
        .iterations = iterations,
        .rows = rows,
        .q = {params.q, rows},
        .out = {params.out, rows},
        .loads = {params, share.tensor(params), tile.kv, blocks, share.first_key},
        .scales = scales,
        .partial = job.is_split ? u64(Partial<Layout>::at(params, job.partial, wave)) : 0,
        .own_blocks = own_blocks,
        .mask = mask,
        .plain = mask.plain_blocks(params, blocks),
        .idle_before = idle_before,
        .idle_after = iterations - idle_before - own_blocks.size(),
        .keys = Blocks::kListed ? tile.kv.seqlen_k : seen.seen_by(kMmaSize - 1).end,
        .format = params.format,
        .out_row_bytes = params.out.row_bytes,
    };
  }

  // 0 if the tile is empty. The prefetch knows of only one further job, so a job that is shorter
  // than the prefetch is padded with idle iterations.
  int iterations;
  WaveTile rows;
  WaveRows q;
  WaveRows out;
  typename Config::Loader::Cursor loads;
  typename Config::Scales scales;
  u64 partial;  // or 0, if the tile is not split
  Blocks own_blocks;
  ScoreMask<Config> mask;
  PlainBlocks plain;
  int idle_before;  // iterations outside its own blocks
  int idle_after;
  int keys;       // the most that one of its queries sees
  Format format;  // of q
  u32 out_row_bytes;
  u32 padding = 0;
};

}  // namespace wavepair
