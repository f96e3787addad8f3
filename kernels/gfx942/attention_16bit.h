// The bf16 and fp16 configs for gfx942 (MI300X). common/config.h says what a config is. Each head
// dim has a .hip file of its own, so that they compile side by side.
#pragma once

#include "gfx942/mainloop.h"
#include "gfx942/pv_16bit.h"
#include "gfx942/qk_16bit.h"
#include "quant/scales.h"
#include "quant/widen_kv.h"
#include "softmax/lazy.h"

namespace wavepair {

template <class Half, int kDim, template <class, int> class KvLoader,
          Rounding kRounding = Rounding::kNearestEven>
struct Config16Bit {
  using Layout = Tiling<kDim>;
  using QK = Qk16Bit<Layout, Half, kDim>;
  using PV = Pv16Bit<Layout, Half, kRounding>;
  using Softmax = LazySoftmax<Layout, PV>;
  using Loader = KvLoader<QK, Layout::kBlockN>;
  using Blocks = typename Loader::Blocks;
  using Scales = TensorScales;
};

}  // namespace wavepair

#define DENSE_KERNELS(name, Half, dim, rule)                                                  \
  ATTENTION_KERNEL(attention_##name, Config16Bit<Half, dim, ContiguousKv, Rounding::rule>)    \
  ATTENTION_KERNEL(paged_attention_##name, Config16Bit<Half, dim, PagedKv, Rounding::rule>)   \
  EXPORT_KERNEL(combine_##name, combine_info<Tiling<dim>>(kFormatOf<Half>, Rounding::rule)) { \
    Combine<Tiling<dim>>::run(params, pack_output<Half, Rounding::rule>);                     \
  }
