// How a wave loads its keys of K or V straight into LDS: from consecutive rows, from listed
// blocks, or through a page table. In each subtile, lane l loads one chunk of key l / 4.
//
// No loader reads a row past its sequence's end, so memory that is not the sequence's never
// reaches a result.
#pragma once

#include "common/block_list.h"
#include "common/paged_kv.h"
#include "gfx950/job_plan.h"

namespace wavepair {

// Where in its key's row a lane loads, in each column of subtiles. A direct load writes the lanes'
// chunks in order, so the swizzle is applied to the source.
//
// In 16 bits a head may have fewer channels than the kernel. Chunks past its end then repeat its
// last one, which meets zeros in Q, or makes outputs that are not stored.
template <class Layout, class QK>
class LaneBytes {
 public:
  static constexpr bool kMayBeNarrow = is_16bit(QK::kFormat);
  static constexpr int kColumns =  // with a variable part of their own
      kMayBeNarrow ? QK::kRowBytes / kSubtileWidth / LoadShare<Layout>::kRowShares : 1;

  DEVICE LaneBytes(const Tensor& tensor, u32 first_byte) : last_(tensor.row_bytes - 16) {
    const u32 lane = lane_id();
    first_ = first_byte + byte_in_subtile(lane / 4, lane % 4) % kSubtileWidth;
  }

  // A column's byte is the sum of these two, of which the second is an instruction's immediate.
  DEVICE u32 variable(int column) const {
    return kMayBeNarrow ? min(first_ + kSubtileWidth * column, last_) : first_;
  }
  DEVICE static int constant(int column) { return kMayBeNarrow ? 0 : kSubtileWidth * column; }

 private:
  u32 first_;
  u32 last_;
};

template <class Layout, class QK>
class ContiguousKv {
  static constexpr int kKeys = LoadShare<Layout>::kKeys;
  using Bytes = LaneBytes<Layout, QK>;
  static constexpr int kColumns = Bytes::kColumns;

 public:
  static constexpr bool kPaged = false, kLooksUp = false;
  using Blocks = BlockRange<Layout::kBlockN>;

  // Where a job's next keys lie. It starts at `key` of the first block.
  struct Cursor {
    DEVICE Cursor(const Params&, const Tensor& tensor, const KvSequence& kv, const Blocks& blocks,
                  int key)
        : address(kv.address(tensor, blocks.first_key(blocks.first) + key)),
          rows_left(blocks.end_key(kv) - blocks.first_key(blocks.first) - key) {}

    u64 address;
    int rows_left;
    u32 padding = 0;  // the compiler would copy unnamed padding byte by byte
  };

  DEVICE ContiguousKv(const Params&, const Tensor& tensor, const Bytes& bytes)
      : row_stride_(tensor.row_stride) {
    const u32 key = lane_id() / 4;
    UNROLL for (int row = 0; row < kKeys / kSubtileKeys; ++row) {
      UNROLL for (int column = 0; column < kColumns; ++column) {
        pin_vgpr(offsets_[row][column] =
                     (kSubtileKeys * row + key) * row_stride_ + bytes.variable(column));
      }
    }
  }

  DEVICE void find_entries(const auto& /*cursor*/) {}
  DEVICE void look_up_pages(const Cursor&) {}
  DEVICE void find_rows() {}
  DEVICE void receive_pages() {}

  DEVICE void locate(const Cursor& cursor) { rows_ = {cursor.address, bytes_of(cursor.rows_left)}; }

  DEVICE void load(int row, int column, u32 lds) const {
    rows_.load16_to_lds(offsets_[row][column % kColumns], Bytes::constant(column), lds);
  }

  DEVICE void advance(Cursor& cursor) const {
    cursor.address += u64(Layout::kBlockN) * row_stride_;
    cursor.rows_left -= Layout::kBlockN;
  }

 protected:
  DEVICE u32 bytes_of(int rows_left) const {
    return scalar_clamp(rows_left, 0, kKeys) * row_stride_;
  }

  u32 row_stride_;
  u32 offsets_[kKeys / kSubtileKeys][kColumns];
  BufferResource rows_{0, 0};
};

// A listed block is looked up as a page is, and its rows are then consecutive. After the list comes
// block 0, which nobody reads.
template <class Layout, class QK>
class ListedKv : public ContiguousKv<Layout, QK> {
 public:
  static constexpr bool kLooksUp = true;
  using Blocks = BlockList<Layout::kBlockN>;

  struct Cursor {
    DEVICE Cursor(const Params&, const Tensor& tensor, const KvSequence& kv, const Blocks& blocks,
                  int key)
        : address(kv.address(tensor, key)),
          entry(blocks.entries),
          rows(kv.seqlen_k - key),
          bytes_left(4 * blocks.size()) {}

    u64 address;  // in block 0
    u64 entry;
    int rows;
    int bytes_left;  // of the list
  };

