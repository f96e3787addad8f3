// Head dim 128 in fp16.

#include "gfx942/attention_16bit.h"

namespace wavepair {

DENSE_KERNELS(fp16, _Float16, 128, kNearestEven)
ATTENTION_KERNEL(sparse_attention_fp16, Config16Bit<_Float16, 128, ListedKv>)
PASS_KERNEL(widen_fp16, WidenKv<_Float16, Config16Bit<_Float16, 128, ContiguousKv>>)

}  // namespace wavepair
