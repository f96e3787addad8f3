// How a wave loads rows of K or V into registers: from consecutive rows, from listed blocks, or
// through a page table.
//
// All take the same 16 rows of each block, and give zeros for rows past the end, so memory
// that belongs to no sequence never reaches a result.
#pragma once

#include "common/block_list.h"
#include "common/paged_kv.h"
#include "gfx942/layout.h"

namespace wavepair {

constexpr int kRowsPerLoad = 16;

// A lane loads four chunks for a block. Chunk i is in row `row + i * row_step`, at `byte + i *
// byte_step`, and the last two a further `gap` on. The steps are wave-uniform, and row_step is 0 or
// 1. The lanes of a quad have the same `row`.
struct ChunkPattern {
  u32 row;
  u32 byte;
  u32 row_step;
  u32 byte_step;
  u32 gap = 0;

  DEVICE ChunkPattern after(u32 bytes) const {
    return {row, byte + bytes, row_step, byte_step, gap};
  }
  DEVICE u32 byte_of(int i) const { return byte + i * byte_step + i / 2 * gap; }
};

// A head may have fewer channels than the kernel. Chunks past its end then repeat its last one,
// which meets zeros in Q, or makes outputs that are not stored.
template <class Chunk>
DEVICE u32 last_chunk(const Tensor& tensor) {
  return tensor.row_bytes - sizeof(Chunk);
}

// A lane's chunks in runs of kRowsPerLoad consecutive rows.
template <class QK>
class RowRuns {
  using Chunk = typename QK::Chunk;

 public:
  DEVICE RowRuns(const Tensor& tensor, const ChunkPattern& pattern)
      : row_stride(tensor.row_stride) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 byte = min(pattern.byte_of(i), last_chunk<Chunk>(tensor));
      pin_vgpr(offsets_[i] = (pattern.row + i * pattern.row_step) * row_stride + byte);
    }
  }

  DEVICE void load(u64 address, int rows_left, Chunk (&chunks)[4]) {
    const BufferResource rows(address, scalar_clamp(rows_left, 0, kRowsPerLoad) * row_stride);
    UNROLL for (int i = 0; i < 4; ++i) chunks[i] = rows.load<Chunk>(offsets_[i]);
  }

  u32 row_stride;

 private:
  u32 offsets_[4];
};

// Each loader starts at `key` of the first of `blocks`, and takes the same keys of the others.
template <class QK, int kBlockN>
class ContiguousKv {
  using Chunk = typename QK::Chunk;

 public:
  static constexpr bool kPaged = false;
  using Blocks = BlockRange<kBlockN>;

  DEVICE ContiguousKv(const Params&, const Tensor& tensor, const KvSequence& kv,
                      const Blocks& blocks, const ChunkPattern& pattern, int key)
      : runs_(tensor, pattern),
        address_(kv.address(tensor, blocks.first_key(blocks.first) + key)),
        rows_left_(blocks.end_key(kv) - blocks.first_key(blocks.first) - key) {}

  DEVICE void load_next(Chunk (&chunks)[4]) {
    runs_.load(address_, rows_left_, chunks);
    address_ += u64(kBlockN) * runs_.row_stride;
    rows_left_ -= kBlockN;
  }

 private:
  RowRuns<QK> runs_;
  u64 address_;
  int rows_left_;
};

// After its list it repeats the last block, which nobody reads.
template <class QK, int kBlockN>
class ListedKv {
  using Chunk = typename QK::Chunk;

 public:
  static constexpr bool kPaged = false;
  using Blocks = BlockList<kBlockN>;

  DEVICE ListedKv(const Params&, const Tensor& tensor, const KvSequence& kv, const Blocks& blocks,
                  const ChunkPattern& pattern, int key)
      : runs_(tensor, pattern),
        entries_((Constant<u32>*)blocks.entries),
        last_place_(blocks.end - 1),
        address_(kv.address(tensor, key)),
        rows_(kv.seqlen_k - key),
        block_(entries_[0]) {}

  DEVICE void load_next(Chunk (&chunks)[4]) {
    const u32 row = block_ * kBlockN;
    runs_.load(address_ + u64(row) * runs_.row_stride, rows_ - row, chunks);
    place_ = min(place_ + 1, last_place_);
    block_ = entries_[place_];  // a block ahead, so that no load waits for two trips to memory
  }

 private:
  RowRuns<QK> runs_;
  Constant<u32>* entries_;
  u32 last_place_;
  u64 address_;
  int rows_;
  u32 block_;
  u32 place_ = 0;
};

// Lane i of each quad finds the row of chunk i, and broadcasts it to the other three.
template <class QK, int kBlockN>
class PagedKv {
  using Chunk = typename QK::Chunk;
  static_assert(sizeof(Chunk) >= 8, "it leaves out a pattern's gap, which smaller chunks have");

 public:
  static constexpr bool kPaged = true;
  using Blocks = BlockRange<kBlockN>;

  DEVICE PagedKv(const Params& params, const Tensor& tensor, const KvSequence& kv,
                 const Blocks& blocks, const ChunkPattern& pattern, int key)
      : pool_(params, tensor),
        sequence_(params, tensor, kv, blocks.end_key(kv)),
        byte_(pattern.byte),
        byte_step_(pattern.byte_step),
        last_byte_(is_16bit(QK::kFormat) ? last_chunk<Chunk>(tensor) : ~0u),
        key_(blocks.first_key(blocks.first) + key + pattern.row +
             lane_id() % 4 * pattern.row_step) {
    look_up_page();
  }

  DEVICE void load_next(Chunk (&chunks)[4]) {
    const u64 row = pool_.row_or_zeros(sequence_, page_, key_);
    key_ += kBlockN;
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
    return *(const Global<Chunk>*)(quad_broadcast<kIndex>(row) +
                                   min(byte_ + kIndex * byte_step_, last_byte_));
  }

  PagePool pool_;
  PagedSequence sequence_;
  u32 byte_;
  u32 byte_step_;
  u32 last_byte_;
  u32 key_;
  u32 page_;
};

}  // namespace wavepair