  using ContiguousKv<Layout, QK>::ContiguousKv;

  DEVICE void look_up_pages(const Cursor& cursor) {
    block_ =
        BufferResource(cursor.entry, scalar_clamp(cursor.bytes_left, 0, 4)).async_load_first4();
  }
  DEVICE void receive_pages() { pin_vgpr(block_); }

  // Pinned, or these three steps would run as one, which no MFMA hides.
  DEVICE void read_list() { row_ = pin_sgpr(readlane(block_, 0)); }
  DEVICE void count_rows(const Cursor& cursor) {
    row_ = pin_sgpr(row_) * Layout::kBlockN;
    bytes_ = pin_sgpr(this->bytes_of(cursor.rows - row_));
  }
  DEVICE void locate(const Cursor& cursor) {
    this->rows_ = {pin_sgpr(cursor.address + u64(pin_sgpr(row_)) * this->row_stride_), bytes_};
  }

  DEVICE void advance(Cursor& cursor) const { cursor.entry += 4, cursor.bytes_left -= 4; }

 private:
  u32 block_;
  u32 row_;
  u32 bytes_;
};

// Keys past the end repeat the last one, which is quicker than selecting zeros. They are masked.
template <class Layout, class QK>
class PagedKv {
  static constexpr int kSubtileRows = LoadShare<Layout>::kKeys / kSubtileKeys;
  using Bytes = LaneBytes<Layout, QK>;
  static_assert(kSubtileRows <= 2, "`locate` broadcasts from two lanes of a quad");

 public:
  static constexpr bool kPaged = true, kLooksUp = true;
  using Blocks = BlockRange<Layout::kBlockN>;

  struct Cursor {
    DEVICE Cursor(const Params& params, const Tensor& tensor, const KvSequence& kv,
                  const Blocks& blocks, int key)
        : Cursor(params, tensor, kv, blocks.first_key(blocks.first) + key, blocks.end_key(kv)) {}
    DEVICE Cursor(const Params& params, const Tensor& tensor, const KvSequence& kv, int key,
                  int end)
        : sequence(params, tensor, kv, key < end ? end : 0),
          key(key),
          last_key(key < end ? end - 1 : 0) {
      sequence.head = key < end ? sequence.head - u64(&kZeroRow) : 0;
    }

    PagedSequence sequence;  // `head` counts from kZeroRow, so that a cursor of zeros reads zeros
    u32 key;
    u32 last_key;
  };

  // A quad loads one key of each subtile row, and its lane i finds that of row i % kSubtileRows.
  DEVICE PagedKv(const Params& params, const Tensor& tensor, const Bytes& bytes)
      : pool_(params, tensor), own_key_(lane_id() % kSubtileRows * kSubtileKeys + lane_id() / 4) {
    pin_vgpr(own_key_);
    UNROLL for (int column = 0; column < Bytes::kColumns; ++column) {
      pin_vgpr(origins_[column] = u64(&kZeroRow) + bytes.variable(column));
    }
  }

  // These three come an iteration before `locate`, so that no load waits for two trips to memory.
  DEVICE void find_entries(const Cursor& cursor) {
    key_ = min(cursor.key + own_key_, cursor.last_key);
    pin_vgpr(entry_ = pool_.entry(key_));
  }
  DEVICE void look_up_pages(const Cursor& cursor) {
    page_ = cursor.sequence.page_table().async_load4(4 * entry_);
  }
  DEVICE void find_rows() { pin_vgpr(byte_in_page_ = pool_.byte_in_page(key_, entry_)); }

  // After the wait that covers the look-up.
  DEVICE void receive_pages() { pin_vgpr(page_); }

  DEVICE void locate(const Cursor& cursor) {
    const u64 row = pool_.row(cursor.sequence, page_, byte_in_page_);
    const u64 origin = Bytes::kMayBeNarrow ? 0 : origins_[0];
    if constexpr (kSubtileRows == 1) {
      addresses_[0] = row + origin;
    } else {
      addresses_[0] = quad_broadcast<0>(row) + origin;
      addresses_[1] = quad_broadcast<1>(row) + origin;
    }
    UNROLL for (u64& address : addresses_) pin_vgpr(address);
  }

  DEVICE void load(int row, int column, u32 lds) const {
    const u64 origin = Bytes::kMayBeNarrow ? origins_[column % Bytes::kColumns] : 0;
    load16_to_lds(addresses_[row] + origin, Bytes::constant(column), lds);
  }

  DEVICE void advance(Cursor& cursor) const { cursor.key += Layout::kBlockN; }

 private:
  PagePool pool_;
  u32 own_key_;
  u64 origins_[Bytes::kColumns];
  u32 key_;
  u32 entry_;
  u32 page_;
  u32 byte_in_page_;
  u64 addresses_[kSubtileRows];
};

}  // namespace wavepair
