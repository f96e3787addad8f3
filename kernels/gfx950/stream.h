// K and V on their way from memory straight into LDS, two steps ahead of the products.
//
// A wave copies one slab of keys, and its lane l one chunk of key l / 4 of each patch. The stream
// runs on from one job into the next. It reads no row past a sequence's end, so memory that is not
// the sequence's never reaches a result.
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
  static constexpr bool kLooksAhead = false;

  struct Cursor {
    DEVICE Cursor(const Params&, const Tensor& tensor, const Tile& tile, int key, int end)
        : address(tensor.address(tile.sequence, tile.kv_head, tile.first_key_row + key)),
          rows_left(end - key) {}

    u64 address;
    int rows_left;
    u32 padding = 0;  // the compiler would copy unnamed padding byte by byte
  };

  DEVICE ContiguousSource(const Params&, const Tensor& tensor, const Lane& lane)
      : row_stride_(tensor.row_stride) {
    UNROLL for (int i = 0; i < kSlabPatches; ++i) {
      offsets_[i] = (kPatchKeys * i + lane.id / 4) * row_stride_ + byte_to_copy(lane);
      pin(offsets_[i]);
    }
  }

  DEVICE void look_ahead(const Cursor&) {}
  DEVICE void after_await() {}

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
//
// Keys past the end repeat the last one, which is quicker than choosing zeros. They get no weight.
class PagedSource {
 public:
  static constexpr bool kLooksAhead = true;

  struct Cursor {
    DEVICE Cursor(const Params& args, const Tensor& tensor, const Tile& tile, int key, int end)
        : sequence(args, tensor, tile, key < end ? end : 0),
          key(key),
          last_key(key < end ? end - 1 : 0) {
      sequence.head = key < end ? sequence.head - u64(&kZeroRow) : 0;
    }

    PagedSequence sequence;  // its head counts from kZeroRow, so that a plan of zeros reads zeros
    u32 key;
    u32 last_key;
  };

  DEVICE PagedSource(const Params& args, const Tensor& tensor, const Lane& lane)
      : pool_(args, tensor),
        key_in_slab_(lane.id % kSlabPatches * kPatchKeys + lane.id / 4),
        origin_(u64(&kZeroRow) + byte_to_copy(lane)) {
    pin(key_in_slab_);
    pin(origin_);
  }

  // A step before `aim`, so that no copy waits for two trips to memory.
  DEVICE void look_ahead(const Cursor& cursor) {
    const u32 key = min(cursor.key + key_in_slab_, cursor.last_key);
    page_ = cursor.sequence.pages().start_load4(pool_.entry(key));
    byte_in_page_ = pool_.byte_in_page(key);
    pin(byte_in_page_);
  }

  DEVICE void after_await() { pin(page_); }

  DEVICE void aim(const Cursor& cursor) {
    const u64 row = pool_.row(cursor.sequence, page_, byte_in_page_);
    addresses_[0] = from_quad_lane<0>(row) + origin_;
    addresses_[1] = from_quad_lane<1>(row) + origin_;
    UNROLL for (u64& address : addresses_) pin(address);
  }

  template <int kByte>
  DEVICE void copy(int patch, u32 lds) const {
    copy16_to_lds<kByte>(addresses_[patch], lds);
  }

  DEVICE void advance(Cursor& cursor, u32 keys) const { cursor.key += keys; }

 private:
  PagePool pool_;
  u32 key_in_slab_;
  u64 origin_;
  u32 page_;
  u32 byte_in_page_;
  u64 addresses_[kSlabPatches];
};

// One wave's share of the stream.
template <int kDim, class Source>
class Stream {
 public:
  using Job = InLanes<Plan<typename Source::Cursor>>;

  DEVICE Stream(const Params& args, u32 wave, Job& first)
      : share_(wave),
        ring_(share_.of_values ? Rings<kDim>::values() : Rings<kDim>::keys()),
        source_(args, share_.tensor(args), Lane()),
        now_(run_of(first)),
        next_(now_) {
    source_.look_ahead(now_.cursor);
  }

  DEVICE void start() {
    if (Source::kLooksAhead) await_memory<0>();
    source_.after_await();
    UNROLL for (int i = 1; i <= kStepsAhead; ++i) {
      fetch();
      if (Source::kLooksAhead || i == kStepsAhead) await();
    }
  }

  DEVICE void then(Job& next) { next_ = run_of(next); }

  // A step's copies, in kParts parts that are short enough to issue under one matrix instruction
  // each.
  DEVICE void fetch_part(int part) {
    constexpr int kCopy = Source::kLooksAhead ? 3 : 1, kAdvance = Source::kLooksAhead ? 1 : 5;
    if (part == 0) source_.aim(now_.cursor);
    if (part == kAdvance) {
      source_.advance(now_.cursor, kBlockKeys);
      if (__builtin_expect(--now_.steps == 0, false)) now_ = next_;
    }
    if (part == kAdvance + 1) source_.look_ahead(now_.cursor);
    if (part == kCopy || part == kCopy + 1) copy<0>(part - kCopy), copy<1>(part - kCopy);
    if (part == kCopy + 2 && kDim > 2 * kPanel && !share_.of_values) copy<2>(0), copy<2>(1);
    if (part == kCopy + 3) {
      const u32 slot = slot_ + ring_.slot_bytes();
      slot_ = here(slot == ring_.slots * ring_.slot_bytes() ? 0 : slot);
    }
  }

  DEVICE void fetch() { UNROLL for (int part = 0; part < kParts; ++part) fetch_part(part); }

  // Waits for every step but the last one fetched. A barrier then shows them to the other waves.
  // Unless `awaits_others`, kOtherLoads that came between the last two may stay in flight. A
  // look-ahead comes after those, and loads end in order, so a source that has one waits for them.
  template <int kOtherLoads = 0>
  DEVICE void await(bool awaits_others = true) {
    constexpr int kCopies = kSlabPatches * kValueChannels / kPanel;
    if (kOtherLoads && !Source::kLooksAhead) await_memory<kCopies + kOtherLoads>();
    if (__builtin_expect(awaits_others || Source::kLooksAhead, true)) await_memory<kCopies>();
    source_.after_await();
  }

 private:
  static constexpr int kParts = 7;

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
