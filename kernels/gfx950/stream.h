// K and V on their way from memory straight into LDS, two steps ahead of the products.
//
// The leading waves copy K and the trailing ones V, a slab of keys to a wave: lane l copies one
// chunk of key l / 4 of each patch. The stream runs on from one job into the next, and gives zeros
// for keys past the end, so memory that belongs to no sequence never reaches a result.
#pragma once

#include "common/paging.h"
#include "gfx950/queue.h"
#include "gfx950/ring.h"

namespace wavepair {

constexpr int kStepsAhead = 2;
constexpr int kSlabPatches = kSlab / kPatchKeys;

// A step takes one block. The stream knows only the next job, so a short one is padded with idle
// steps.
DEVICE int steps_of(const Work& work) {
  return max(work.blocks.end - work.blocks.first, kStepsAhead + 1);
}

// The byte of its key's panel that belongs at the lane's place in a patch.
DEVICE u32 byte_to_copy(const Lane& lane) {
  return byte_in_patch(lane.id / 4, lane.id % 4) % kPanel;
}

class ContiguousSource {
 public:
  struct Cursor {
    DEVICE Cursor(const Arguments&, const Tensor& tensor, const Work& work, int key)
        : address(
              tensor.address(work.tile.sequence, work.tile.kv_head, work.tile.first_key_row + key)),
          rows_left(work.end_key() - key) {}

    u64 address;
    int rows_left;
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

  DEVICE void advance(Cursor& cursor) const {
    cursor.address += u64(kBlockKeys) * row_stride_;
    cursor.rows_left -= kBlockKeys;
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
    DEVICE Cursor(const Arguments& args, const Tensor& tensor, const Work& work, int key)
        : sequence(args, tensor, work.tile, work.end_key()), key(key) {}

    PagedSequence sequence;
    int key;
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

  DEVICE void advance(Cursor& cursor) const { cursor.key += kBlockKeys; }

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
  // A step's copies come in parts, each short enough to issue under one matrix instruction.
  static constexpr int kParts = 8;

  DEVICE Stream(const Arguments& args, const Work& first, u32 wave)
      : copies_values_(wave >= kGroupWaves),
        first_key_(wave % kGroupWaves * kSlab),
        ring_(copies_values_ ? Rings<kDim>::values() : Rings<kDim>::keys()),
        source_(args, tensor(args), Lane()),
        now_(run_of(args, first)),
        next_(now_) {
    source_.look_ahead(now_.cursor);
  }

  DEVICE void then(const Arguments& args, const Work& work) { next_ = run_of(args, work); }

  DEVICE void fetch_part(int part) {
    if (part == 0) source_.aim(now_.cursor);
    if (part == 1) slab_ = ring_.start + ring_.slot(step_++) + ring_.patch(first_key_, 0);
    if (part == 2 || part == 3) copy_patches(part - 2);
    if (part == 4) source_.advance(now_.cursor);
    if (part == 5 && __builtin_expect(--now_.steps == 0, false)) now_ = next_;
    if (part == 6) source_.look_ahead(now_.cursor);
  }

  DEVICE void fetch() { UNROLL for (int part = 0; part < kParts; ++part) fetch_part(part); }

  // Waits for every step but the last one fetched. A barrier then shows them to the other waves.
  DEVICE void await() const { await_memory<kSlabPatches * kValueChannels / kPanel>(); }

 private:
  struct Run {
    typename Source::Cursor cursor;
    int steps;
  };

  DEVICE const Tensor& tensor(const Arguments& args) const {
    return copies_values_ ? args.v : args.k;
  }

  DEVICE Run run_of(const Arguments& args, const Work& work) const {
    return {{args, tensor(args), work, work.blocks.first * kBlockKeys + first_key_},
            steps_of(work)};
  }

  DEVICE void copy_patches(int patch) const {
    const u32 lds = slab_ + ring_.patch(kPatchKeys * patch, 0);
    source_.template copy<0>(patch, lds);
    source_.template copy<kPanel>(patch, lds + kPatchBytes);
    if (kDim > 2 * kPanel && !copies_values_) {
      source_.template copy<2 * kPanel>(patch, lds + 2 * kPatchBytes);
    }
  }

  bool copies_values_;
  int first_key_;
  Ring ring_;
  Source source_;
  Run now_;
  Run next_;
  u32 step_ = 0;
  u32 slab_;
};

}  // namespace wavepair
