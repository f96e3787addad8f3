// FP8 at head dim 256.

#include "gfx950/attention_8bit.h"

namespace wavepair {

QUANTIZED_KERNELS(d256_fp8, Lean, QkFp8<256>)
SMOOTHING_KERNELS(256)

}  // namespace wavepair
