// Where a tile's queries and its sequence's keys lie, in batched and in packed tensors.
//
// A "strip" is one wave's queries: kRows consecutive ones of one head. A tile is kStrips strips
// that read the same keys. A KV head's strips are numbered back from the sequence's last query,
// taking its query heads in turn. With three of those, 48 rows to a strip and 200 queries:
//
//   queries   0-7    8-55    56-103   104-151   152-199
//   head 0    12     9       6        3         0
//   head 1    13     10      7        4         1          strips 0-7 are the first tile
//   head 2    14     11      8        5         2
//
// So grouped heads fill a tile with few queries, and leave it a short causal diagonal. The partly
// filled strips are the first queries, where a causal mask leaves the fewest keys.
#pragma once

#include "common/schedule.h"

namespace wavepair {

constexpr int kStrips = 8;

struct Tile {
  u32 batch;
  u32 sequence;  // the row of the page table
  u32 kv_head;
  u32 first_strip;
  u32 first_query_row;  // of the sequence, in q and out
  int queries;          // of the sequence
  u32 first_key_row;    // likewise, in k and v
  int keys;
};

struct Strip {
  u32 batch;
  u32 head;
  u32 first_row;    // in q and out
  int first_query;  // in its sequence
  int queries;      // 0 for a spare strip. If a tile's first is spare, all are
};

// The last sequence that starts at or before `number`.
template <class Start>
DEVICE u32 sequence_owning(u32 number, u32 sequences, Start start_of) {
  u32 low = 0;
  for (u32 high = sequences; high - low > 1;) {
    const u32 middle = (low + high) / 2;
    (start_of(middle) <= number ? low : high) = middle;
  }
  return low;
}

struct RowRange {
  u32 first;
  u32 count;
};

// Lengths come from device memory and are not trusted: they are clamped to the tensors.
DEVICE RowRange key_rows(const Params& args, u32 sequence) {
  if (!args.cu_seqlens_k) return {0, args.k.rows};
  const auto starts = (Constant<u32>*)args.cu_seqlens_k;
  const u32 first = args.paging.table ? 0 : min(starts[sequence], args.k.rows);
  return {first, min(starts[sequence + 1] - starts[sequence], args.k.rows - first)};
}

template <int kRows>
DEVICE Tile locate_tile(const Params& args, u32 number) {
  const TilePlace place = place_of(args, number);
  u32 sequence = place.batch, index = place.index;
  u32 q_begin = 0, q_end = args.q.rows;
  if (args.cu_seqlens_q) {
    // Each packed sequence is allowed the most padding that its strips and its last tile can need.
    // That leaves a few tiles spare, and the host needs no lengths to size the grid.
    const auto starts = (Constant<u32>*)args.cu_seqlens_q;
    const u32 group = args.heads_per_kv_head.value;
    const u32 padding = (kRows - 1) * group + (kStrips - 1) * kRows;
    const auto first_tile = [&](u32 s) {
      return (starts[s] * group + s * padding) / (kStrips * kRows);
    };
    sequence = sequence_owning(index, args.sequences, first_tile);
    q_begin = min(starts[sequence], q_end);
    q_end = clamp(starts[sequence + 1], q_begin, q_end);
    // A launch for the later sequences of a batch has spare tiles before its first.
    if (__builtin_sub_overflow(index, first_tile(sequence), &index)) q_end = q_begin;
  }
  const RowRange keys = key_rows(args, sequence);
  return {.batch = place.batch,
          .sequence = sequence,
          .kv_head = place.kv_head,
          .first_strip = index * kStrips,
          .first_query_row = q_begin,
          .queries = int(q_end - q_begin),
          .first_key_row = keys.first,
          .keys = int(keys.count)};
}

// The host keeps a grid below 2^32 threads, so the rows that are counted back here stay below 2^32.
template <int kRows>
DEVICE Strip strip_of(const Params& args, const Tile& tile, u32 index) {
  const FastDivmod& group = args.heads_per_kv_head;
  const u32 number = tile.first_strip + index;
  const u32 end_query = tile.queries - min<u32>(group.divide(number) * kRows, tile.queries);
  const u32 queries = min<u32>(end_query, kRows);
  return {.batch = tile.batch,
          .head = tile.kv_head * group.value + group.remainder(number),
          .first_row = tile.first_query_row + end_query - queries,
          .first_query = int(end_query - queries),
          .queries = int(queries)};
}

// A strip's rows in q or out.
struct StripRows {
  DEVICE StripRows(const Tensor& tensor, const Strip& strip)
      : address(tensor.address(strip.batch, strip.head, strip.first_row)),
        bytes(strip.queries * tensor.row_stride),
        stride(tensor.row_stride) {}

  DEVICE Window window() const { return Window(address, bytes); }

  u64 address;
  u32 bytes;
  u32 stride;
};

}  // namespace wavepair
