// The FP8 and INT8 variants for gfx942 (MI300X), and their passes. common/config.h says what a
// config is.

#include "gfx942/mainloop.h"
#include "gfx942/pv_fp8.h"
#include "gfx942/qk_8bit.h"
#include "quant/quantize_kv.h"
#include "quant/smoothing.h"
#include "softmax/sliding.h"

namespace wavepair {

using Hd128Layout = Layout16x16</*queries=*/48, /*keys=*/64, /*head dim of V=*/128>;

template <class QkFormat, class Codes = LeanP, template <class, int> class KvLoader = ContiguousKv>
struct Hd128 {
  using Layout = Hd128Layout;
  using QK = Qk8Bit<Layout, QkFormat, 128>;
  using PV = PvFp8<Layout>;
  using Softmax = SlidingSoftmax<Layout, QK, PV, Codes>;
  using Loader = KvLoader<QK, Layout::kBlockN>;
  using Blocks = typename Loader::Blocks;
  using Scales = BlockScales<Layout::kBlockN>;
};

ATTENTION_KERNEL(attention_int8_lean, Hd128<Int8Format, LeanP>)
ATTENTION_KERNEL(attention_int8_exact, Hd128<Int8Format, ExactP>)
ATTENTION_KERNEL(attention_fp8_lean, Hd128<Fp8Format<>, LeanP>)
ATTENTION_KERNEL(attention_fp8_exact, Hd128<Fp8Format<>, ExactP>)
ATTENTION_KERNEL(paged_attention_fp8_lean, Hd128<Fp8Format<>, LeanP, PagedKv>)
ATTENTION_KERNEL(paged_attention_fp8_exact, Hd128<Fp8Format<>, ExactP, PagedKv>)

ATTENTION_KERNEL(sparse_attention_int8, Hd128<Int8Format, LeanP, ListedKv>)
ATTENTION_KERNEL(sparse_attention_fp8, Hd128<Fp8Format<>, LeanP, ListedKv>)

#define PASSES_FOR(name, Half)                                           \
  PASS_KERNEL(smooth_##name, Smooth<Half, 128>)                          \
  PASS_KERNEL(quantize_int8_##name, QuantizeKv<Half, Hd128<Int8Format>>) \
  PASS_KERNEL(quantize_fp8_##name, QuantizeKv<Half, Hd128<Fp8Format<>>>)

PASSES_FOR(bf16, __bf16)
PASSES_FOR(fp16, _Float16)

}  // namespace wavepair
