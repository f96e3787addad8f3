// The bf16 variants for gfx942 (MI300X). common/config.h says what a config is.

#include "gfx942/mainloop.h"
#include "gfx942/pv_16bit.h"
#include "gfx942/qk_16bit.h"
#include "quant/scales.h"
#include "quant/widen_kv.h"
#include "softmax/lazy.h"

namespace wavepair {

// 48 queries are the most that fit in 256 registers. Each further 16 cut the LDS reads per MFMA.
using Hd128Layout = Layout16x16</*queries=*/48, /*keys=*/64, /*head dim of V=*/128>;

template <Rounding kRounding, template <class, int> class KvLoader>
struct Bf16Hd128 {
  using Layout = Hd128Layout;
  using QK = Qk16Bit<Layout, 128>;
  using PV = Pv16Bit<Layout, kRounding>;
  using Softmax = LazySoftmax<Layout, PV>;
  using Loader = KvLoader<typename QK::Chunk, Layout::kBlockN>;
  using Blocks = typename Loader::Blocks;
  using Scales = TensorScales;
};

#define KERNELS_FOR(name, rounding)                                                   \
  ATTENTION_KERNEL(attention_##name, Bf16Hd128<rounding, ContiguousKv>)               \
  ATTENTION_KERNEL(paged_attention_##name, Bf16Hd128<rounding, PagedKv>)              \
  EXPORT_KERNEL(combine_##name, combine_info<Hd128Layout>(Format::kBf16, rounding)) { \
    Combine<Hd128Layout>::run(params, pack_output<__bf16, rounding>);                 \
  }

KERNELS_FOR(rtne, Rounding::kNearestEven)
KERNELS_FOR(rtna, Rounding::kNearestAway)
KERNELS_FOR(rtz, Rounding::kTowardZero)

ATTENTION_KERNEL(sparse_attention_bf16, Bf16Hd128<Rounding::kNearestEven, ListedKv>)

PASS_KERNEL(widen_bf16, WidenKv<__bf16, Bf16Hd128<Rounding::kNearestEven, ContiguousKv>>)

}  // namespace wavepair
