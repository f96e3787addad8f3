// Where a tile's queries and its sequence's keys lie, in batched and in packed tensors.
#pragma once

#include "common/schedule.h"

namespace wavepair {

struct Tile {
  u32 batch;
  u32 sequence;  // the row of the page table
  u32 head;
  u32 kv_head;
  u32 first_row;    // of the tile, in q and out
  int first_query;  // of the tile, in its sequence
  int queries;      // in the tile; 0 or less for a spare tile
  int sequence_queries;
  u32 first_key_row;  // of the sequence, in k and v
  int keys;
};

// Packed sequence s owns the tiles from cu_seqlens_q[s] / kRows + s on. That leaves it at most one
// spare tile, and the host needs no lengths to size the grid.
template <int kRows>
DEVICE u32 first_tile_of(Constant<u32>* starts, u32 sequence) {
  return starts[sequence] / kRows + sequence;
}

template <int kRows>
DEVICE u32 sequence_owning(Constant<u32>* starts, u32 sequences, u32 tile_index) {
  u32 low = 0;
  for (u32 high = sequences; high - low > 1;) {
    const u32 middle = (low + high) / 2;
    (first_tile_of<kRows>(starts, middle) <= tile_index ? low : high) = middle;
  }
  return low;
}

struct RowRange {
  u32 first;
  u32 count;
};

// Lengths come from device memory and are not trusted: they are clamped to the tensors.
DEVICE RowRange key_rows(const Arguments& args, u32 sequence) {
  if (!args.cu_seqlens_k) return {0, args.k.rows};
  const auto starts = (Constant<u32>*)args.cu_seqlens_k;
  const u32 first = args.paging.table ? 0 : min(starts[sequence], args.k.rows);
  return {first, min(starts[sequence + 1] - starts[sequence], args.k.rows - first)};
}

template <int kRows>
DEVICE Tile locate_tile(const Arguments& args, u32 number) {
  const TilePlace place = place_of(args, number);
  u32 sequence = place.batch, index = place.index;
  u32 q_begin = 0, q_end = args.q.rows;
  if (args.cu_seqlens_q) {
    const auto q_starts = (Constant<u32>*)args.cu_seqlens_q;
    sequence = sequence_owning<kRows>(q_starts, args.sequences, index);
    index = min(index - first_tile_of<kRows>(q_starts, sequence), q_end / kRows + 1);
    q_begin = min(q_starts[sequence], q_end);
    q_end = clamp(q_starts[sequence + 1], q_begin, q_end);
  }
  const RowRange keys = key_rows(args, sequence);
  // The partly filled tile is a sequence's first, where a causal mask leaves it the fewest keys.
  const int sequence_queries = q_end - q_begin, end_query = sequence_queries - index * kRows;
  const int first_query = max(end_query - kRows, 0);
  return {.batch = place.batch,
          .sequence = sequence,
          .head = place.head,
          .kv_head = args.heads_per_kv_head.divide(place.head),
          .first_row = q_begin + first_query,
          .first_query = first_query,
          .queries = end_query - first_query,
          .sequence_queries = sequence_queries,
          .first_key_row = keys.first,
          .keys = int(keys.count)};
}

// `count` of a tile's rows in q or out, from its row `first` on; the window ends with the tile.
DEVICE Window rows_of(const Tensor& tensor, const Tile& tile, int first, int count) {
  return Window(tensor.address(tile.batch, tile.head, tile.first_row + first),
                clamp(tile.queries - first, 0, count) * tensor.row_stride);
}

}  // namespace wavepair
