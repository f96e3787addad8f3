// How a wave reads rows of K or V: from consecutive rows, or through a page table.
//
// Both readers walk the same 16 rows of each block of keys, and give zeros for rows past the end,
// so memory that belongs to no sequence never reaches a result.
#pragma once

#include "common/paging.h"

namespace wavepair {

constexpr int kRowsPerRead = 16;

// The four 16-byte pieces that a lane reads.
using Pieces = u32x4[4];

// Piece i is at row + i * row_step, byte + i * byte_step. The steps are the same for all lanes, and
// row_step is 0 or 1. Each run of four lanes has one `row`.
struct PiecePattern {
  u32 row;
  u32 byte;
  u32 row_step;
  u32 byte_step;
};

// The keys to walk: kRowsPerRead from `first`, then from first + stride, and so on up to `end`.
struct KeyWalk {
  int first;
  int stride;
  int end;
};

class ContiguousRows {
 public:
  DEVICE ContiguousRows(const Params&, const Tensor& tensor, const Tile& tile,
                        const PiecePattern& pattern, const KeyWalk& walk)
      : address_(tensor.address(tile.batch, tile.kv_head, tile.first_key_row + walk.first)),
        rows_left_(walk.end - walk.first),
        walk_stride_(walk.stride),
        row_stride_(tensor.row_stride),
        piece_stride_(pattern.row_step * row_stride_ + pattern.byte_step),
        offset_(pattern.row * row_stride_ + pattern.byte) {}

  DEVICE void read_next(Pieces& pieces) {
    const Window rows(address_, clamp(rows_left_, 0, kRowsPerRead) * row_stride_);
    pin(offset_);  // or all four offsets would hold registers through the loop
    UNROLL for (int i = 0; i < 4; ++i) pieces[i] = rows.load16(offset_ + i * piece_stride_);
    address_ += u64(walk_stride_) * row_stride_;
    rows_left_ -= walk_stride_;
  }

 private:
  u64 address_;
  int rows_left_;
  int walk_stride_;
  u32 row_stride_;
  u32 piece_stride_;
  u32 offset_;
};

// Lane i of each run of four finds the row of piece i, and shares it with the other three.
class PagedRows {
 public:
  DEVICE PagedRows(const Params& args, const Tensor& tensor, const Tile& tile,
                   const PiecePattern& pattern, const KeyWalk& walk)
      : pool_(args, tensor),
        sequence_(args, tensor, tile, walk.end),
        walk_stride_(walk.stride),
        byte_(pattern.byte),
        byte_step_(pattern.byte_step),
        key_(walk.first + pattern.row + lane_id() % 4 * pattern.row_step) {
    look_up_page();
  }

  DEVICE void read_next(Pieces& pieces) {
    const u64 row = pool_.row_or_zeros(sequence_, page_, key_);
    key_ += walk_stride_;
    look_up_page();  // a block ahead, so that no read waits for two trips to memory
    pin(byte_);
    pieces[0] = piece<0>(row);
    pieces[1] = piece<1>(row);
    pieces[2] = piece<2>(row);
    pieces[3] = piece<3>(row);
  }

 private:
  DEVICE void look_up_page() { page_ = sequence_.pages().load4(pool_.entry(key_)); }

  template <int kIndex>
  DEVICE u32x4 piece(u64 row) const {
    return *(const Global<u32x4>*)(from_quad_lane<kIndex>(row) + (byte_ + kIndex * byte_step_));
  }

  PagePool pool_;
  PagedSequence sequence_;
  int walk_stride_;
  u32 byte_;
  u32 byte_step_;
  u32 key_;
  u32 page_;
};

}  // namespace wavepair
