// Head dim 256.

#include "gfx950/attention_16bit.h"

namespace wavepair {

DENSE_KERNELS(d256_bf16, __bf16, 256)
DENSE_KERNELS(d256_fp16, _Float16, 256)
PASS_KERNEL(widen_d256_bf16, WidenKv<__bf16, Config16Bit<__bf16, 256, ContiguousKv>>)
PASS_KERNEL(widen_d256_fp16, WidenKv<_Float16, Config16Bit<_Float16, 256, ContiguousKv>>)

}  // namespace wavepair
