// Scalar, vector and address-space types, and the function attributes that every kernel uses.
#pragma once

#define DEVICE __attribute__((device, always_inline)) inline
#define UNROLL _Pragma("unroll")
#define KERNEL(threads) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void

namespace wavepair {

template <class T, int kSize>
using Vector = T __attribute__((ext_vector_type(kSize)));

using u32 = unsigned;
using u64 = unsigned long long;
using u32x2 = Vector<u32, 2>;
using u32x4 = Vector<u32, 4>;
using u32x8 = Vector<u32, 8>;
using f32x2 = Vector<float, 2>;
using f32x4 = Vector<float, 4>;
using f32x16 = Vector<float, 16>;

template <class T>
using Global = T __attribute__((address_space(1)));
template <class T>
using Constant = const T __attribute__((address_space(4)));  // read through the scalar cache
template <class T>
using Shared = T __attribute__((address_space(3)));  // LDS

constexpr int kLanes = 64;
constexpr float kInfinity = __builtin_inff();
constexpr float kLowestFloat = -__FLT_MAX__;

template <class To, class From>
DEVICE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
DEVICE constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
DEVICE constexpr T max(T a, T b) {
  return a > b ? a : b;
}

DEVICE u32x4 concat(u32x2 low, u32x2 high) { return {low[0], low[1], high[0], high[1]}; }

DEVICE u32x8 concat(u32x4 low, u32x4 high) {
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
}

}  // namespace wavepair
