// Dense attention: a job takes the range of blocks in which any of its queries sees a key.
#pragma once

#include "common/mask.h"

namespace wavepair {

// One wave's part in a job.
template <class Blocks>
struct Assignment {
  Job job;
  Tile tile;
  bool is_empty;  // for every wave
  WaveTile rows;
  Mask mask;
  Blocks blocks;      // that the workgroup loads
  Blocks own_blocks;  // that this wave multiplies
};

// Blocks first <= block < end, of kBlockN keys. Never empty: a block of masked keys does no harm.
template <int kBlockN>
struct BlockRange {
  static constexpr bool kListed = false;

  int first;
  int end;

  template <int kRows>
  DEVICE static Assignment<BlockRange> assign(const Params& params, u32 number, u32 wave) {
    const Job job = job_of(params.schedule, number);
    const Tile tile = locate_tile<kRows>(params, job.tile);
    const WaveTile latest = wave_tile_of<kRows>(params, tile, 0);
    const WaveTile earliest = wave_tile_of<kRows>(params, tile, kWaves - 1);
    const WaveTile rows = wave_tile_of<kRows>(params, tile, wave);
    const Mask mask(params, tile, rows);

    BlockRange all = {first_seen(Mask(params, tile, earliest)),
                      end_seen(Mask(params, tile, latest), latest)};
    if (job.is_split) all = all.share(job.kv_split, params.schedule.kv_splits);
    all.end = max(all.end, all.first + 1);
    const int first = min(max(first_seen(mask), all.first), all.end - 1);
    const int end = max(min(end_seen(mask, rows), all.end), first + 1);
    return {job, tile, latest.queries == 0, rows, mask, all, {first, end}};
  }

  DEVICE int size() const { return end - first; }
  DEVICE static int first_key(int block) { return block * kBlockN; }

  // Loaders read no key at or after this one.
  DEVICE int end_key(const KvSequence& kv) const { return min(first_key(end), kv.seqlen_k); }

 private:
  DEVICE static int first_seen(const Mask& mask) {
    return u32(max(mask.seen_by(0).first, 0)) / kBlockN;
  }

  DEVICE static int end_seen(const Mask& mask, const WaveTile& rows) {
    const int keys = rows.queries ? mask.seen_by(rows.queries - 1).end : 0;
    return u32(max(keys, 0) + kBlockN - 1) / kBlockN;
  }

  DEVICE BlockRange share(u32 kv_split, const FastDivmod& splits) const {
    const int each = splits.divide(max(size(), 0) + splits.value - 1);
    const int start = first + kv_split * each;
    return {start, min(start + each, end)};
  }
};

}  // namespace wavepair
