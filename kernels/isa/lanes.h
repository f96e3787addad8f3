// What the lanes of a wave do together in sorting and counting: DPP moves, prefix sums and LDS.
#pragma once

#include "isa/wave.h"

namespace wavepair {

DEVICE u32 readfirstlane(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
DEVICE u32 count_lanes(u64 lanes) { return __builtin_popcountll(lanes); }
DEVICE u32 first_lane(u64 lanes) { return __builtin_ctzll(lanes); }

// How many of `lanes` lie below this one.
DEVICE u32 lanes_below(u64 lanes) {
  return __builtin_amdgcn_mbcnt_hi(lanes >> 32, __builtin_amdgcn_mbcnt_lo(lanes, 0));
}

// The compiler makes one v_med3_u32 of this.
DEVICE u32 med3(u32 a, u32 b, u32 c) { return max(min(a, b), min(max(a, b), c)); }

// A DPP control names the lane that each lane reads. A row is 16 lanes.
enum Dpp : int {
  kRowShiftRight = 0x110,  // plus the distance
  kRowRotateRight = 0x120,
  kRowMirror = 0x140,
  kHalfRowMirror = 0x141,
  kLastOfPreviousRow = 0x142,
  kLane31 = 0x143,
};

// Lanes that have no source, or whose row has no bit in kRows, get 0.
template <int kControl, int kRows = 0xf>
DEVICE u32 dpp(u32 value) {
  return __builtin_amdgcn_update_dpp(0u, value, kControl, kRows, 0xf, true);
}

// Lane l gets `value` from lane l ^ kMask. Within a row that needs no trip through LDS.
template <int kMask, class T>
DEVICE T xor_lanes(T value) {
  const u32 word = bit_cast<u32>(value);
  if constexpr (kMask < 4) return bit_cast<T>(dpp<0b11100100 ^ kMask * 0b01010101>(word));
  if constexpr (kMask == 4) return xor_lanes<3>(xor_lanes<7>(value));
  if constexpr (kMask == 7) return bit_cast<T>(dpp<kHalfRowMirror>(word));
  if constexpr (kMask == 8) return bit_cast<T>(dpp<kRowRotateRight + 8>(word));
  if constexpr (kMask == 15) return bit_cast<T>(dpp<kRowMirror>(word));
  return bpermute(value, thread_id() ^ kMask);
}

// Every lane gets the reduction over the lanes that differ from it only in bits kFirst to kLast.
template <int kFirst, int kLast, class T>
DEVICE T butterfly(T value, auto reduce) {
  value = reduce(value, xor_lanes<kFirst>(value));
  if constexpr (kFirst < kLast) return butterfly<2 * kFirst, kLast>(value, reduce);
  return value;
}

// The sum over this lane and all below it.
DEVICE u32 prefix_sum(u32 value) {
  value += dpp<kRowShiftRight + 1>(value);
  value += dpp<kRowShiftRight + 2>(value);
  value += dpp<kRowShiftRight + 4>(value);
  value += dpp<kRowShiftRight + 8>(value);
  value += dpp<kLastOfPreviousRow, 0b1010>(value);
  return value + dpp<kLane31, 0b1100>(value);
}

DEVICE u32 wave_sum(u32 value) { return readlane(prefix_sum(value), kLanes - 1); }

// ds_add_u32. Integer sums do not depend on the order in which lanes and waves arrive.
DEVICE void add_in_lds(u32& sum, u32 value) {
  __scoped_atomic_fetch_add(&sum, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
}

// Between a lane's write of LDS and another lane's read. A wave's accesses are served in order, so
// this only binds the compiler.
DEVICE void sync_lanes() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// `barrier`, after which the workgroup's waves also see each other's stores to global memory.
DEVICE void global_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

}  // namespace wavepair
