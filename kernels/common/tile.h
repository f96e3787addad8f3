// Where a tile's queries lie, in batched and in packed tensors.
//
// A wave tile is one wave's queries: kRows consecutive ones of one head. A tile is kWaves of those
// that read the same keys. A KV head's wave tiles are numbered back from the sequence's last query,
// taking its query heads in turn. With three query heads, kRows = 48 and 200 queries:
//
//   queries   0-7    8-55    56-103   104-151   152-199
//   head 0    12     9       6        3         0
//   head 1    13     10      7        4         1          wave tiles 0-7 are the first tile
//   head 2    14     11      8        5         2
//
// So grouped heads fill a tile with few queries (GQA packing), and leave it a short causal
// diagonal. The partly filled wave tiles are the first queries, which see the fewest keys.
#pragma once

#include "common/seqlen.h"
#include "common/tile_scheduler.h"
#include "isa/memory.h"
#include "isa/wave.h"

namespace wavepair {

// The wave pair: a workgroup is two groups of waves, and waves w and w + 4 share a SIMD.
constexpr int kGroupWaves = 4;
constexpr int kWaves = 2 * kGroupWaves;
constexpr int kThreads = kWaves * kLanes;

struct Tile {
  u32 batch;  // in q and out; 0 if they are packed
  u32 first_wave_tile;
  u32 first_row;  // of the sequence, in q and out
  int seqlen_q;
  KvSequence kv;
};

struct WaveTile {
  u32 batch;
  u32 head;
  u32 first_row;    // in q and out
  int first_query;  // in its sequence
  int queries;      // 0 if it is padding. If a tile's first is, all are
};

template <int kRows>
DEVICE Tile locate_tile(const Params& params, u32 number) {
  const TileCoord coord = coord_of(params, number);
  u32 sequence = coord.batch, index = coord.index;
  bool exists = true;
  if (params.cu_seqlens_q) {
    // Each packed sequence is allowed the most padding that its wave tiles and its last tile can
    // need. That leaves a few tiles empty, but the host needs no lengths to size the grid.
    const auto cu_seqlens = (Constant<u32>*)params.cu_seqlens_q;
    const u32 group = params.heads_per_kv_head.value;
    const u32 padding = (kRows - 1) * group + (kWaves - 1) * kRows;
    const auto first_tile = [&](u32 s) {
      return (cu_seqlens[s] * group + s * padding) / (kWaves * kRows);
    };
    sequence = find_sequence(index, params.sequences, first_tile);

    // If cu_seqlens does not start at 0, the tiles before the first sequence are empty.
    exists = !__builtin_sub_overflow(index, first_tile(sequence), &index);
  }
  const RowRange rows = query_rows(params, sequence);
  return {.batch = coord.batch,
          .first_wave_tile = index * kWaves,
          .first_row = rows.first,
          .seqlen_q = exists ? int(rows.count) : 0,
          .kv = KvSequence::of(params, sequence, coord.kv_head)};
}

// The host keeps a grid below 2^32 threads, so the rows that are counted back here stay below 2^32.
template <int kRows>
DEVICE WaveTile wave_tile_of(const Params& params, const Tile& tile, u32 wave) {
  const FastDivmod& group = params.heads_per_kv_head;
  const u32 number = tile.first_wave_tile + wave;
  const u32 end_query = tile.seqlen_q - min<u32>(group.divide(number) * kRows, tile.seqlen_q);
  const u32 queries = min<u32>(end_query, kRows);
  return {.batch = tile.batch,
          .head = tile.kv.kv_head * group.value + group.remainder(number),
          .first_row = tile.first_row + end_query - queries,
          .first_query = int(end_query - queries),
          .queries = int(queries)};
}

// A wave tile's rows in q or out.
struct WaveRows {
  DEVICE WaveRows(const Tensor& tensor, const WaveTile& tile)
      : address(tensor.address(tile.batch, tile.head, tile.first_row)),
        bytes(tile.queries * tensor.row_stride),
        stride(tensor.row_stride) {}

  DEVICE BufferResource buffer() const { return {address, bytes}; }

  u64 address;
  u32 bytes;
  u32 stride;
};

}  // namespace wavepair
