// Hints that steer the compiler's scheduling and register allocation. They emit no instruction.
#pragma once

#include "isa/types.h"

#define LIKELY(condition) __builtin_expect(bool(condition), true)
#define UNLIKELY(condition) __builtin_expect(bool(condition), false)

namespace wavepair {

// No instruction is scheduled across this point.
DEVICE void sched_barrier() { __builtin_amdgcn_sched_barrier(0); }

// The value is in a VGPR by this point, and nothing that depends on it is computed earlier.
template <class T>
DEVICE void pin_vgpr(T& value) {
  asm volatile("" : "+v"(value));
}

// The same for a wave-uniform value, in an SGPR.
template <class T>
DEVICE T pin_sgpr(T value) {
  asm volatile("" : "+s"(value));
  return value;
}

// The value's VGPRs are not given to another value before this point.
template <class T>
DEVICE void keep_alive(const T& value) {
  asm volatile("" ::"v"(value));
}

// Whatever a register holds: it ends a live range, or spares the copy for a tied operand.
template <class T>
DEVICE T undefined() {
  return __builtin_nondeterministic_value(T());
}

// These scalar loads complete by this point, under one wait. Left alone, the compiler sinks each
// to its first use and waits for it there.
template <class... T>
DEVICE void wait_scalar_loads(const T&... values) {
  const auto each_word = []<class V>(const V& value, auto visit) {
    UNROLL for (u32 i = 0; i < sizeof(V) / 4; ++i) visit(((const u32*)&value)[i]);
  };
  u32 words[(sizeof(T) + ...) / 4], count = 0;
  (each_word(values, [&](u32 word) { words[count++] = word; }), ...);
  sched_barrier();
  UNROLL for (u32 word : words) asm volatile("" ::"s"(word));
}

// One wait state, across which nothing moves.
DEVICE void wait_state() {
  sched_barrier();
  asm volatile("s_nop 0");
  sched_barrier();
}

// An 8-byte instruction that straddles a 32-byte fetch issues 4 cycles late. A run of them that
// starts here never straddles.
template <int kLog2Bytes = 3>
DEVICE void align_code() {
  sched_barrier();
  asm volatile(".p2align %0" ::"n"(kLog2Bytes));
  sched_barrier();
}

// For wave-uniform values. Left alone, the compiler fuses the two steps into v_med3, and then needs
// a waterfall loop wherever that VGPR is part of a buffer resource.
template <class T>
DEVICE T scalar_clamp(T value, T low, T high) {
  T capped = min(value, high);
  asm("" : "+s"(capped));
  return max(capped, low);
}

// The kernel's argument, loaded afresh at each call, so that its fields hold no SGPR through a
// loop.
template <class T>
DEVICE const T& reload_kernarg() {
  auto* argument = (Constant<T>*)__builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(argument));
  return *(const T*)argument;
}

}  // namespace wavepair
