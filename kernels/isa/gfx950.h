// Instructions that only gfx950 has.
#pragma once

#include "isa/hints.h"
#include "isa/math.h"

namespace wavepair {

constexpr int kLdsBytes = 160 * 1024;

DEVICE float maximum_magnitude(float a, float b) { return maximum(a, b); }

// ---- Memory and lanes ----

// Starts a direct load of 16 bytes from `address + immediate` to `lds + 16 * lane`. With the
// builtin, the compiler would finish every such load before any read of LDS. It cannot see this
// one, so the caller must `wait_vmcnt`. The s_nop is the wait state after a write of M0.
DEVICE void load16_to_lds(u64 address, int immediate, u32 lds) {
  asm volatile("s_nop 0\nglobal_load_lds_dwordx4 %0, off offset:%1" ::"v"(address), "i"(immediate),
               "{m0}"(lds - immediate)
               : "memory");
}

DEVICE u32x4 ds_read_b128(u32 lds) { return *(Shared<u32x4>*)u64(lds); }

// Transposing reads. Each lane points at 8 bytes. Laid end to end, those of 16 lanes are a
// row-major matrix of 16 columns (8 rows of bytes, or 4 of 16-bit values), of which each lane gets
// one.
DEVICE u32x2 ds_read_tr_b8(u32 lds) {
  return bit_cast<u32x2>(__builtin_amdgcn_ds_read_tr8_b64_v2i32((Shared<Vector<int, 2>>*)u64(lds)));
}
DEVICE u32x2 ds_read_tr_b16(u32 lds) {
  return bit_cast<u32x2>(
      __builtin_amdgcn_ds_read_tr16_b64_v4i16((Shared<Vector<short, 4>>*)u64(lds)));
}

// The odd runs of kRun lanes in `a` trade places with the even runs in `b`.
template <int kRun>
DEVICE u32x2 permlane_swap(u32 a, u32 b) {
  static_assert(kRun == 16 || kRun == 32, "the chip swaps runs of 16 or 32 lanes");
  return kRun == 32 ? __builtin_amdgcn_permlane32_swap(a, b, false, false)
                    : __builtin_amdgcn_permlane16_swap(a, b, false, false);
}

// ---- FP8: OCP's e4m3fn, up to 448 ----

constexpr bool kFp8IsFnuz = false;
constexpr u32 kFp8TopExponent = 7;  // [2^7, 2^8) is the last octave that it has whole

// As `pack_fp8`, for a / unit and b / unit, where unit is a power of two.
template <bool kHighHalf>
DEVICE u32 pack_scaled_fp8(float a, float b, float unit, u32 word) {
  return bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_fp8_f32(bit_cast<Vector<short, 2>>(word), a,
                                                                b, unit, kHighHalf));
}

// ---- FP6 and FP4 ----

// The codes of a[0], b[0], a[1], b[1], ... over `unit`, a power of two. They round to nearest even,
// and saturate. The builtin lets the result overlap a source, which the instruction does not.
DEVICE Vector<u32, 6> pack_fp6(f32x16 a, f32x16 b, float unit) {
  Vector<u32, 6> codes;
  asm("v_cvt_scalef32_2xpk16_fp6_f32 %0, %1, %2, %3" : "=&v"(codes) : "v"(a), "v"(b), "v"(unit));
  return codes;
}

template <int kByte = 3>
DEVICE u32x4 pack_fp4(f32x16 a, f32x16 b, float unit) {
  u32x4 codes = undefined<u32x4>();
  if constexpr (kByte > 0) codes = pack_fp4<kByte - 1>(a, b, unit);
  UNROLL for (int i = 0; i < 4; ++i) {
    codes[i] = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes[i], a[4 * i + kByte],
                                                        b[4 * i + kByte], unit, kByte);
  }
  return codes;
}

// ---- Matrix instructions. Each returns c + a b. ----
//
// No manual forbids overwriting a, b or a scale straight after an MFMA, but no attention binary
// that has run on this chip does it within 4 wait states. Ours stay within that, and a test checks
// the disassembly. The main loop uses `keep_alive`, which costs no instruction; other code calls
// this function.
template <class Tile, class Factor>
DEVICE Tile hold_inputs(Tile result, const Factor& a, const Factor& b) {
  asm volatile("s_nop 3" : "+v"(result) : "v"(a), "v"(b));
  return result;
}

