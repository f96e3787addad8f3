// The FP8 variants for gfx950 (MI355X), and their passes. common/config.h says what a config is.

#include "gfx950/kv_loader.h"
#include "gfx950/mainloop.h"
#include "gfx950/pv_fp8.h"
#include "gfx950/qk_fp8.h"
#include "quant/passes.h"
#include "softmax/block_scaled.h"

namespace wavepair {

using Fp8Layout = Layout32x32</*keys=*/128, /*head dim of V=*/128>;

template <int kHeadDim, class Codes, template <int> class KvLoader>
struct Fp8 {
  using Layout = Fp8Layout;
  using QK = QkFp8<kHeadDim>;
  using PV = PvFp8<Layout>;
  using Softmax = BlockScaledSoftmax<Layout, PV, Codes>;
  using Blocks = BlockRange<Layout::kBlockN>;
  using Loader = KvLoader<LoadShare<Layout>::kKeys>;
  using Scales = Fp8Scales;
};

#define KERNELS_FOR(name, head_dim, Codes)                               \
  ATTENTION_KERNEL(attention_##name, Fp8<head_dim, Codes, ContiguousKv>) \
  ATTENTION_KERNEL(paged_attention_##name, Fp8<head_dim, Codes, PagedKv>)

KERNELS_FOR(128_lean, 128, LeanP)
KERNELS_FOR(128_exact, 128, ExactP)
KERNELS_FOR(192_lean, 192, LeanP)
KERNELS_FOR(192_exact, 192, ExactP)

#define PASS_KERNEL(name, ...) \
  EXPORT_KERNEL(name, __VA_ARGS__::kInfo) { __VA_ARGS__::run(params); }

#define PASSES_FOR(name, Half)                                              \
  PASS_KERNEL(quantize_128_##name, QuantizeKv<Half, 128, 128>)              \
  PASS_KERNEL(quantize_192_##name, QuantizeKv<Half, 192, 128>)              \
  PASS_KERNEL(mean_key_##name, MeanKey<Half>)                               \
  EXPORT_KERNEL(combine_##name, combine_info<Fp8Layout>(kFormatOf<Half>)) { \
    Combine<Fp8Layout>::run(params, pack_16bit<Half>);                      \
  }

PASSES_FOR(bf16, __bf16)
PASSES_FOR(fp16, _Float16)

}  // namespace wavepair
