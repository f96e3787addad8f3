// Thread ids, barriers, and exchanges between the lanes of a wave.
#pragma once

#include "isa/hints.h"

namespace wavepair {

DEVICE u32 workgroup_id() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 thread_id() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 wave_id() { return __builtin_amdgcn_readfirstlane(thread_id()) / kLanes; }

// Recomputed at each use, so that nothing derived from it holds a VGPR through a loop.
DEVICE u32 lane_id() {
  u32 zero = 0;
  pin_vgpr(zero);
  return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, zero));
}

// s_barrier, fenced for LDS alone: loads from global memory stay in flight across it.
DEVICE void barrier() {
  sched_barrier();
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
  sched_barrier();
}

// s_barrier with no fence, so LDS reads stay in flight too. It suits waves that write LDS only by
// direct loads, which they have awaited with `wait_vmcnt`.
DEVICE void unfenced_barrier() {
  sched_barrier();
  asm volatile("" ::: "memory");
  __builtin_amdgcn_s_barrier();
  asm volatile("" ::: "memory");
  sched_barrier();
}

template <int kPriority>
DEVICE void set_priority() {
  __builtin_amdgcn_s_setprio(kPriority);
}

DEVICE u64 ballot(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }
DEVICE bool any_lane(bool condition) { return ballot(condition) != 0; }

DEVICE u32 readlane(u32 value, u32 lane) { return __builtin_amdgcn_readlane(value, lane); }

DEVICE float readfirstlane(float value) {
  return bit_cast<float>(__builtin_amdgcn_readfirstlane(bit_cast<int>(value)));
}

// Each lane gets `value` from the lane that it names.
template <class T>
DEVICE T bpermute(T value, u32 lane) {
  return bit_cast<T>(__builtin_amdgcn_ds_bpermute(4 * lane, bit_cast<int>(value)));
}

// Reduces over each run of kRun lanes.
template <int kRun, class Reduce>
DEVICE float reduce_lanes(float value, Reduce reduce) {
  UNROLL for (int distance = 1; distance < kRun; distance *= 2) {
    value = reduce(value, bpermute(value, lane_id() ^ distance));
  }
  return value;
}

// Each quad, a run of four lanes, takes the value of its lane kIndex.
template <int kIndex>
DEVICE u64 quad_broadcast(u64 value) {
  const auto move = [](u32 word) -> u32 {
    return __builtin_amdgcn_mov_dpp(word, kIndex * 0b01010101, 0xf, 0xf, true);
  };
  return bit_cast<u64>(u32x2{move(value), move(value >> 32)});
}

}  // namespace wavepair