// 32 cycles. Lane l holds half l / 32 of the values of k, for row l % 32 of a and for column l % 32
// of b. Its element r of c is row 8 (r / 4) + 4 (l / 32) + r % 4 of that column.
template <class Half>
DEVICE f32x16 mfma_32x32x16(u32x4 a, u32x4 b, f32x16 c) {
  const auto x = bit_cast<Vector<Half, 8>>(a), y = bit_cast<Vector<Half, 8>>(b);
  if constexpr (__is_same(Half, __bf16)) {
    return __builtin_amdgcn_mfma_f32_32x32x16_bf16(x, y, c, 0, 0, 0);
  } else {
    return __builtin_amdgcn_mfma_f32_32x32x16_f16(x, y, c, 0, 0, 0);
  }
}

// 16 cycles. Lane l holds quarter l / 16 of the values of k, for row l % 16 of a and for column
// l % 16 of b, and rows 4 (l / 16) + 0..3 of that column of c.
//
// The builtin lets a chain of these wander through other registers, whose reuse then costs wait
// states. This keeps c in place, but the compiler adds no wait states around it: it needs 2 after
// a vector instruction writes a, b or c, and 8 before one touches c.
template <class Half>
DEVICE f32x4 mfma_16x16x32(u32x4 a, u32x4 b, f32x4 c) {
  if constexpr (__is_same(Half, __bf16)) {
    asm volatile("v_mfma_f32_16x16x32_bf16 %0, %1, %2, %0" : "+v"(c) : "v"(a), "v"(b));
  } else {
    asm volatile("v_mfma_f32_16x16x32_f16 %0, %1, %2, %0" : "+v"(c) : "v"(a), "v"(b));
  }
  return c;
}

// 32 cycles, in the layout of `mfma_32x32x16`. c and the result are int32, in the type of a tile.
DEVICE f32x16 mfma_32x32x32_i8(u32x4 a, u32x4 b, f32x16 c) {
  using Codes = Vector<int, 4>;
  return bit_cast<f32x16>(__builtin_amdgcn_mfma_i32_32x32x32_i8(
      bit_cast<Codes>(a), bit_cast<Codes>(b), bit_cast<Vector<int, 16>>(c), 0, 0, 0));
}

// The same, with every element of c the bits of 1 / (2 pi), which is an inline constant. With the
// builtin, the compiler fills 16 registers with it. It adds no wait states here either.
DEVICE f32x16 mfma_32x32x32_i8_from_inv_2pi(u32x4 a, u32x4 b) {
  f32x16 c;
  asm volatile("v_mfma_i32_32x32x32_i8 %0, %1, %2, 0.15915494" : "=&v"(c) : "v"(a), "v"(b));
  return c;
}

enum MfmaFormat { kE4m3 = 0, kE2m3 = 2, kE2m1 = 4 };

// The scaled MFMA, in the layout of `mfma_32x32x16`: 64 cycles if a factor is e4m3, and
// otherwise 32. A lane's values of a are scaled by 2^(e - 127), with e in byte kByte of its
// `a_scale`, and those of b likewise by byte 0 of `b_scale`. In e4m3 the two lanes of a row must
// agree on it.
template <int kByte, MfmaFormat kA = kE4m3, MfmaFormat kB = kE4m3>
DEVICE f32x16 mfma_scaled_32x32x64(u32x8 a, u32 a_scale, u32x8 b, u32 b_scale, f32x16 c) {
  using Codes = Vector<int, 8>;
  c = __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(bit_cast<Codes>(a), bit_cast<Codes>(b), c, kA,
                                                      kB, kByte, a_scale, 0, b_scale);
  // The compiler does not know that this result must not overlap its factors, so they outlive it.
  asm volatile("" : "+v"(c) : "v"(a), "v"(a_scale), "v"(b), "v"(b_scale));
  return c;
}

// 16 cycles, for e4m3 with a sparse a: it holds two of every four values of k, and each 4 bits of
// `indices` say which two.
DEVICE f32x4 smfmac_16x16x128_fp8(u32x4 a, u32 indices, u32x8 b, f32x4 c) {
  return __builtin_amdgcn_smfmac_f32_16x16x128_fp8_fp8(
      bit_cast<Vector<int, 4>>(a), bit_cast<Vector<int, 8>>(b), c, indices, 0, 0);
}

}  // namespace wavepair
