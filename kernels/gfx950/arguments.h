// The one argument of the FP8 kernels. backend/wavepair/paths/hip/fp8_arguments.py mirrors it.
#pragma once

#include "common/tile.h"

namespace wavepair {

enum class Format : u32 { kBf16, kFp16, kFp8 };

// The caller's factor for an FP8 tensor: fp32 [sequence, head], with strides in bytes.
struct Descale {
  u64 base;  // or 0 for a factor of 1
  u32 sequence_stride;
  u32 head_stride;

  DEVICE float of(u32 sequence, u32 head) const {
    return base ? *(Constant<float>*)(base + (sequence * sequence_stride + head * head_stride)) : 1;
  }
};

// For attention, k and v are FP8. For quantization they are the 16-bit source.
struct Fp8Arguments : Arguments {
  Tensor k8, v8;  // what quantization writes
  Tensor scales;  // a row is a word for one block of keys; see scales.h. Its base may be 0
  Tensor means;   // one 16-bit row for each sequence and head, taken from every key. Likewise
  Descale q_descale, k_descale, v_descale;
  Format format;   // of q and of a 16-bit source; the output is fp16 if they are, else bf16
  u32 rotates;     // Q and K
  u32 jobs;        // see queue.h
  u32 workgroups;  // in the grid
  u32 rounds;      // jobs / workgroups, rounded up
};

}  // namespace wavepair
