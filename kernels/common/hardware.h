// The machine, by name: types, builtins, and every inline-asm statement in the project.
#pragma once

#define DEVICE __attribute__((device, always_inline)) inline
#define UNROLL _Pragma("unroll")
#define KERNEL(threads) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void

namespace wavepair {

using u32 = unsigned;
using u64 = unsigned long long;
using u32x2 = u32 __attribute__((ext_vector_type(2)));
using u32x4 = u32 __attribute__((ext_vector_type(4)));
using f32x4 = float __attribute__((ext_vector_type(4)));

template <class T>
using Global = T __attribute__((address_space(1)));
template <class T>
using Constant = const T __attribute__((address_space(4)));  // read through the scalar cache

constexpr int kLanes = 64;
constexpr float kInfinity = __builtin_inff();
constexpr float kLowestFloat = -__FLT_MAX__;

template <class To, class From>
DEVICE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
DEVICE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
DEVICE T max(T a, T b) {
  return a > b ? a : b;
}

// ---- Steering the compiler. These emit no instruction. ----

// The value is computed by this point, and nothing that depends on it is computed before.
template <class T>
DEVICE void pin(T& value) {
  asm volatile("" : "+v"(value));
}

// No instruction is scheduled across this point.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// For values that all lanes share. Left alone, the compiler would merge the two steps into a vector
// instruction, and then loop over the lanes wherever the result is part of an address.
template <class T>
DEVICE T clamp(T value, T low, T high) {
  T capped = min(value, high);
  asm("" : "+s"(capped));
  return max(capped, low);
}

// ---- Who am I ----

DEVICE u32 workgroup_id() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 thread_id() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 wave_id() { return __builtin_amdgcn_readfirstlane(thread_id()) / kLanes; }

// Computed afresh at each use, so that nothing derived from it holds a register through a loop.
DEVICE u32 lane_id() {
  u32 zero = 0;
  pin(zero);
  return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, zero));
}

// ---- Between waves ----

// Orders LDS alone: loads from memory stay in flight across it.
DEVICE void barrier() {
  keep_order();
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
  keep_order();
}

template <int kPriority>
DEVICE void set_priority() {
  __builtin_amdgcn_s_setprio(kPriority);
}

// ---- Between lanes ----

DEVICE bool any_lane(bool condition) { return __builtin_amdgcn_ballot_w64(condition) != 0; }

DEVICE float from_lane(u32 lane, float value) {
  return bits_as<float>(__builtin_amdgcn_ds_bpermute(4 * lane, bits_as<int>(value)));
}

// Each run of four lanes takes the value of its lane kIndex.
template <int kIndex>
DEVICE u64 from_quad_lane(u64 value) {
  const auto move = [](u32 word) -> u32 {
    return __builtin_amdgcn_mov_dpp(word, kIndex * 0b01010101, 0xf, 0xf, true);
  };
  return bits_as<u64>(u32x2{move(value), move(value >> 32)});
}

// ---- Arithmetic ----

DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float log2(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

DEVICE float fmax(float a, float b) { return __builtin_fmaxf(a, b); }  // skips a NaN

// One 16-bit half of each word, with `first`'s in the low half of the result.
DEVICE u32 low_halves(u32 first, u32 second) {
  return __builtin_amdgcn_perm(second, first, 0x05040100);
}
DEVICE u32 high_halves(u32 first, u32 second) {
  return __builtin_amdgcn_perm(second, first, 0x07060302);
}

// c + a b for 16x16 matrices. Lane l holds k = 4 (l / 16) + 0..3 of row l % 16 of a and of column
// l % 16 of b, and rows 4 (l / 16) + 0..3 of column l % 16 of c.
DEVICE f32x4 mfma_bf16(u32x2 a, u32x2 b, f32x4 c) {
  using i16x4 = short __attribute__((ext_vector_type(4)));
  return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bits_as<i16x4>(a), bits_as<i16x4>(b), c, 0, 0,
                                                   0);
}

// ---- Memory ----

// A window on memory, the same for all lanes. Beyond its end loads give 0 and stores are dropped.
// Its base has 64 bits, so moving the window reaches any address with 32-bit offsets.
class Window {
 public:
  DEVICE Window(u64 base, u32 bytes)
      : resource_(__builtin_amdgcn_make_buffer_rsrc((void*)base, 0, bytes, kRawDwords)) {}

  DEVICE u32 load4(u32 offset) const {
    return __builtin_amdgcn_raw_buffer_load_b32(resource_, offset, 0, 0);
  }
  DEVICE u32x4 load16(u32 offset) const {
    return __builtin_amdgcn_raw_buffer_load_b128(resource_, offset, 0, 0);
  }
  DEVICE void store16(u32 offset, u32x4 data) const {
    __builtin_amdgcn_raw_buffer_store_b128(data, resource_, offset, 0, 0);
  }

 private:
  static constexpr u32 kRawDwords = 4 << 15;  // any data format but 0, which means "unbound"
  __amdgpu_buffer_rsrc_t resource_;
};

}  // namespace wavepair
