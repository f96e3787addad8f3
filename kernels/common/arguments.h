// The one argument of every attention kernel. backend/wavepair/paths/hip/arguments.py mirrors it,
// and a test compares the two layouts field by field.
#pragma once

#include "common/hardware.h"

namespace wavepair {

// The chip has no integer divide, so the host supplies a reciprocal.
struct Divisor {
  u32 value;
  u32 multiplier;  // ceil(2^(31 + shift) / value)
  u32 shift;       // ceil(log2(value))

  // Exact for n < 2^31.
  DEVICE u32 divide(u32 n) const { return u32(u64(2 * n) * multiplier >> 32) >> shift; }
  DEVICE u32 remainder(u32 n) const { return n - divide(n) * value; }
};

// [batch, row, head, channel], with strides in bytes and the channels contiguous. Packed sequences
// are one batch. In a paged tensor, a batch is a page.
struct Tensor {
  u64 base;
  u64 batch_stride;
  u64 head_stride;
  u32 row_stride;
  u32 rows;  // paged: the most that a row of the page table can hold

  DEVICE u64 address(u32 batch, u32 head, u32 row) const {
    return base + batch * batch_stride + head * head_stride + u64(row) * row_stride;
  }
};

// How workgroups map to tiles of queries; see schedule.h.
struct Schedule {
  u32 first_split_tile;
  Divisor split_tiles;  // each is shared by `parts` workgroups; the others have one
  Divisor parts;
  Divisor xcds;
  Divisor section_heads;  // KV heads whose tiles are interleaved, longest first
  Divisor section_tiles;  // the tiles of those heads
  u32 equal_tiles;        // nonzero if all tiles cost the same
};

struct Paging {
  u64 table;         // int32 [sequence, page]
  u64 table_stride;  // bytes
  Divisor page_size;
  u32 pages;
};

struct Arguments {
  Tensor q, k, v, out;
  u64 lse;           // fp32 [batch, head, row], contiguous; or 0
  u64 partials;      // the workspace of split tiles; see results.h
  u64 cu_seqlens_q;  // int32 [sequences + 1]; or 0 if each batch is one sequence
  u64 cu_seqlens_k;
  Paging paging;
  Schedule schedule;
  Divisor kv_heads;
  Divisor heads_per_kv_head;
  u32 sequences;
  u32 causal;
  float scale_log2;  // the softmax scale times log2(e); positive
};

}  // namespace wavepair
