// Head dims 192/128, for latent attention.

#include "gfx950/attention_16bit.h"

namespace wavepair {

DENSE_KERNELS(d192_bf16, __bf16, 192)
DENSE_KERNELS(d192_fp16, _Float16, 192)
PASS_KERNEL(widen_d192_bf16, WidenKv<__bf16, Config16Bit<__bf16, 192, ContiguousKv>>)
PASS_KERNEL(widen_d192_fp16, WidenKv<_Float16, Config16Bit<_Float16, 192, ContiguousKv>>)

}  // namespace wavepair
