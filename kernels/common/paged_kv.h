// Finds a key's row of K or V through a page table.
#pragma once

#include "common/seqlen.h"
#include "isa/math.h"
#include "isa/memory.h"

namespace wavepair {

// Pages may lie anywhere in 64 bits, so no buffer resource covers them and turns a load past the
// end into zeros. Such loads are pointed here. It is as long as the longest row of any variant.
__attribute__((constant)) const u32x4 kZeroRow[32] = {};

// The first `keys` keys of one head of one sequence.
struct PagedSequence {
  DEVICE PagedSequence(const Params& params, const Tensor& tensor, const KvSequence& kv, int keys)
      : table(params.paging.table + kv.sequence * params.paging.table_stride),
        head(tensor.address(kv.sequence, kv.kv_head, 0)),
        table_bytes(4 * params.paging.page_size.divide(keys + params.paging.page_size.value - 1)),
        keys(keys) {}

  DEVICE BufferResource page_table() const { return {table, table_bytes}; }

  u64 table;
  u64 head;  // the address of its first row in page 0
  u32 table_bytes;
  int keys;
};

// The host keeps a page's size and row stride below 2^24, and its bytes and stride below 2^32.
class PagePool {
 public:
  DEVICE PagePool(const Params& params, const Tensor& tensor)
      : page_size_(params.paging.page_size),
        last_page_(params.paging.pages - 1),
        page_stride_(tensor.page_stride),
        row_stride_(tensor.row_stride) {}

  // The key's place in its sequence's page table.
  DEVICE u32 entry(u32 key) const { return page_size_.divide(key); }

  // (key % page_size) * row_stride
  DEVICE u32 byte_in_page(u32 key, u32 entry) const {
    return mul_u24(key + mul_u24(entry, -page_size_.value), row_stride_);
  }

  // The table is not trusted: its entries are clamped to the pool.
  DEVICE u64 row(const PagedSequence& sequence, u32 page, u32 byte_in_page) const {
    return sequence.head + byte_in_page + u64(min(page, last_page_)) * page_stride_;
  }

  DEVICE u64 row_or_zeros(const PagedSequence& sequence, u32 page, u32 key) const {
    const u64 in_pool = row(sequence, page, byte_in_page(key, entry(key)));
    return int(key) < sequence.keys ? in_pool : u64(&kZeroRow);
  }

 private:
  FastDivmod page_size_;
  u32 last_page_;
  u32 page_stride_;
  u32 row_stride_;
};

}  // namespace wavepair
