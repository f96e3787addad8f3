// Head dim 128.

#include "gfx950/attention_16bit.h"

namespace wavepair {

DENSE_KERNELS(bf16, __bf16, 128)
DENSE_KERNELS(fp16, _Float16, 128)
ATTENTION_KERNEL(sparse_attention_bf16, Config16Bit<__bf16, 128, ListedKv>)
ATTENTION_KERNEL(sparse_attention_fp16, Config16Bit<_Float16, 128, ListedKv>)
PASS_KERNEL(widen_bf16, WidenKv<__bf16, Config16Bit<__bf16, 128, ContiguousKv>>)
PASS_KERNEL(widen_fp16, WidenKv<_Float16, Config16Bit<_Float16, 128, ContiguousKv>>)

}  // namespace wavepair
