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

// A sequence's count of keys, as the caller gave it. Batched calls give none.
DEVICE u32 given_keys(const Params& params, u32 sequence) {
  if (params.seqused_k) return max(((Constant<int>*)params.seqused_k)[sequence], 0);
  const auto cu_seqlens = (Constant<u32>*)params.cu_seqlens_k + sequence;
  return params.cu_seqlens_k ? cu_seqlens[1] - cu_seqlens[0] : ~0u;
}

// One head's keys of one sequence.
struct KvSequence {
  u32 sequence;  // also its batch in k and v, and its row of the page table
  u32 kv_head;
  u32 first_row;  // in k and v; 0 unless they are packed
  int seqlen_k;

  DEVICE static KvSequence of(const Params& params, u32 sequence, u32 kv_head) {
    const bool packed = params.cu_seqlens_k && !params.paging.table;
    const u32 first =
        packed ? min(((Constant<u32>*)params.cu_seqlens_k)[sequence], params.k.rows) : 0;
    return {sequence, kv_head, first,
            int(min(given_keys(params, sequence), params.k.rows - first))};
  }

  // Packed tensors have a batch stride of 0.
  DEVICE u64 address(const Tensor& tensor, int key) const {
    return tensor.address(sequence, kv_head, first_row + key);
  }
};

}  // namespace wavepair
