// FP8 and INT8 at head dim 128, and FP8 at 192/128.

#include "gfx950/attention_8bit.h"

namespace wavepair {

QUANTIZED_KERNELS(128, Lean, QkFp8<128>)
QUANTIZED_KERNELS(192, Lean, QkFp8<192>)
QUANTIZED_KERNELS(int8, Lean, QkInt8<128>)
SMOOTHING_KERNELS(128)
SMOOTHING_KERNELS(192)

// Only FP8 is read from a cache. Other keys come from the pass, which gathers pages.
ATTENTION_KERNEL(paged_attention_128_lean, Fp8Pv<QkFp8<128>, Lean, PagedKv>)
ATTENTION_KERNEL(paged_attention_128_exact, Fp8Pv<QkFp8<128>, Exact, PagedKv>)
ATTENTION_KERNEL(paged_attention_192_lean, Fp8Pv<QkFp8<192>, Lean, PagedKv>)
ATTENTION_KERNEL(paged_attention_192_exact, Fp8Pv<QkFp8<192>, Exact, PagedKv>)

ATTENTION_KERNEL(sparse_attention_fp8, Fp8Pv<QkFp8<128>, Lean, ListedKv>)
ATTENTION_KERNEL(sparse_attention_int8, Fp8Pv<QkInt8<128>, Lean, ListedKv>)

}  // namespace wavepair
