// Finds a key's row of K or V through a page table.
#pragma once

#include "common/tile.h"

namespace wavepair {

// Pages may lie anywhere in 64 bits, so their loads have no window to give zeros. They read this.
__attribute__((constant)) const u32x4 kZeroRow[24] = {};

// One head's first `keys` keys, of one sequence.
struct PagedSequence {
  DEVICE PagedSequence(const Params& args, const Tensor& tensor, const Tile& tile, int keys)
      : table(args.paging.table + tile.sequence * args.paging.table_stride),
        head(tensor.address(0, tile.kv_head, 0)),
        table_bytes(4 * args.paging.page_size.divide(keys + args.paging.page_size.value - 1)),
        keys(keys) {}

  DEVICE Window pages() const { return Window(table, table_bytes); }

  u64 table;
  u64 head;  // in page 0
  u32 table_bytes;
  int keys;
};

// The host keeps a page's size and row stride below 2^24, and its bytes and stride below 2^32.
class PagePool {
 public:
  DEVICE PagePool(const Params& args, const Tensor& tensor)
      : page_size_(args.paging.page_size),
        last_page_(args.paging.pages - 1),
        page_stride_(tensor.batch_stride),
        row_stride_(tensor.row_stride) {}

  // The offset of the key's page in its sequence's table.
  DEVICE u32 entry(u32 key) const { return 4 * page_size_.divide(key); }

  DEVICE u32 byte_in_page(u32 key) const {
    return multiply_24(key + multiply_24(page_size_.divide(key), -page_size_.value), row_stride_);
  }

  // The table is not trusted: its entries are clamped to the pool.
  DEVICE u64 row(const PagedSequence& sequence, u32 page, u32 byte_in_page) const {
    return sequence.head + byte_in_page + u64(min(page, last_page_)) * page_stride_;
  }

  DEVICE u64 row_or_zeros(const PagedSequence& sequence, u32 page, u32 key) const {
    const u64 in_pool = row(sequence, page, byte_in_page(key));
    return int(key) < sequence.keys ? in_pool : u64(&kZeroRow);
  }

 private:
  FastDivmod page_size_;
  u32 last_page_;
  u32 page_stride_;
  u32 row_stride_;
};

}  // namespace wavepair
