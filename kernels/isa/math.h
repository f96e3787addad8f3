// Arithmetic that is one instruction on both chips.
#pragma once

#include "isa/types.h"

namespace wavepair {

DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float log2(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float fabs(float x) { return __builtin_fabsf(x); }
DEVICE float add(float a, float b) { return a + b; }

DEVICE float fmax(float a, float b) { return __builtin_fmaxf(a, b); }  // skips a NaN

DEVICE float med3(float a, float b, float c) { return __builtin_amdgcn_fmed3f(a, b, c); }

// Keeps a NaN. On gfx942 it takes three instructions.
DEVICE float maximum(float a, float b) { return __builtin_elementwise_maximum(a, b); }

// x if it is finite, and otherwise NaN, since Inf * 0 is NaN.
DEVICE float inf_to_nan(float x) { return fma(x, 0, x); }

// The product of the factors' low 24 bits, in a quarter of the time of a full one.
DEVICE u32 mul_u24(u32 a, u32 b) {
  u32 product = (a & 0xffffff) * (b & 0xffffff);
  asm("" : "+v"(product));  // or a user of only the low bits would make it a full product again
  return product;
}

// All ones if the bit is set, else zero. It is hidden from the compiler, which would turn a use as
// a bit mask into a compare and select.
DEVICE u32 sign_extend_bit(u32 word, int bit) {
  u32 all = int(word << (31 - bit)) >> 31;
  asm("" : "+v"(all));
  return all;
}

// -inf if the bit is set, else x. It takes two instructions, and a compare's wait states are
// spared.
DEVICE float hide_if_bit(float x, u32 word, int bit) {
  const u32 all = sign_extend_bit(word, bit);
  u32 hidden = bit_cast<u32>(-kInfinity);
  asm("" : "+s"(hidden));  // as a literal it would take an instruction of its own
  return bit_cast<float>((all & hidden) | (~all & bit_cast<u32>(x)));
}

// v_perm_b32: parts of two words, with `first`'s in the low half of the result.
DEVICE u32 low_halves(u32 first, u32 second) {
  return __builtin_amdgcn_perm(second, first, 0x05040100);
}
DEVICE u32 high_halves(u32 first, u32 second) {
  return __builtin_amdgcn_perm(second, first, 0x07060302);
}
DEVICE u32 even_bytes(u32 first, u32 second) {
  return __builtin_amdgcn_perm(second, first, 0x06040200);
}

DEVICE u32 odd_bytes(u32 first, u32 second) {
  return __builtin_amdgcn_perm(second, first, 0x07050301);
}

// Two values in [0, 1] as 16-bit multiples of 1 / 65535, saturated. Its rounding is not documented.
DEVICE u32 pack_unorm16(float low, float high) {
  return bit_cast<u32>(__builtin_amdgcn_cvt_pknorm_u16(low, high));
}

// `Half` is __bf16 or _Float16, rounded to nearest even. For bf16, only gfx950 has the instruction.
template <class Half>
DEVICE u32 pack_16bit(float low, float high) {
  return bit_cast<u32>(__builtin_convertvector(f32x2{low, high}, Vector<Half, 2>));
}

template <bool kHighHalf>
DEVICE f32x2 unpack_fp8(u32 word) {
  return __builtin_amdgcn_cvt_pk_f32_fp8(word, kHighHalf);
}

// Two FP8 codes into one half of `word`, rounded to nearest even. They are NaN beyond the format's
// range: 464 for e4m3fn, and 248 for e4m3fnuz.
template <bool kHighHalf>
DEVICE u32 pack_fp8(float a, float b, u32 word) {
  return __builtin_amdgcn_cvt_pk_fp8_f32(a, b, word, kHighHalf);
}

}  // namespace wavepair
