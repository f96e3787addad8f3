// How a wave loads rows of K or V into registers: from consecutive rows, or through a page table.
//
// Both loaders take the same 16 rows of each block, and give zeros for rows past the end, so memory
// that belongs to no sequence never reaches a result.
#pragma once

#include "common/paged_kv.h"
#include "gfx942/layout.h"

namespace wavepair {

constexpr int kRowsPerLoad = 16;

// A lane loads four chunks of 8 channels for a block. Chunk i is in row `row + i * row_step`, at
// `byte + i * byte_step`. The steps are wave-uniform, and row_step is 0 or 1. The lanes of a quad
// have the same `row`.
struct ChunkPattern {
  u32 row;
  u32 byte;
  u32 row_step;
  u32 byte_step;
};

// The keys to load: kRowsPerLoad from `first`, then from first + stride, and so on up to `end`.
struct KeyRuns {
  int first;
  int stride;
  int end;
};

template <class Chunk>
class ContiguousKv {
 public:
  static constexpr bool kPaged = false;

  DEVICE ContiguousKv(const Params&, const Tensor& tensor, const KvSequence& kv,
                      const ChunkPattern& pattern, const KeyRuns& keys)
      : address_(kv.address(tensor, keys.first)),
        rows_left_(keys.end - keys.first),
        key_stride_(keys.stride),
        row_stride_(tensor.row_stride),
        chunk_stride_(pattern.row_step * row_stride_ + pattern.byte_step),
        offset_(pattern.row * row_stride_ + pattern.byte) {}

  DEVICE void load_next(Chunk (&chunks)[4]) {
    const BufferResource rows(address_, scalar_clamp(rows_left_, 0, kRowsPerLoad) * row_stride_);
    pin_vgpr(offset_);  // or all four offsets would hold registers through the loop
    UNROLL for (int i = 0; i < 4; ++i) chunks[i] = rows.load<Chunk>(offset_ + i * chunk_stride_);
    address_ += u64(key_stride_) * row_stride_;
    rows_left_ -= key_stride_;
  }

 private:
  u64 address_;
  int rows_left_;
  int key_stride_;
  u32 row_stride_;
  u32 chunk_stride_;
  u32 offset_;
};

// Lane i of each quad finds the row of chunk i, and broadcasts it to the other three.
template <class Chunk>
class PagedKv {
 public:
  static constexpr bool kPaged = true;

  DEVICE PagedKv(const Params& params, const Tensor& tensor, const KvSequence& kv,
                 const ChunkPattern& pattern, const KeyRuns& keys)
      : pool_(params, tensor),
        sequence_(params, tensor, kv, keys.end),
        key_stride_(keys.stride),
        byte_(pattern.byte),
        byte_step_(pattern.byte_step),
        key_(keys.first + pattern.row + lane_id() % 4 * pattern.row_step) {
    look_up_page();
  }

  DEVICE void load_next(Chunk (&chunks)[4]) {
    const u64 row = pool_.row_or_zeros(sequence_, page_, key_);
    key_ += key_stride_;
    look_up_page();  // a block ahead, so that no load waits for two trips to memory
    pin_vgpr(byte_);
    chunks[0] = load<0>(row);
    chunks[1] = load<1>(row);
    chunks[2] = load<2>(row);
    chunks[3] = load<3>(row);
  }

 private:
  DEVICE void look_up_page() { page_ = sequence_.page_table().load<u32>(4 * pool_.entry(key_)); }

  template <int kIndex>
  DEVICE Chunk load(u64 row) const {
    return *(const Global<Chunk>*)(quad_broadcast<kIndex>(row) + (byte_ + kIndex * byte_step_));
  }

  PagePool pool_;
  PagedSequence sequence_;
  int key_stride_;
  u32 byte_;
  u32 byte_step_;
  u32 key_;
  u32 page_;
};

}  // namespace wavepair
