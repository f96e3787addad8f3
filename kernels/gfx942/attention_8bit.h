// The FP8 and INT8 configs for gfx942 (MI300X). common/config.h says what a config is.
#pragma once

#include "gfx942/mainloop.h"
#include "gfx942/pv_fp8.h"
#include "gfx942/qk_8bit.h"
#include "quant/quantize_kv.h"
#include "quant/smoothing.h"
#include "softmax/sliding.h"

namespace wavepair {

template <class QkFormat, int kDim, class Codes = LeanP,
          template <class, int> class KvLoader = ContiguousKv>
struct Config8Bit {
  using Layout = Tiling<kDim>;
  using QK = Qk8Bit<Layout, QkFormat, kDim>;
  using PV = PvFp8<Layout>;
  using Softmax = SlidingSoftmax<Layout, QK, PV, Codes>;
  using Loader = KvLoader<QK, Layout::kBlockN>;
  using Blocks = typename Loader::Blocks;
  using Scales = BlockScales<Layout::kBlockN>;
};

}  // namespace wavepair

#define QUANTIZED_KERNELS(name, QkFormat, dim)                                       \
  ATTENTION_KERNEL(attention_##name##_lean, Config8Bit<QkFormat, dim, LeanP>)        \
  ATTENTION_KERNEL(attention_##name##_exact, Config8Bit<QkFormat, dim, ExactP>)      \
  PASS_KERNEL(quantize_##name##_bf16, QuantizeKv<__bf16, Config8Bit<QkFormat, dim>>) \
  PASS_KERNEL(quantize_##name##_fp16, QuantizeKv<_Float16, Config8Bit<QkFormat, dim>>)
