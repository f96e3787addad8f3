// The one argument of every kernel. The build copies its layout into the manifest, from which the
// host packs it by field name. A field that the host does not set is 0.
#pragma once

#include "isa/types.h"

namespace wavepair {

// Division by a run-time constant. The chip has no integer divide, so the host supplies a
// reciprocal.
struct FastDivmod {
  u32 value;
  u32 multiplier;  // ceil(2^(31 + shift) / value)
  u32 shift;       // ceil(log2(value))

  // Exact for n < 2^31.
  DEVICE u32 divide(u32 n) const { return u32(u64(2 * n) * multiplier >> 32) >> shift; }
  DEVICE u32 remainder(u32 n) const { return n - divide(n) * value; }
};

// [batch, row, head, channel], with strides in bytes and the channels contiguous. Packed sequences
// are one batch.
struct Tensor {
  u64 base;
  u64 batch_stride;
  u64 head_stride;
  u32 row_stride;
  u32 rows;         // paged: the most that a row of the page table can hold
  u32 row_bytes;    // of its channels, which in 16 bits may be fewer than the kernel's
  u32 page_stride;  // paged: rows are counted within a page, and a shared pool has no batch stride

  DEVICE u64 address(u32 batch, u32 head, u32 row) const {
    return base + batch * batch_stride + head * head_stride + u64(row) * row_stride;
  }
};

// How workgroups map to tiles of queries.
struct Schedule {
  u32 first_split_tile;
  FastDivmod split_tiles;  // each is shared by `kv_splits` jobs; the others have one
  FastDivmod kv_splits;
  FastDivmod xcds;
  FastDivmod section_heads;  // KV heads whose tiles are interleaved, longest first
  FastDivmod section_tiles;  // the tiles of those heads
  u32 equal_tiles;           // nonzero if all tiles cost the same
};

struct Paging {
  u64 table;         // int32 [sequence, page]
  u64 table_stride;  // bytes
  FastDivmod page_size;
  u32 pages;
};

// The keys that a query sees on each side of its diagonal. 2^30 is all of them.
struct Window {
  int left;
  int right;
};

// A `key_mask` becomes a table of one-row pages that lists the keys seen; see key_mask.h.
struct KeyMask {
  u64 base;  // bool [sequence, position]
  u64 stride;
  u64 ranks;  // int32 [sequence, positions + 1]: the keys seen before each. 0 without a window
  u32 positions;
};

// The work of a sparse call; see block_list.h.
struct BlockLists {
  u64 jobs;
  u64 blocks;
  u64 scales;
  u64 hidden;
};

// kFp8 is the chip's own e4m3.
enum class Format : u32 { kBf16, kFp16, kFp8, kInt8, kMxfp6, kMxfp4 };

constexpr bool is_16bit(Format format) { return format <= Format::kFp16; }
constexpr bool is_microscaled(Format format) { return format >= Format::kMxfp6; }

// Calls `visit` with a value of the 16-bit type that goes with the format: bf16 for FP8.
template <class Visit>
DEVICE void with_half_type(Format format, Visit visit) {
  format == Format::kFp16 ? visit(_Float16()) : visit(__bf16());
}

// The caller's factor for an FP8 tensor: fp32 [sequence, head], with strides in bytes.
struct Descale {
  u64 base;  // or 0 for a factor of 1
  u32 sequence_stride;
  u32 head_stride;

  DEVICE float of(u32 sequence, u32 head) const {
    return base ? *(Constant<float>*)(base + (sequence * sequence_stride + head * head_stride)) : 1;
  }
};

struct Params {
  Tensor q, k, v, out;
  u64 lse;           // fp32 [batch, head, row], contiguous; or 0
  u64 partials;      // the workspace of split tiles
  u64 cu_seqlens_q;  // int32 [sequences + 1]; or 0 if each batch is one sequence
  u64 cu_seqlens_k;
  u64 seqused_k;  // int32 [sequences]; or 0
  u64 sinks;      // fp32 [head], as logits; or 0
  Paging paging;
  Schedule schedule;
  FastDivmod kv_heads;
  FastDivmod heads_per_kv_head;
  u32 sequences;
  Window window;
  float softcap;     // over the softmax scale, so in the units of q . k; or 0
  float scale_log2;  // the softmax scale times log2(e); positive

  // A pass may convert k and v. Attention is then given its results as k and v. What no pass
  // writes has a base of 0.
  Tensor k_converted, v_converted;
  Tensor scales;     // a row is a word for one block of keys
  Tensor smoothing;  // three 16-bit rows for each sequence and head; see quant/scales.h
  Descale q_descale, k_descale, v_descale;
  Format format;     // of q. The output is fp16 if q is, and otherwise bf16
  Format kv_format;  // as the caller gave them
  u32 rotates;       // Q and K are balanced and rotated
  u32 removes_mean;  // from K

  KeyMask key_mask;
  BlockLists lists;

  // For persistent kernels.
  u32 jobs;
  u32 workgroups;  // in the grid
  u32 rounds;      // jobs / workgroups, rounded up
};

}  // namespace wavepair
