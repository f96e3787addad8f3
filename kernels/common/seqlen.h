// Sequence lengths. They come from device memory and are not trusted: each is clamped to its
// tensor.
#pragma once

#include "common/params.h"
#include "isa/hints.h"

namespace wavepair {

// Binary search for the last sequence s with start_of(s) <= number.
template <class Start>
DEVICE u32 find_sequence(u32 number, u32 sequences, Start start_of) {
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

// A sequence's rows in q and out.
DEVICE RowRange query_rows(const Params& params, u32 sequence) {
  if (!params.cu_seqlens_q) return {0, params.q.rows};
  const auto cu_seqlens = (Constant<u32>*)params.cu_seqlens_q;
  const u32 first = min(cu_seqlens[sequence], params.q.rows);
  return {first, scalar_clamp(cu_seqlens[sequence + 1], first, params.q.rows) - first};
}

// One head's keys of one sequence.
struct KvSequence {
  u32 sequence;  // also its batch in k and v, and its row of the page table
  u32 kv_head;
  u32 first_row;  // in k and v; 0 unless they are packed
  int seqlen_k;

  DEVICE static KvSequence of(const Params& params, u32 sequence, u32 kv_head) {
    if (!params.cu_seqlens_k) return {sequence, kv_head, 0, int(params.k.rows)};
    const auto cu_seqlens = (Constant<u32>*)params.cu_seqlens_k;
    const u32 first = params.paging.table ? 0 : min(cu_seqlens[sequence], params.k.rows);
    const u32 length = min(cu_seqlens[sequence + 1] - cu_seqlens[sequence], params.k.rows - first);
    return {sequence, kv_head, first, int(length)};
  }

  // Packed tensors have a batch stride of 0.
  DEVICE u64 address(const Tensor& tensor, int key) const {
    return tensor.address(sequence, kv_head, first_row + key);
  }
};

}  // namespace wavepair
