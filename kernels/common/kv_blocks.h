// Block iteration: which blocks of keys a job takes, and which of them each wave multiplies.
#pragma once

#include "common/mask.h"

namespace wavepair {

// Blocks first <= block < end, of kBlockN keys. Never empty: a block of masked keys does no harm.
template <int kBlockN>
struct BlockRange {
  int first;
  int end;

  // `last_queries` is the tile's first wave tile, which sees the most keys.
  DEVICE static BlockRange of_job(const Params& params, const Job& job, const Tile& tile,
                                  const WaveTile& last_queries) {
    const FastDivmod& splits = params.schedule.kv_splits;
    const int blocks = seen_by(params, tile, last_queries);
    const int share = job.is_split ? splits.divide(blocks + splits.value - 1) : blocks;
    const int first = job.kv_split * share;
    return {first, max(first + 1, min(first + share, blocks))};
  }

  // Under a causal mask a wave stops at its own diagonal, before the job ends.
  DEVICE BlockRange of_wave(const Params& params, const Tile& tile, const WaveTile& rows) const {
    return {first, max(min(seen_by(params, tile, rows), end), first + 1)};
  }

  // The count of blocks in which any of these queries sees a key.
  DEVICE static int seen_by(const Params& params, const Tile& tile, const WaveTile& rows) {
    const int keys = rows.queries ? Mask(params, tile, rows).keys_seen_by(rows.queries - 1) : 0;
    return u32(max(keys, 0) + kBlockN - 1) / kBlockN;
  }

  DEVICE int size() const { return end - first; }
  DEVICE static int first_key(int block) { return block * kBlockN; }

  // Loaders read no key at or after this one.
  DEVICE int end_key(const Tile& tile) const { return min(first_key(end), tile.kv.seqlen_k); }
};

}  // namespace wavepair
