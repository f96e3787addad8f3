// MXFP6 and MXFP4 at head dim 128.

#include "gfx950/attention_8bit.h"
#include "gfx950/qk_mx.h"
#include "softmax/folded.h"

namespace wavepair {

QUANTIZED_KERNELS(mxfp6, FoldedSoftmax, QkMx<Format::kMxfp6, 128>)
QUANTIZED_KERNELS(mxfp4, FoldedSoftmax, QkMx<Format::kMxfp4, 128>)
ATTENTION_KERNEL(sparse_attention_mxfp6, Fp8Pv<QkMx<Format::kMxfp6, 128>, FoldedSoftmax, ListedKv>)

}  // namespace wavepair
