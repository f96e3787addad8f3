// FP8 and INT8 at head dim 64.

#include "gfx942/attention_8bit.h"

namespace wavepair {

QUANTIZED_KERNELS(d64_int8, Int8Format, 64)
QUANTIZED_KERNELS(d64_fp8, Fp8Format<>, 64)
SMOOTHING_KERNELS(64)

}  // namespace wavepair
