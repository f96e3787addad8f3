// Global memory: bounds-checked buffer access, and loads that the compiler does not track.
#pragma once

#include "isa/hints.h"

namespace wavepair {

// `offset`, or one that no buffer here reaches if the chunk at `byte` of its row lies past the end.
DEVICE u32 offset_within_row(u32 offset, u32 byte, u32 row_bytes) {
  return offset | ((row_bytes - 1 - byte) & 1u << 31);
}

// A wave-uniform range of memory. Beyond its end loads give 0 and stores are dropped. Its base has
// 64 bits, so moving the base reaches any address with 32-bit offsets.
class BufferResource {
 public:
  DEVICE BufferResource(u64 base, u32 bytes)
      : resource_(__builtin_amdgcn_make_buffer_rsrc((void*)base, 0, bytes, kRawDwords)) {}

  // T is u32, u32x2 or u32x4.
  template <class T>
  DEVICE T load(u32 offset) const {
    if constexpr (sizeof(T) == 4)
      return __builtin_amdgcn_raw_buffer_load_b32(resource_, offset, 0, 0);
    if constexpr (sizeof(T) == 8)
      return __builtin_amdgcn_raw_buffer_load_b64(resource_, offset, 0, 0);
    if constexpr (sizeof(T) == 16)
      return __builtin_amdgcn_raw_buffer_load_b128(resource_, offset, 0, 0);
  }
  DEVICE void store(u32 offset, u32x2 data) const {
    __builtin_amdgcn_raw_buffer_store_b64(data, resource_, offset, 0, 0);
  }
  DEVICE void store(u32 offset, u32x4 data) const {
    __builtin_amdgcn_raw_buffer_store_b128(data, resource_, offset, 0, 0);
  }

  // The compiler inserts no wait for this load: call `wait_vmcnt`, then `pin_vgpr` on the result.
  // Nor does it insert wait states: call `settle_sgprs` if v_readlane has just written the
  // resource.
  DEVICE u32 async_load4(u32 offset) const {
    u32 word;
    asm volatile("buffer_load_dword  %0, %1, %2, 0 offen"
                 : "=v"(word)
                 : "v"(offset), "s"(resource_)
                 : "memory");
    return word;
  }

  // The same at offset 0, for every lane.
  DEVICE u32 async_load_first4() const {
    u32 word;
    asm volatile("buffer_load_dword %0, off, %1, 0" : "=v"(word) : "s"(resource_) : "memory");
    return word;
  }

  // gfx950 only: `load16_to_lds` of isa/gfx950.h, with bounds checked.
  DEVICE void load16_to_lds(u32 offset, int immediate, u32 lds) const {
    asm volatile("s_nop 0\nbuffer_load_dwordx4 %0, %1, 0 offen offset:%2 lds" ::"v"(offset),
                 "s"(resource_), "i"(immediate), "{m0}"(lds - immediate)
                 : "memory");
  }

 private:
  static constexpr u32 kRawDwords = 4 << 15;  // any data format but 0, which means "unbound"
  __amdgpu_buffer_rsrc_t resource_;
};

// The 5 wait states between a vector instruction's write of an SGPR and its use in an address.
DEVICE void settle_sgprs() {
  sched_barrier();
  asm volatile("s_nop 4");
  sched_barrier();
}

// Waits until all but the wave's latest kPending loads and stores are done.
template <int kPending>
DEVICE void wait_vmcnt() {
  asm volatile("s_waitcnt vmcnt(%0)" ::"n"(kPending) : "memory");
}

// Loads one word of every cache line at once, so that the misses overlap.
template <class T>
DEVICE void prefetch_scalar_cache(const T& object) {
  constexpr u32 kLineWords = 16, kWords = sizeof(T) / 4;
  u32 words[kWords / kLineWords + 2];
  UNROLL for (u32 i = 0; i < sizeof(words) / 4; ++i) {
    words[i] = ((const u32*)&object)[min(i * kLineWords, kWords - 1)];
  }
  wait_scalar_loads(words);
}

}  // namespace wavepair
