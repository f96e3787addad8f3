// All that a wave needs to know of a job, worked out ahead of time.
#pragma once

#include "common/mask.h"
#include "gfx950/scales.h"

namespace wavepair {

// A tile's rows in q or out.
struct TileRows {
  DEVICE TileRows(const Tensor& tensor, const Tile& tile)
      : address(tensor.address(tile.batch, tile.head, tile.first_row)),
        stride(tensor.row_stride),
        count(tile.queries) {}

  DEVICE Window slab(int first_row) const {
    return Window(here(address + u64(u32(first_row)) * stride),
                  here(clamp(count - first_row, 0, kSlab) * stride));
  }

  u64 address;
  u32 stride;
  int count;
};

// The caller's descales. That of the scores must be positive, since masks are -inf.
struct Descales {
  DEVICE Descales(const Fp8Arguments& args, const Tile& tile) {
    const float q = args.q_descale.of(tile.sequence, tile.head);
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

// `Cursor` says where keys lie; see stream.h.
template <class Cursor>
struct Plan {
  DEVICE Plan(const Fp8Arguments& args, const Job& job)
      : Plan(args, job, locate_tile<kTileRows>(args, job.tile)) {}

  int queries;
  u32 is_split;
  u32 slot;
  Format format;
  Tile tile;
  Mask mask;
  BlockRange blocks;
  TileRows q;
  TileRows out;
  Cursor keys;
  Cursor values;
  BlockScales scales;
  Descales descales;

 private:
  DEVICE Plan(const Fp8Arguments& args, const Job& job, const Tile& tile)
      : queries(tile.queries),
        is_split(job.is_split),
        slot(job.slot),
        format(args.format),
        tile(tile),
        mask(tile, args.causal),
        blocks(blocks_of(args.schedule, job, mask.blocks_seen_by<kBlockKeys>(tile.queries - 1))),
        q(args.q, tile),
        out(args.out, tile),
        keys(args, args.k, tile, blocks.first * kBlockKeys, end_key()),
        values(args, args.v, tile, blocks.first * kBlockKeys, end_key()),
        scales(args, tile, blocks.first),
        descales(args, tile) {}

  DEVICE int end_key() const { return min(blocks.end * kBlockKeys, tile.keys); }
};

}  // namespace wavepair
