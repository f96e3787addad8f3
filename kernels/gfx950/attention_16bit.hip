// The bf16 and fp16 variants for gfx950 (MI355X). common/config.h says what a config is.

#include "common/key_mask.h"
#include "gfx950/kv_loader.h"
#include "gfx950/mainloop.h"
#include "gfx950/pv_16bit.h"
#include "gfx950/qk_16bit.h"
#include "quant/scales.h"
#include "quant/widen_kv.h"
#include "softmax/lazy.h"

namespace wavepair {

// A block of 64 keys has the bytes, and the matrix cycles, of 128 in FP8.
using Hd128Layout = Layout32x32</*keys=*/64, /*head dim of V=*/128>;

template <class Half, template <class> class KvLoader>
struct Hd128 {
  using Layout = Hd128Layout;
  using QK = Qk16Bit<Half, 128>;
  using PV = Pv16Bit<Layout, Half>;
  using Softmax = LazySoftmax<Layout, PV>;
  using Loader = KvLoader<Layout>;
  using Blocks = typename Loader::Blocks;
  using Scales = TensorScales;
};

ATTENTION_KERNEL(attention_bf16, Hd128<__bf16, ContiguousKv>)
ATTENTION_KERNEL(attention_fp16, Hd128<_Float16, ContiguousKv>)
ATTENTION_KERNEL(paged_attention_bf16, Hd128<__bf16, PagedKv>)
ATTENTION_KERNEL(paged_attention_fp16, Hd128<_Float16, PagedKv>)

ATTENTION_KERNEL(sparse_attention_bf16, Hd128<__bf16, ListedKv>)
ATTENTION_KERNEL(sparse_attention_fp16, Hd128<_Float16, ListedKv>)

PASS_KERNEL(list_keys, ListKeys)
PASS_KERNEL(widen_bf16, WidenKv<__bf16, Hd128<__bf16, ContiguousKv>>)
PASS_KERNEL(widen_fp16, WidenKv<_Float16, Hd128<_Float16, ContiguousKv>>)

}  // namespace wavepair
