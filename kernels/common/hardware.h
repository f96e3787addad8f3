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
using u32x8 = u32 __attribute__((ext_vector_type(8)));
using f32x2 = float __attribute__((ext_vector_type(2)));
using f32x4 = float __attribute__((ext_vector_type(4)));
using f32x16 = float __attribute__((ext_vector_type(16)));

template <class T>
using Global = T __attribute__((address_space(1)));
template <class T>
using Constant = const T __attribute__((address_space(4)));  // read through the scalar cache
template <class T>
using Shared = T __attribute__((address_space(3)));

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

// The same for a value that all lanes share.
template <class T>
DEVICE T here(T value) {
  asm volatile("" : "+s"(value));
  return value;
}

// These scalar values are loaded by this point, all at once. Left alone, the compiler loads each
// where it is first used, and waits for it there.
template <class... T>
DEVICE void load_together(const T&... values) {
  const auto each_word = []<class V>(const V& value, auto visit) {
    UNROLL for (u32 i = 0; i < sizeof(V) / 4; ++i) visit(((const u32*)&value)[i]);
  };
  u32 words[(sizeof(T) + ...) / 4], count = 0;
  (each_word(values, [&](u32 word) { words[count++] = word; }), ...);
  __builtin_amdgcn_sched_barrier(0);
  UNROLL for (u32 word : words) asm volatile("" ::"s"(word));
}

// An 8-byte instruction that spans two 32-byte fetches issues late. A run that starts here has
// none.
DEVICE void align_code() { asm volatile(".p2align 3"); }

// Whatever a register holds.
template <class T>
DEVICE T any_value() {
  return __builtin_nondeterministic_value(T());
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

// The kernel's argument, read afresh at each call, so that its fields hold no register through a
// loop.
template <class T>
DEVICE const T& reread_argument() {
  auto* argument = (Constant<T>*)__builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(argument));
  return *(const T*)argument;
}

// Reads a word of every line, so that the misses overlap.
template <class T>
DEVICE void warm_scalar_cache(const T& object) {
  constexpr u32 kLineWords = 16, kWords = sizeof(T) / 4;
  u32 words[kWords / kLineWords + 2];
  UNROLL for (u32 i = 0; i < sizeof(words) / 4; ++i) {
    words[i] = ((const u32*)&object)[min(i * kLineWords, kWords - 1)];
  }
  load_together(words);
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

DEVICE u64 lanes_where(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }
DEVICE bool any_lane(bool condition) { return lanes_where(condition) != 0; }

DEVICE u32 of_lane(u32 lane, u32 value) { return __builtin_amdgcn_readlane(value, lane); }

// For a value that all lanes share: moves it to a scalar register.
DEVICE float uniform(float value) {
  return bits_as<float>(__builtin_amdgcn_readfirstlane(bits_as<int>(value)));
}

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

// Of the factors' low 24 bits. It takes a quarter of the time of a full product.
DEVICE u32 multiply_24(u32 a, u32 b) {
  u32 product = (a & 0xffffff) * (b & 0xffffff);
  asm("" : "+v"(product));  // or a user of only the low bits would make it a full product again
  return product;
}

// All ones if the bit is set, else zero. The compiler cannot see that, or it would compare instead.
DEVICE u32 spread_bit(u32 word, int bit) {
  u32 all = int(word << (31 - bit)) >> 31;
  asm("" : "+v"(all));
  return all;
}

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

  // The compiler does not see this load either. Its result may be used after `await_memory` and
  // then `pin`. The no-op gives a window that came from a vector register its wait states.
  DEVICE u32 start_load4(u32 offset) const {
    u32 word;
    asm volatile("s_nop 4\nbuffer_load_dword %0, %1, %2, 0 offen"
                 : "=v"(word)
                 : "v"(offset), "s"(resource_)
                 : "memory");
    return word;
  }

  // As the function `copy16_to_lds` below.
  template <int kOffset>
  DEVICE void copy16_to_lds(u32 offset, u32 lds) const {
    asm volatile("s_nop 0\nbuffer_load_dwordx4 %0, %1, 0 offen offset:%2 lds" ::"v"(offset),
                 "s"(resource_), "n"(kOffset), "{m0}"(lds - kOffset)
                 : "memory");
  }

 private:
  static constexpr u32 kRawDwords = 4 << 15;  // any data format but 0, which means "unbound"
  __amdgpu_buffer_rsrc_t resource_;
};

// ---- gfx950 only ----

// Starts to copy 16 bytes from `address + kOffset` to `lds + 16 * lane`. With the builtin, the
// compiler would finish every copy before any read of LDS; these it does not see, so the caller
// must `await_memory`. The no-op is the wait state after a write of M0.
template <int kOffset>
DEVICE void copy16_to_lds(u64 address, u32 lds) {
  asm volatile("s_nop 0\nglobal_load_lds_dwordx4 %0, off offset:%1" ::"v"(address), "n"(kOffset),
               "{m0}"(lds - kOffset)
               : "memory");
}

