// The bf16 and fp16 configs for gfx950 (MI355X). common/config.h says what a config is. Each head
// dim has a .hip file of its own, so that they compile side by side.
#pragma once

#include "gfx950/kv_loader.h"
#include "gfx950/mainloop.h"
#include "gfx950/pv_16bit.h"
#include "gfx950/qk_16bit.h"
#include "quant/scales.h"
#include "quant/widen_kv.h"
#include "softmax/lazy.h"

namespace wavepair {

// A block of V has 16 KB at every head dim, and so takes as many matrix cycles.
template <int kDim, int kDimV = kDim == 192 ? 128 : kDim>
using Tiling = Layout32x32</*keys=*/8192 / kDimV, kDimV>;

template <class Half, int kDim, template <class, class> class KvLoader>
struct Config16Bit {
  using Layout = Tiling<kDim>;
  using QK = Qk16Bit<Half, kDim>;
  using PV = Pv16Bit<Layout, Half>;
  using Softmax = LazySoftmax<Layout, PV>;
  using Loader = KvLoader<Layout, QK>;
  using Blocks = typename Loader::Blocks;
  using Scales = TensorScales;
};

}  // namespace wavepair

#define DENSE_KERNELS(name, Half, dim)                                        \
  ATTENTION_KERNEL(attention_##name, Config16Bit<Half, dim, ContiguousKv>)    \
  ATTENTION_KERNEL(paged_attention_##name, Config16Bit<Half, dim, PagedKv>)   \
  EXPORT_KERNEL(combine_##name, combine_info<Tiling<dim>>(kFormatOf<Half>)) { \
    Combine<Tiling<dim>>::run(params, pack_16bit<Half>);                      \
  }
