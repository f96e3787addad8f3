// The matrix instruction of gfx942.
#pragma once

#include "isa/types.h"

namespace wavepair {

constexpr int kLdsBytes = 64 * 1024;

// c + a b for 16x16 matrices, in 16 cycles. Lane l holds k = 4 (l / 16) + 0..3 of row l % 16 of a
// and of column l % 16 of b, and rows 4 (l / 16) + 0..3 of column l % 16 of c.
DEVICE f32x4 mfma_16x16x16_bf16(u32x2 a, u32x2 b, f32x4 c) {
  using Four = Vector<short, 4>;
  return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Four>(a), bit_cast<Four>(b), c, 0, 0,
                                                   0);
}

}  // namespace wavepair