// Waits until all but the wave's latest kPending loads, copies and stores are done.
template <int kPending>
DEVICE void await_memory() {
  asm volatile("s_waitcnt vmcnt(%0)" ::"n"(kPending) : "memory");
}

// For waves that write LDS only through those copies: it waits for nothing but the other waves.
DEVICE void bare_barrier() {
  keep_order();
  asm volatile("" ::: "memory");
  __builtin_amdgcn_s_barrier();
  asm volatile("" ::: "memory");
  keep_order();
}

// Lanes 2 r and 2 r + 1 of each run of 16 point at the two halves of row r of an 8x16 matrix of
// bytes. Lane c of the run gets column c.
DEVICE u32x2 read_byte_column(u32 lds) {
  using i32x2 = int __attribute__((ext_vector_type(2)));
  return bits_as<u32x2>(__builtin_amdgcn_ds_read_tr8_b64_v2i32((Shared<i32x2>*)u64(lds)));
}

// The odd runs of kRun lanes in `a` trade places with the even runs in `b`.
template <int kRun>
DEVICE u32x2 swap_runs(u32 a, u32 b) {
  return kRun == 32 ? __builtin_amdgcn_permlane32_swap(a, b, false, false)
                    : __builtin_amdgcn_permlane16_swap(a, b, false, false);
}

DEVICE float maximum(float a, float b) { return __builtin_elementwise_maximum(a, b); }  // keeps NaN

// Two values as 16-bit fractions of 65535, saturated. How it rounds is not documented.
DEVICE u32 pack_fractions(float low, float high) {
  return bits_as<u32>(__builtin_amdgcn_cvt_pknorm_u16(low, high));
}

DEVICE u32 even_bytes(u32 first, u32 second) {
  return __builtin_amdgcn_perm(second, first, 0x06040200);
}

// Two e4m3 codes in one half of `word`, rounded to nearest even. Beyond 464 they are NaN.
template <bool kHighHalf>
DEVICE u32 insert_fp8(float a, float b, u32 word) {
  return __builtin_amdgcn_cvt_pk_fp8_f32(a, b, word, kHighHalf);
}

// The same for a / unit and b / unit, where unit is a power of two.
template <bool kHighHalf>
DEVICE u32 insert_fp8(float a, float b, float unit, u32 word) {
  using i16x2 = short __attribute__((ext_vector_type(2)));
  return bits_as<u32>(
      __builtin_amdgcn_cvt_scalef32_pk_fp8_f32(bits_as<i16x2>(word), a, b, unit, kHighHalf));
}

// c + a b for 32x32 matrices. Lane l holds half l / 32 of the values of k for row l % 32 of a and
// for column l % 32 of b. Its element r of c is row 8 (r / 4) + 4 (l / 32) + r % 4 of that column.
template <class Half>
DEVICE f32x16 mfma_16bit(u32x4 a, u32x4 b, f32x16 c) {
  using Eight = Half __attribute__((ext_vector_type(8)));
  if constexpr (__is_same(Half, __bf16)) {
    return __builtin_amdgcn_mfma_f32_32x32x16_bf16(bits_as<Eight>(a), bits_as<Eight>(b), c, 0, 0,
                                                   0);
  } else {
    return __builtin_amdgcn_mfma_f32_32x32x16_f16(bits_as<Eight>(a), bits_as<Eight>(b), c, 0, 0, 0);
  }
}

// The same for e4m3. Each row of a is scaled by 2^(e - 127), with e in byte kByte of its lanes'
// `a_scale`, and each column of b likewise by byte 0 of `b_scale`.
template <int kByte>
DEVICE f32x16 mfma_fp8(u32x8 a, u32 a_scale, u32x8 b, u32 b_scale, f32x16 c) {
  using i32x8 = int __attribute__((ext_vector_type(8)));
  c = __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(bits_as<i32x8>(a), bits_as<i32x8>(b), c, 0, 0,
                                                      kByte, a_scale, 0, b_scale);
  // The compiler does not know that this result must not overlap its factors, so they outlive it.
  asm volatile("" : "+v"(c) : "v"(a), "v"(a_scale), "v"(b), "v"(b_scale));
  return c;
}

// c + a b for 16x16 matrices of e4m3, where a keeps two of every four values, at `places`.
DEVICE f32x4 sparse_mfma_fp8(u32x4 a, u32 places, u32x8 b, f32x4 c) {
  using i32x4 = int __attribute__((ext_vector_type(4)));
  using i32x8 = int __attribute__((ext_vector_type(8)));
  return __builtin_amdgcn_smfmac_f32_16x16x128_fp8_fp8(bits_as<i32x4>(a), bits_as<i32x8>(b), c,
                                                       places, 0, 0);
}

}  // namespace wavepair
