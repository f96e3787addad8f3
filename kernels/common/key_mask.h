// The pass that turns a `key_mask` into a page table: a page is one row, and the table lists the
// rows that are seen. Attention then neither loads nor multiplies a hidden key, wherever it lies.
//
//   key_mask   1 0 0 1 1 0      table   0 3 4      seqused_k   3      ranks   0 1 1 1 2 3 3
#pragma once

#include "common/manifest.h"
#include "isa/wave.h"

namespace wavepair {

// A workgroup takes one sequence, and each of its waves one stretch of the positions.
class ListKeys {
  static constexpr u32 kStretches = 16, kBatch = 8;  // loads in flight

 public:
  static constexpr KernelInfo kInfo = {.role = Role::kKeyMask, .threads = kStretches * kLanes};

  DEVICE static void run(const Params& params) {
    const KeyMask& mask = params.key_mask;
    const u32 sequence = workgroup_id();
    __attribute__((shared)) static u32 counts[kStretches];
    u32 seen = 0;
    visit_stretch(mask, [&](u32, bool is_seen) { seen += __builtin_popcountll(ballot(is_seen)); });
    if (lane_id() == 0) counts[wave_id()] = seen;
    barrier();

    u32 before = 0;
    for (u32 wave = 0; wave < wave_id(); ++wave) before += counts[wave];
    auto* table = (Global<u32>*)(params.paging.table + sequence * params.paging.table_stride);
    auto* ranks = (Global<u32>*)mask.ranks + u64(sequence) * (mask.positions + 1);
    visit_stretch(mask, [&](u32 position, bool is_seen) {
      const u64 lanes = ballot(is_seen);
      const u32 rank = before + __builtin_popcountll(lanes & ((1ull << lane_id()) - 1));
      if (is_seen) table[rank] = position;
      if (mask.ranks && position <= mask.positions) ranks[position] = rank;
      if (position == mask.positions) ((Global<u32>*)params.seqused_k)[sequence] = rank;
      before += __builtin_popcountll(lanes);
    });
  }

 private:
  // The stretches cover one position more than the mask has, whose rank is the count.
  DEVICE static void visit_stretch(const KeyMask& mask, auto visit) {
    const auto* row = (const Global<unsigned char>*)(mask.base + workgroup_id() * mask.stride);
    const u32 length = (mask.positions / (kStretches * kBatch * kLanes) + 1) * kBatch * kLanes;
    const u32 first = wave_id() * length, end = min(first + length, mask.positions + 1);
    for (u32 start = first; start < end; start += kBatch * kLanes) {
      const auto position = [&](u32 i) { return start + i * kLanes + lane_id(); };
      unsigned char flags[kBatch];
      UNROLL for (u32 i = 0; i < kBatch; ++i) flags[i] = row[min(position(i), mask.positions - 1)];
      UNROLL for (u32 i = 0; i < kBatch; ++i) {
        visit(position(i), flags[i] && position(i) < mask.positions);
      }
    }
  }
};

}  // namespace wavepair
