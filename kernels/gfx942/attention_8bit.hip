// FP8 and INT8 at head dim 128.

#include "gfx942/attention_8bit.h"

namespace wavepair {

QUANTIZED_KERNELS(int8, Int8Format, 128)
QUANTIZED_KERNELS(fp8, Fp8Format<>, 128)
PASS_KERNEL(smooth_bf16, Smooth<__bf16, 128>)
PASS_KERNEL(smooth_fp16, Smooth<_Float16, 128>)

ATTENTION_KERNEL(paged_attention_fp8_lean, Config8Bit<Fp8Format<>, 128, LeanP, PagedKv>)
ATTENTION_KERNEL(paged_attention_fp8_exact, Config8Bit<Fp8Format<>, 128, ExactP, PagedKv>)
ATTENTION_KERNEL(sparse_attention_int8, Config8Bit<Int8Format, 128, LeanP, ListedKv>)
ATTENTION_KERNEL(sparse_attention_fp8, Config8Bit<Fp8Format<>, 128, LeanP, ListedKv>)

}  // namespace wavepair
