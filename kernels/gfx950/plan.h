// All that a wave needs to know of a job, worked out ahead of time.
#pragma once

#include "gfx950/ring.h"
#include "gfx950/scales.h"
#include "gfx950/sweep.h"

namespace wavepair {

// The caller's descales. That of the scores must be positive, since masks are -inf.
struct Descales {
  DEVICE Descales(const Params& args, const Tile& tile, const Strip& strip) {
    const float q = args.q_descale.of(tile.sequence, strip.head);
    const float k = args.k_descale.of(tile.sequence, tile.kv_head);
    values = args.v_descale.of(tile.sequence, tile.kv_head);
    scores = maximum(__builtin_fabsf(q * k), 0x1p-64f);
    scale_log2 = args.scale_log2 * scores;
    negates_scores = q * k < 0;
  }

  float scores;
  float scale_log2;  // the softmax's, times `scores`
  float values;
  u32 negates_scores;
};

// The leading waves copy K and the trailing ones V, a slab of each block's keys to a wave.
struct CopyShare {
  DEVICE explicit CopyShare(u32 wave)
      : of_values(wave >= kGroupWaves), first_key(wave % kGroupWaves * kSlab) {}

  DEVICE Tensor tensor(const Params& args) const {
    return of_values ? Tensor(args.v) : Tensor(args.k);
  }

  bool of_values;
  int first_key;
};

// `Cursor` says where keys lie; see stream.h.
template <class Cursor>
struct Plan {
  DEVICE static Plan of(const Params& args, const Job& job, u32 wave) {
    const Tile tile = locate_tile<kStripRows>(args, job.tile);
    const Strip last_queries = strip_of<kStripRows>(args, tile, 0);
    const Strip strip = strip_of<kStripRows>(args, tile, wave);
    const BlockRange blocks =
        blocks_of(args.schedule, job, blocks_seen<kBlockKeys>(tile, last_queries, args.causal));
    const CopyShare share(wave);
    return {
        .steps = last_queries.queries ? max(blocks.end - blocks.first, kStepsAhead + 1) : 0,
        .strip = strip,
        .q = {args.q, strip},
        .out = {args.out, strip},
        .copies = {args, share.tensor(args), tile, blocks.first * kBlockKeys + share.first_key,
                   min(blocks.end * kBlockKeys, tile.keys)},
        .scales = {args, tile, blocks.first},
        .mean_key = args.means.address(tile.sequence, tile.kv_head, 0),
        .partial = job.is_split ? u64(Partial<kStripRows>::at(args, job.slot, wave)) : 0,
        .descales = {args, tile, strip},
        .sweep = {tile, strip, bool(args.causal), blocks},
        .format = args.format,
    };
  }

  // The stream knows only the next job, so a short one is padded with idle steps. 0 if it is spare.
  int steps;
  Strip strip;
  StripRows q;
  StripRows out;
  Cursor copies;
  BlockScales scales;
  u64 mean_key;
  u64 partial;  // or 0, if the tile is whole
  Descales descales;
  Sweep sweep;
  Format format;
};

}  // namespace wavepair
