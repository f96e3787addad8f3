// Head dim 128 in bf16, under each of AITER's roundings.

#include "gfx942/attention_16bit.h"

namespace wavepair {

DENSE_KERNELS(rtne, __bf16, 128, kNearestEven)
DENSE_KERNELS(rtna, __bf16, 128, kNearestAway)
DENSE_KERNELS(rtz, __bf16, 128, kTowardZero)
ATTENTION_KERNEL(sparse_attention_bf16, Config16Bit<__bf16, 128, ListedKv>)
PASS_KERNEL(widen_bf16, WidenKv<__bf16, Config16Bit<__bf16, 128, ContiguousKv>>)

}  // namespace wavepair
