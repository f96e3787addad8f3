// All that one wave needs to know of a job, worked out before the workgroup's first job starts.
#pragma once

#include "common/combine.h"
#include "gfx950/lds_ring.h"
#include "gfx950/mask.h"

namespace wavepair {

// The leading waves load K and the trailing ones V, each a quarter of every block's keys.
template <class Layout>
struct LoadShare {
  static constexpr int kKeys = Layout::kBlockN / kGroupWaves;

  DEVICE explicit LoadShare(u32 wave)
      : of_v(wave >= kGroupWaves), first_key(wave % kGroupWaves * kKeys) {}

  DEVICE Tensor tensor(const Params& params) const {
    return of_v ? Tensor(params.v) : Tensor(params.k);
  }

  bool of_v;
  int first_key;
};

template <class Config>
struct JobPlan {
  using Layout = typename Config::Layout;
  using Blocks = typename Config::Blocks;

  DEVICE static JobPlan of(const Params& params, const Job& job, u32 wave) {
    const Tile tile = locate_tile<Layout::kRowsPerWave>(params, job.tile);
    const WaveTile last_queries = wave_tile_of<Layout::kRowsPerWave>(params, tile, 0);
    const WaveTile rows = wave_tile_of<Layout::kRowsPerWave>(params, tile, wave);
    const Blocks blocks = Blocks::of_job(params, job, tile, last_queries);
    const LoadShare<Layout> share(wave);
    return {
        .iterations = last_queries.queries ? max(blocks.size(), kPrefetchBlocks + 1) : 0,
        .rows = rows,
        .q = {params.q, rows},
        .out = {params.out, rows},
        .loads = {params, share.tensor(params), tile.kv,
                  blocks.first_key(blocks.first) + share.first_key, blocks.end_key(tile)},
        .scales = {params, tile, rows, blocks.first},
        .partial = job.is_split ? u64(Partial<Layout>::at(params, job.partial, wave)) : 0,
        .own_blocks = blocks.of_wave(params, tile, rows),
        .mask = ScoreMask<Layout>(Mask(params, tile, rows)),
        .format = params.format,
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
  ScoreMask<Layout> mask;
  Format format;  // of q
};

}  // namespace wavepair
