// FP8 at head dim 256.

#include "gfx942/attention_8bit.h"

namespace wavepair {

QUANTIZED_KERNELS(d256_fp8, Fp8Format<>, 256)
SMOOTHING_KERNELS(256)

}  // namespace wavepair
