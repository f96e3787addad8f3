// The variants for gfx950 (MI355X) whose P and V are in FP8, and their passes. common/config.h says
// what a config is.

#include "gfx950/kv_loader.h"
#include "gfx950/mainloop.h"
#include "gfx950/pv_fp8.h"
#include "gfx950/qk_8bit.h"
#include "gfx950/qk_mx.h"
#include "quant/quantize_kv.h"
#include "quant/smoothing.h"
#include "softmax/block_scaled.h"
#include "softmax/folded.h"

namespace wavepair {

using Fp8Layout = Layout32x32</*keys=*/128, /*head dim of V=*/128>;

using Pv = PvFp8<Fp8Layout>;
using Lean = BlockScaledSoftmax<Fp8Layout, Pv, LeanP>;
using Exact = BlockScaledSoftmax<Fp8Layout, Pv, ExactP>;
using Folded = FoldedSoftmax<Fp8Layout, Pv>;

template <class QkUnit, class SoftmaxUnit, template <class, class> class KvLoader = ContiguousKv>
struct Fp8Pv {
  using Layout = Fp8Layout;
  using QK = QkUnit;
  using PV = Pv;
  using Softmax = SoftmaxUnit;
  using Loader = KvLoader<Layout, QK>;
  using Blocks = typename Loader::Blocks;
  using Scales = BlockScales<Layout::kBlockN>;
};

#define KERNELS_FOR(name, LeanSoftmax, ...)                                          \
  ATTENTION_KERNEL(attention_##name##_lean, Fp8Pv<__VA_ARGS__, LeanSoftmax>)         \
  ATTENTION_KERNEL(attention_##name##_exact, Fp8Pv<__VA_ARGS__, Exact>)              \
  PASS_KERNEL(quantize_##name##_bf16, QuantizeKv<__bf16, Fp8Pv<__VA_ARGS__, Exact>>) \
  PASS_KERNEL(quantize_##name##_fp16, QuantizeKv<_Float16, Fp8Pv<__VA_ARGS__, Exact>>)

KERNELS_FOR(128, Lean, QkFp8<128>)
KERNELS_FOR(192, Lean, QkFp8<192>)
KERNELS_FOR(int8, Lean, QkInt8<128>)
KERNELS_FOR(mxfp6, Folded, QkMx<Format::kMxfp6, 128>)
KERNELS_FOR(mxfp4, Folded, QkMx<Format::kMxfp4, 128>)

// Only FP8 is read from a cache. Other keys come from the pass, which gathers pages.
ATTENTION_KERNEL(paged_attention_128_lean, Fp8Pv<QkFp8<128>, Lean, PagedKv>)
ATTENTION_KERNEL(paged_attention_128_exact, Fp8Pv<QkFp8<128>, Exact, PagedKv>)
ATTENTION_KERNEL(paged_attention_192_lean, Fp8Pv<QkFp8<192>, Lean, PagedKv>)
ATTENTION_KERNEL(paged_attention_192_exact, Fp8Pv<QkFp8<192>, Exact, PagedKv>)

ATTENTION_KERNEL(sparse_attention_fp8, Fp8Pv<QkFp8<128>, Lean, ListedKv>)
ATTENTION_KERNEL(sparse_attention_int8, Fp8Pv<QkInt8<128>, Lean, ListedKv>)
ATTENTION_KERNEL(sparse_attention_mxfp6, Fp8Pv<QkMx<Format::kMxfp6, 128>, Folded, ListedKv>)

PASS_KERNEL(smooth_128_bf16, Smooth<__bf16, 128>)
PASS_KERNEL(smooth_128_fp16, Smooth<_Float16, 128>)
PASS_KERNEL(smooth_192_bf16, Smooth<__bf16, 192>)
PASS_KERNEL(smooth_192_fp16, Smooth<_Float16, 192>)

}  // namespace wavepair
