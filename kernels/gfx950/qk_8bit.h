// S = Q K' in FP8, by the scaled MFMA, or in INT8.
#pragma once

#include "gfx950/lds_ring.h"
#include "gfx950/quantized_queries.h"
#include "softmax/score_map.h"

namespace wavepair {

// A fragment is an MFMA's A operand: a tile of keys by a step of channels.
template <int kDim>
struct QkFp8 : QuantizedQueries<Fp8Format<>, kDim> {
  using QuantizedQueries<Fp8Format<>, kDim>::QuantizedQueries;
  using Fragment = u32x8;
  static constexpr int kSteps = kDim / 64;
  static constexpr int kReadAhead = kDim == 128 ? 3 : 2;  // fragments: as many as fit
  static constexpr int kEarlyQueryLoads = kDim > 192 ? 0 : kDim > 128 ? 6 : kDim / 16;

  DEVICE static Fragment read(const Ring& ring, const LaneAddresses& at, int tile, int step) {
    const u32 subtile = ring.subtile(tile * kMmaSize, step);
    return concat(ds_read_b128(at[0] + subtile), ds_read_b128(at[1] + subtile));
  }

  DEVICE static f32x16 mfma(Fragment k, const auto& scales, const auto& q, int step, f32x16 s) {
    return mfma_scaled_32x32x64<kKeyScaleByte>(k, scales.of_keys, q.pairs[step], q.scale, s);
  }

  DEVICE static IdentityMap score_map(const auto& /*q*/, const auto& /*scales*/) { return {}; }
};

template <int kDim>
struct QkInt8 : QuantizedQueries<Int8Format, kDim> {
  using QuantizedQueries<Int8Format, kDim>::QuantizedQueries;
  using Fragment = u32x4;
  static constexpr int kSteps = kDim / 32;
  static constexpr int kReadAhead = kDim == 128 ? 5 : 4, kEarlyQueryLoads = kDim / 16;
  static_assert(kDim <= Int8Format::kMostChannels, "a sum must stay in the origin's binade");

  DEVICE static Fragment read(const Ring& ring, const LaneAddresses& at, int tile, int step) {
    return ds_read_b128(at[step % 2] + ring.subtile(tile * kMmaSize, step / 2));
  }

  DEVICE static f32x16 mfma(Fragment k, const auto& /*scales*/, const auto& q, int step, f32x16 s) {
    const u32x8& pair = q.pairs[step / 2];
    if (step == 0) return mfma_32x32x32_i8_from_inv_2pi(k, pair.lo);
    return mfma_32x32x32_i8(k, step % 2 ? pair.hi : pair.lo, s);
  }

  DEVICE static LinearMap<true> score_map(const auto& q, const auto& scales) {
    const float k_descale = BlockDescales::of(scales.of_keys).keys;
    return LinearMap<true>::of(bit_cast<float>(q.scale), k_descale, Int8Format::kOrigin);
  }
};

}  // namespace wavepair
