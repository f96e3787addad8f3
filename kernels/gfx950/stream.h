// K and V on their way from memory straight into LDS, two steps ahead of the products.
//
// A wave copies one slab of keys, and its lane l one chunk of key l / 4 of each patch. The stream
// runs on from one job into the next, and gives zeros for keys past the end, so memory that belongs
// to no sequence never reaches a result.
#pragma once

#include "common/paging.h"
#include "gfx950/plan.h"
#include "gfx950/queue.h"
#include "gfx950/ring.h"

namespace wavepair {

constexpr int kSlabPatches = kSlab / kPatchKeys;

// The byte of its key's panel that belongs at the lane's place in a patch.
DEVICE u32 byte_to_copy(const Lane& lane) {
  return byte_in_patch(lane.id / 4, lane.id % 4) % kPanel;
}

class ContiguousSource {
 public:
  struct Cursor {
    DEVICE Cursor(const Arguments&, const Tensor& tensor, const Tile& tile, int key, int end)
        : address(tensor.address(tile.sequence, tile.kv_head, tile.first_key_row + key)),
          rows_left(end - key) {}

    u64 address;
    int rows_left;
    u32 padding = 0;  // the compiler would copy unnamed padding byte by byte
  };

  DEVICE ContiguousSource(const Arguments&, const Tensor& tensor, const Lane& lane)
      : row_stride_(tensor.row_stride) {
    UNROLL for (int i = 0; i < kSlabPatches; ++i) {
      offsets_[i] = (kPatchKeys * i + lane.id / 4) * row_stride_ + byte_to_copy(lane);
      pin(offsets_[i]);
    }
  }

  DEVICE void look_ahead(const Cursor&) {}

  DEVICE void aim(const Cursor& cursor) {
    rows_ = Window(cursor.address, clamp(cursor.rows_left, 0, kSlab) * row_stride_);
  }

  template <int kByte>
  DEVICE void copy(int patch, u32 lds) const {
    rows_.copy16_to_lds<kByte>(offsets_[patch], lds);
  }

  DEVICE void advance(Cursor& cursor, u32 keys) const {
    cursor.address += u64(keys) * row_stride_;
    cursor.rows_left -= keys;
  }

 private:
  u32 row_stride_;
  u32 offsets_[kSlabPatches];
  Window rows_{0, 0};
};

// Lane i of each run of four finds the key of patch i % 2, and shares it with the others.
class PagedSource {
 public:
  struct Cursor {
    DEVICE Cursor(const Arguments& args, const Tensor& tensor, const Tile& tile, int key, int end)
        : sequence(args, tensor, tile, end), key(key) {}

    PagedSequence sequence;
    int key;
    u32 padding = 0;
  };

  DEVICE PagedSource(const Arguments& args, const Tensor& tensor, const Lane& lane)
      : pool_(args, tensor),
        key_in_slab_(lane.id % kSlabPatches * kPatchKeys + lane.id / 4),
        byte_(byte_to_copy(lane)) {
    pin(key_in_slab_);
    pin(byte_);
  }

  // A step before `aim`, so that no copy waits for two trips to memory.
  DEVICE void look_ahead(const Cursor& cursor) {
    key_ = cursor.key + key_in_slab_;
    page_ = pool_.page(cursor.sequence, key_);
  }

  DEVICE void aim(const Cursor& cursor) {
    const u64 row = pool_.row(cursor.sequence, page_, key_);
    addresses_[0] = from_quad_lane<0>(row) + byte_;
    addresses_[1] = from_quad_lane<1>(row) + byte_;
  }

  template <int kByte>
  DEVICE void copy(int patch, u32 lds) const {
    copy16_to_lds<kByte>(addresses_[patch], lds);
  }

  DEVICE void advance(Cursor& cursor, u32 keys) const { cursor.key += keys; }

 private:
  PagePool pool_;
  u32 key_in_slab_;
  u32 byte_;
  u32 key_;
  u32 page_;
  u64 addresses_[kSlabPatches];
};

// One wave's share of the stream.
template <int kDim, class Source>
class Stream {
 public:
  using Job = InLanes<Plan<typename Source::Cursor>>;

  DEVICE Stream(const Arguments& args, u32 wave, Job& first)
      : share_(wave),
        ring_(share_.of_values ? Rings<kDim>::values() : Rings<kDim>::keys()),
        source_(args, share_.tensor(args), Lane()),
        now_(run_of(first)),
        next_(now_) {
    source_.look_ahead(now_.cursor);
  }

  DEVICE void then(Job& next) { next_ = run_of(next); }

  // A step's copies, in kParts parts that are short enough to issue under one matrix instruction
  // each.
  DEVICE void fetch_part(int part) {
    if (part == 0) source_.aim(now_.cursor);
    if (part == 1 || part == 2) copy<0>(part - 1), copy<1>(part - 1);
    if (part == 3 && kDim > 2 * kPanel && !share_.of_values) copy<2>(0), copy<2>(1);
    if (part == 4) {
      source_.advance(now_.cursor, kBlockKeys);
      const u32 slot = slot_ + ring_.slot_bytes();
      slot_ = here(slot == ring_.slots * ring_.slot_bytes() ? 0 : slot);
    }
    if (part == 5 && __builtin_expect(--now_.steps == 0, false)) now_ = next_;
    if (part == 5) source_.look_ahead(now_.cursor);
  }

  DEVICE void fetch() { UNROLL for (int part = 0; part < kParts; ++part) fetch_part(part); }

  // Waits for every step but the last one fetched, and not for kLaterLoads others that came after
  // them. A barrier then shows those steps to the other waves.
  template <int kLaterLoads = 0>
  DEVICE void await() const {
    await_memory<kSlabPatches * kValueChannels / kPanel + kLaterLoads>();
  }

 private:
  static constexpr int kParts = 6;

  struct Run {
    typename Source::Cursor cursor;
    int steps;
    u32 padding = 0;
  };

  DEVICE static Run run_of(Job& job) { return {(*job).copies, (*job).steps}; }

  template <int kPanelIndex>
  DEVICE void copy(int patch) const {
    const u32 lds =
        ring_.start + ring_.patch(share_.first_key + kPatchKeys * patch, kPanelIndex) + slot_;
    source_.template copy<kPanel * kPanelIndex>(patch, lds);
  }

  CopyShare share_;
  Ring ring_;
  Source source_;
  Run now_;
  Run next_;
  u32 slot_ = 0;
};

}  // namespace wavepair
