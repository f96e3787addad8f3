// Head dim 64.

#include "gfx950/attention_16bit.h"

namespace wavepair {

DENSE_KERNELS(d64_bf16, __bf16, 64)
DENSE_KERNELS(d64_fp16, _Float16, 64)
ATTENTION_KERNEL(sparse_attention_d64_bf16, Config16Bit<__bf16, 64, ListedKv>)
ATTENTION_KERNEL(sparse_attention_d64_fp16, Config16Bit<_Float16, 64, ListedKv>)
PASS_KERNEL(widen_d64_bf16, WidenKv<__bf16, Config16Bit<__bf16, 64, ContiguousKv>>)
PASS_KERNEL(widen_d64_fp16, WidenKv<_Float16, Config16Bit<_Float16, 64, ContiguousKv>>)

}  // namespace wavepair
