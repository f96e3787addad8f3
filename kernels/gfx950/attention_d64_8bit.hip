// FP8 and INT8 at head dim 64.

#include "gfx950/attention_8bit.h"

namespace wavepair {

QUANTIZED_KERNELS(d64_fp8, Lean, QkFp8<64>)
QUANTIZED_KERNELS(d64_int8, Lean, QkInt8<64>)
SMOOTHING_KERNELS(64)

}  // namespace wavepair
