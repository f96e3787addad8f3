// The configs for gfx950 (MI355X) whose P and V are in FP8. common/config.h says what a config is.
#pragma once

#include "gfx950/kv_loader.h"
#include "gfx950/mainloop.h"
#include "gfx950/pv_fp8.h"
#include "gfx950/qk_8bit.h"
#include "quant/quantize_kv.h"
#include "quant/smoothing.h"
#include "softmax/block_scaled.h"

namespace wavepair {

template <class Layout, class PV>
using Lean = BlockScaledSoftmax<Layout, PV, LeanP>;
template <class Layout, class PV>
using Exact = BlockScaledSoftmax<Layout, PV, ExactP>;

template <class QkUnit, template <class, class> class SoftmaxUnit,
          template <class, class> class KvLoader = ContiguousKv>
struct Fp8Pv {
  static constexpr int kDimV = QkUnit::kHeadDim == 192 ? 128 : QkUnit::kHeadDim;
  using Layout = Layout32x32</*keys=*/kDimV <= 128 ? 128 : 64, kDimV>;
  using QK = QkUnit;
  using PV = PvFp8<Layout>;
  using Softmax = SoftmaxUnit<Layout, PV>;
  using Loader = KvLoader<Layout, QK>;
  using Blocks = typename Loader::Blocks;
  using Scales = BlockScales<Layout::kBlockN>;
};

}  // namespace wavepair

#define QUANTIZED_KERNELS(name, LeanSoftmax, ...)                                    \
  ATTENTION_KERNEL(attention_##name##_lean, Fp8Pv<__VA_ARGS__, LeanSoftmax>)         \
  ATTENTION_KERNEL(attention_##name##_exact, Fp8Pv<__VA_ARGS__, Exact>)              \
  PASS_KERNEL(quantize_##name##_bf16, QuantizeKv<__bf16, Fp8Pv<__VA_ARGS__, Exact>>) \
  PASS_KERNEL(quantize_##name##_fp16, QuantizeKv<_Float16, Fp8Pv<__VA_ARGS__, Exact>>)
